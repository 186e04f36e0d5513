//! Shared buffers, which the other ranks on a host read without a staging copy.

use std::ffi::c_void;

use anyccl::{Operation, SharedBuffer};

use crate::arguments::pointer;
use crate::communicator::{anyccl_comm, out_pointer, with_state};
use crate::status::{anyccl_status, to_status};

/// Memory that the other ranks on the host can read without a copy.
pub struct anyccl_shared_buffer {
    _buffer: SharedBuffer<u8>,
    data: *mut c_void,
}

/// Allocates `bytes` bytes, zeroed and aligned for any type. All ranks call it, as they would a collective. A
/// collective on `comm` makes no staging copy when every rank's input is in such memory. On any backend but shm it is
/// ordinary memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shared_buffer_new(
    comm: *mut anyccl_comm,
    bytes: usize,
    shared: *mut *mut anyccl_shared_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        let shared = out_pointer("the place for the memory", shared);
        with_state(comm, |state| {
            let shared =
                shared.map_err(|error| state.communicator.refuse(Operation::SharedBuffer, &error.to_string()))?;
            let mut buffer = SharedBuffer::<u8>::new(&mut *state.communicator, bytes)?;
            *shared =
                Box::into_raw(Box::new(anyccl_shared_buffer { data: buffer.as_mut_ptr().cast(), _buffer: buffer }));
            Ok(())
        })
    }
}

/// The address of the memory, or NULL for NULL. What a forked child writes there is seen by no other process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shared_buffer_data(shared: *const anyccl_shared_buffer) -> *mut c_void {
    let mut data = std::ptr::null_mut();
    // SAFETY: the C caller promises that each pointer is null or valid.
    to_status(|| pointer("the memory", shared).map(|shared| data = unsafe { (*shared).data }));
    data
}

/// Frees the memory, before or after its communicator is closed, and needs no other rank. It does nothing for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_shared_buffer_free(shared: *mut anyccl_shared_buffer) {
    if !shared.is_null() {
        // SAFETY: the C caller promises that the pointer came from `anyccl_shared_buffer_new` and is not used again.
        to_status(|| pointer("the memory", shared).map(|shared| drop(unsafe { Box::from_raw(shared) })));
    }
}
