//! The collectives. Each converts its arguments to a `Call`, and runs that.

use std::ffi::c_int;

use anyccl::{Call, Operation};

use crate::arguments::{blocks, buf_mut, io, rank, reduce_op};
use crate::communicator::{anyccl_comm, run};
use crate::status::anyccl_status;
use crate::types::{anyccl_buffer, anyccl_layout, anyccl_reduce_op};

/// Copies the root's buffer to every other rank's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_broadcast(
    comm: *mut anyccl_comm,
    buffer: *const anyccl_buffer,
    root: c_int,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::Broadcast, || Ok(Call::broadcast(buf_mut("the buffer", buffer)?, rank("root", root)?)))
    }
}

/// Combines all ranks' inputs, element by element, and gives every rank the same result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_reduce(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::AllReduce, || Ok(Call::all_reduce(io(input, output)?, reduce_op(op)?))) }
}

/// As anyccl_all_reduce, but only the root gets the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_reduce(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
    root: c_int,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::Reduce, || Ok(Call::reduce(io(input, output)?, reduce_op(op)?, rank("root", root)?)))
    }
}

/// Gives rank r the inputs of ranks 0 to r combined, element by element, like MPI_Scan. ANYCCL_AVG divides by r + 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_scan(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::Scan, || Ok(Call::scan(io(input, output)?, reduce_op(op)?))) }
}

/// As anyccl_scan, but without the rank's own input, like MPI_Exscan. Rank 0 has no result: its output is left as it
/// is, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_exclusive_scan(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::ExclusiveScan, || Ok(Call::exclusive_scan(io(input, output)?, reduce_op(op)?))) }
}

/// Combines all ranks' inputs and gives rank r block r of the result.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_reduce_scatter(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::ReduceScatter, || Ok(Call::reduce_scatter(io(input, output)?, reduce_op(op)?))) }
}

/// As anyccl_reduce_scatter, with the input cut by `layout`. All ranks give the same counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_reduce_scatter_v(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    layout: *const anyccl_layout,
    op: anyccl_reduce_op,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::ReduceScatterV, || {
            Ok(Call::reduce_scatter_v(io(input, output)?, blocks(layout)?, reduce_op(op)?))
        })
    }
}

/// Puts rank r's input in block r of every rank's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_gather(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::AllGather, || Ok(Call::all_gather(io(input, output)?))) }
}

/// As anyccl_all_gather, with the output cut by `layout`. All ranks give the same counts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_gather_v(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    layout: *const anyccl_layout,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::AllGatherV, || Ok(Call::all_gather_v(io(input, output)?, blocks(layout)?))) }
}

/// Puts rank r's input in block r of the root's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_gather(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    root: c_int,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::Gather, || Ok(Call::gather(io(input, output)?, rank("root", root)?))) }
}

/// As anyccl_gather, with the output cut by `layout`, which may be NULL on any rank but the root.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_gather_v(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    layout: *const anyccl_layout,
    root: c_int,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::GatherV, || Ok(Call::gather_v(io(input, output)?, blocks(layout)?, rank("root", root)?)))
    }
}

/// Gives rank r block r of the root's input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_scatter(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    root: c_int,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::Scatter, || Ok(Call::scatter(io(input, output)?, rank("root", root)?))) }
}

/// As anyccl_scatter, with the input cut by `layout`, which may be NULL on any rank but the root.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_scatter_v(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    layout: *const anyccl_layout,
    root: c_int,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::ScatterV, || Ok(Call::scatter_v(io(input, output)?, blocks(layout)?, rank("root", root)?)))
    }
}

/// Puts block j of rank i's input in block i of rank j's output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_to_all(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::AllToAll, || Ok(Call::all_to_all(io(input, output)?))) }
}

/// As anyccl_all_to_all, with the input cut by `send` and the output by `recv`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_to_all_v(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    send: *const anyccl_layout,
    recv: *const anyccl_layout,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::AllToAllV, || Ok(Call::all_to_all_v(io(input, output)?, blocks(send)?, blocks(recv)?)))
    }
}

/// Returns once every rank has called it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_barrier(comm: *mut anyccl_comm) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::Barrier, || Ok(Call::barrier())) }
}

/// Waits for this communicator's device work, and reports any failure of the job that is known by then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_synchronize(comm: *mut anyccl_comm) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe { run(comm, Operation::Synchronize, || Ok(Call::synchronize())) }
}
