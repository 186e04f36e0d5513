use std::ffi::c_int;

use anyccl::{Call, Operation, Result, Transfer};

use crate::arguments::{buf, buf_mut, pointer, rank, sized};
use crate::communicator::{anyccl_comm, with_state};
use crate::status::{ANYCCL_OK, anyccl_status, invalid};
use crate::types::*;

/// The library's own limit, which here has to hold before the array is read.
const MAX_BATCH: usize = 65_536;

/// # Safety
/// The contract, for `'a`.
unsafe fn transfer<'a>(given: *const anyccl_transfer) -> Result<Transfer<'a>> {
    // SAFETY: the contract.
    unsafe {
        let anyccl_transfer { buffer, direction, peer, tag, .. } = sized("a transfer", given)?;
        let transfer = match (direction, peer) {
            (ANYCCL_SEND, _) => Transfer::send(buf("a buffer", buffer)?, rank("the peer", peer)?),
            (ANYCCL_RECV, ANYCCL_ANY_RANK) => Transfer::recv_any(buf_mut("a buffer", buffer)?),
            (ANYCCL_RECV, _) => Transfer::recv(buf_mut("a buffer", buffer)?, rank("the peer", peer)?),
            _ => return Err(invalid(format!("a direction is {direction}; expected ANYCCL_SEND or ANYCCL_RECV"))),
        };
        Ok(transfer.tag(tag))
    }
}

/// The address of each element. They are as far apart as the program's header makes them.
///
/// # Safety
/// The contract.
unsafe fn elements(
    first: *mut anyccl_transfer,
    count: usize,
) -> Result<impl Iterator<Item = *mut anyccl_transfer> + Clone> {
    if count > MAX_BATCH {
        return Err(invalid(format!("there are {count} transfers; expected at most {MAX_BATCH}")));
    }
    // SAFETY: the contract.
    let stride = if count == 0 { 0 } else { unsafe { sized("a transfer", pointer("the transfers", first)?) }?.size };
    Ok((0..count).map(move |index| first.wrapping_byte_add(index * stride)))
}

/// Makes up to 65,536 sends and receives progress together, so their order cannot cause a deadlock. No buffer that is
/// filled may overlap another.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_batch(
    comm: *mut anyccl_comm,
    transfers: *mut anyccl_transfer,
    count: usize,
) -> anyccl_status {
    // SAFETY: the contract, and each element has been read before it is written.
    unsafe {
        with_state(comm, |state| {
            let read = elements(transfers, count)
                .and_then(|given| Ok((given.clone().map(|given| transfer(given)).collect::<Result<Vec<_>>>()?, given)));
            let (mut batch, given) = match read {
                Ok(read) => read,
                Err(wrong) => return state.run(Operation::Batch, Err(wrong)),
            };
            state.run(Operation::Batch, Ok(Call::batch(&mut batch)))?;
            for (given, done) in given.zip(batch) {
                (*given).source = done.source().map_or(ANYCCL_NO_RANK, |rank| rank as c_int);
            }
            Ok(())
        })
    }
}

fn alone(buffer: *const anyccl_buffer, direction: anyccl_direction, peer: c_int, tag: u32) -> anyccl_transfer {
    anyccl_transfer { size: size_of::<anyccl_transfer>(), buffer, direction, peer, tag, source: ANYCCL_NO_RANK }
}

/// Sends a buffer to rank `to`. It may block until that rank receives it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_send(
    comm: *mut anyccl_comm,
    buffer: *const anyccl_buffer,
    to: c_int,
    tag: u32,
) -> anyccl_status {
    // SAFETY: the contract.
    unsafe { anyccl_batch(comm, &mut alone(buffer, ANYCCL_SEND, to, tag), 1) }
}

/// Fills a buffer from rank `from`, which may be ANYCCL_ANY_RANK. On success `source`, unless it is NULL, gets the sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_recv(
    comm: *mut anyccl_comm,
    buffer: *const anyccl_buffer,
    from: c_int,
    tag: u32,
    source: *mut c_int,
) -> anyccl_status {
    let mut transfer = alone(buffer, ANYCCL_RECV, from, tag);
    // SAFETY: the contract.
    unsafe {
        let status = anyccl_batch(comm, &mut transfer, 1);
        if status == ANYCCL_OK && !source.is_null() {
            source.write_unaligned(transfer.source);
        }
        status
    }
}
