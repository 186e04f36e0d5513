//! Sends and receives. A single one is made as a batch of one.

use std::ffi::c_int;

use anyccl::{Call, Operation, Result, Transfer};

use crate::arguments::{buf, buf_mut, pointer, rank, read_struct};
use crate::communicator::{anyccl_comm, with_state};
use crate::status::{ANYCCL_OK, anyccl_status, invalid};
use crate::types::*;

/// The core's limit on a batch. It is checked here too, so that a wild count is refused before the array is read.
const MAX_BATCH: usize = 65_536;

/// # Safety
/// `given` is null, or points to a transfer whose buffer lasts for `'a`.
unsafe fn transfer<'a>(given: *const anyccl_transfer) -> Result<Transfer<'a>> {
    // SAFETY: the caller promises a valid struct, whose buffer is writable if it is that of a receive.
    unsafe {
        let anyccl_transfer { buffer, direction, peer, tag, .. } = read_struct("a transfer", given)?;
        let transfer = match (direction, peer) {
            (ANYCCL_SEND, _) => Transfer::send(buf("a buffer", buffer)?, rank("the peer", peer)?),
            (ANYCCL_RECV, ANYCCL_ANY_RANK) => Transfer::recv_any(buf_mut("a buffer", buffer)?),
            (ANYCCL_RECV, _) => Transfer::recv(buf_mut("a buffer", buffer)?, rank("the peer", peer)?),
            _ => return Err(invalid(format!("a direction is {direction}; expected ANYCCL_SEND or ANYCCL_RECV"))),
        };
        Ok(transfer.tag(tag))
    }
}

/// The address of each transfer in an array. The stride is the struct's size in the program's release of the header.
///
/// # Safety
/// `first` is null, or points to `count` transfers.
unsafe fn elements(
    first: *mut anyccl_transfer,
    count: usize,
) -> Result<impl Iterator<Item = *mut anyccl_transfer> + Clone> {
    if count > MAX_BATCH {
        return Err(invalid(format!("there are {count} transfers; expected at most {MAX_BATCH}")));
    }
    let stride = match count {
        0 => 0,
        // SAFETY: the count is not zero, so the caller promises that `first` is null or a valid transfer.
        _ => unsafe { read_struct("a transfer", pointer("the transfers", first)?) }?.size,
    };
    Ok((0..count).map(move |index| first.wrapping_byte_add(index * stride)))
}

/// Makes up to 65,536 sends and receives progress together, so their order cannot cause a deadlock. A batch in which a
/// receive's buffer overlaps any other buffer is refused with ANYCCL_ERR_INVALID_ARGUMENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_batch(
    comm: *mut anyccl_comm,
    transfers: *mut anyccl_transfer,
    count: usize,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid, and each transfer is checked before it is
    // written.
    unsafe {
        with_state(comm, |state| {
            let read = elements(transfers, count)
                .and_then(|given| Ok((given.clone().map(|given| transfer(given)).collect::<Result<Vec<_>>>()?, given)));
            let (mut batch, given) = match read {
                Ok(read) => read,
                Err(error) => return state.run(Operation::Batch, Err(error)),
            };
            state.run(Operation::Batch, Ok(Call::batch(&mut batch)))?;
            for (given, done) in given.zip(batch) {
                (*given).source = done.source().map_or(ANYCCL_NO_RANK, |rank| rank as c_int);
            }
            Ok(())
        })
    }
}

fn single_transfer(
    buffer: *const anyccl_buffer,
    direction: anyccl_direction,
    peer: c_int,
    tag: u32,
) -> anyccl_transfer {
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
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { anyccl_batch(comm, &mut single_transfer(buffer, ANYCCL_SEND, to, tag), 1) }
}

/// Fills a buffer from rank `from`, which may be ANYCCL_ANY_RANK. On success `source`, unless it is NULL, gets the
/// sender.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_recv(
    comm: *mut anyccl_comm,
    buffer: *const anyccl_buffer,
    from: c_int,
    tag: u32,
    source: *mut c_int,
) -> anyccl_status {
    let mut transfer = single_transfer(buffer, ANYCCL_RECV, from, tag);
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        let status = anyccl_batch(comm, &mut transfer, 1);
        if status == ANYCCL_OK && !source.is_null() {
            source.write_unaligned(transfer.source);
        }
        status
    }
}

/// As anyccl_recv, but the message may be shorter than the buffer. On success `count` gets its number of elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_recv_up_to(
    comm: *mut anyccl_comm,
    buffer: *const anyccl_buffer,
    from: c_int,
    tag: u32,
    source: *mut c_int,
    count: *mut usize,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        with_state(comm, |state| {
            let given = single_transfer(buffer, ANYCCL_RECV, from, tag);
            let mut batch = match pointer("the place for the count", count).and_then(|_| transfer(&given)) {
                Ok(transfer) => [transfer.or_shorter()],
                Err(error) => return state.run(Operation::Batch, Err(error)),
            };
            state.run(Operation::Batch, Ok(Call::batch(&mut batch)))?;
            count.write_unaligned(batch[0].count());
            if !source.is_null() {
                source.write_unaligned(batch[0].source().map_or(ANYCCL_NO_RANK, |rank| rank as c_int));
            }
            Ok(())
        })
    }
}
