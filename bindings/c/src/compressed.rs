//! The collectives that may be compressed.

use std::ffi::c_int;

use anyccl::{Call, Operation, Result};

use crate::arguments::{self, buf_mut, io, rank, reduce_op};
use crate::communicator::{anyccl_comm, run};
use crate::status::anyccl_status;
use crate::types::{anyccl_buffer, anyccl_compression, anyccl_reduce_op};

/// # Safety
/// `residual` meets the requirement of [`buf_mut`].
unsafe fn compressed<'a, 'b>(
    call: Call<'a, 'b>,
    compression: anyccl_compression,
    residual: *const anyccl_buffer,
) -> Result<Call<'a, 'b>> {
    let call = call.compress(arguments::compression(compression)?);
    // SAFETY: the caller's promise.
    Ok(if residual.is_null() { call } else { call.error_feedback(unsafe { buf_mut("the residual", residual) }?) })
}

/// As anyccl_all_reduce, but the floats may be compressed between hosts, which loses precision. `op` is ANYCCL_SUM or
/// ANYCCL_AVG. All ranks give the same compression, and still get the same bits.
///
/// `residual` may be NULL. Otherwise it keeps what this rank's compression loses, which the next call with it then sends.
/// It starts as zeros, has the type and the count of the input, and is always in host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_reduce_compressed(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
    compression: anyccl_compression,
    residual: *const anyccl_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::AllReduce, || {
            compressed(Call::all_reduce(io(input, output)?, reduce_op(op)?), compression, residual)
        })
    }
}

/// As anyccl_reduce, with the compression of anyccl_all_reduce_compressed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_reduce_compressed(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
    root: c_int,
    compression: anyccl_compression,
    residual: *const anyccl_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::Reduce, || {
            compressed(Call::reduce(io(input, output)?, reduce_op(op)?, rank("root", root)?), compression, residual)
        })
    }
}

/// As anyccl_reduce_scatter, with the compression of anyccl_all_reduce_compressed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_reduce_scatter_compressed(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    op: anyccl_reduce_op,
    compression: anyccl_compression,
    residual: *const anyccl_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::ReduceScatter, || {
            compressed(Call::reduce_scatter(io(input, output)?, reduce_op(op)?), compression, residual)
        })
    }
}

/// As anyccl_all_gather, with the compression of anyccl_all_reduce_compressed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anyccl_all_gather_compressed(
    comm: *mut anyccl_comm,
    input: *const anyccl_buffer,
    output: *const anyccl_buffer,
    compression: anyccl_compression,
    residual: *const anyccl_buffer,
) -> anyccl_status {
    // SAFETY: the C caller promises that each pointer is null or valid.
    unsafe {
        run(comm, Operation::AllGather, || compressed(Call::all_gather(io(input, output)?), compression, residual))
    }
}
