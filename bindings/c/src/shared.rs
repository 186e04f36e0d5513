use std::ffi::c_void;

use anyccl::{Operation, SharedBuffer};

use crate::arguments::pointer;
use crate::communicator::{anyccl_comm, slot, with_state};
use crate::status::{anyccl_status, report};

/// Memory that the other ranks on the host can read where it is.
pub struct anyccl_shared_buffer {
    _buffer: SharedBuffer<u8>,
    data: *mut c_void,
}

/// Makes `bytes` zero bytes, aligned for any type. All ranks call it, as they would a collective. A collective on `comm`
/// makes no staging copy when every rank's input is in such memory. On any backend but shm it is ordinary memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shared_buffer_new(
    comm: *mut anyccl_comm,
    bytes: usize,
    shared: *mut *mut anyccl_shared_buffer,
) -> anyccl_status {
    // SAFETY: the contract.
    unsafe {
        let shared = slot("the place for the memory", shared);
        with_state(comm, |state| {
            let shared =
                shared.map_err(|wrong| state.communicator.refuse(Operation::SharedBuffer, &wrong.to_string()))?;
            let mut buffer = SharedBuffer::<u8>::new(&mut *state.communicator, bytes)?;
            *shared =
                Box::into_raw(Box::new(anyccl_shared_buffer { data: buffer.as_mut_ptr().cast(), _buffer: buffer }));
            Ok(())
        })
    }
}

/// The first byte, or NULL for NULL. A forked child keeps what it writes there to itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shared_buffer_data(shared: *const anyccl_shared_buffer) -> *mut c_void {
    let mut data = std::ptr::null_mut();
    // SAFETY: the contract.
    report(|| pointer("the memory", shared).map(|shared| data = unsafe { (*shared).data }));
    data
}

/// Frees the memory, before or after its communicator is closed, and needs no other rank. It does nothing for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shared_buffer_free(shared: *mut anyccl_shared_buffer) {
    if !shared.is_null() {
        // SAFETY: the contract, by which it came from `anyccl_shared_buffer_new` and is not used again.
        report(|| pointer("the memory", shared).map(|shared| drop(unsafe { Box::from_raw(shared) })));
    }
}
