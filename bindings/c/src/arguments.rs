//! Converts C arguments to Rust's types, and checks what only C can get wrong. The core checks the rest.

use std::ffi::{CStr, c_char, c_int};
use std::slice;

use anyccl::{Buf, BufMut, Compression, DType, Io, Layout, Place, ReduceOp, Result};

use crate::status::invalid;
use crate::types::*;

/// No release will have a larger struct, so a size above this was never set.
const LARGEST_STRUCT: usize = 1024;

/// Refuses a null or misaligned pointer. Here and below, `name` is what an error message calls the argument.
pub(crate) fn pointer<T>(name: &str, pointer: *const T) -> Result<*mut T> {
    match pointer {
        _ if pointer.is_null() => Err(invalid(format!("{name} is a null pointer"))),
        _ if !pointer.is_aligned() => Err(invalid(format!("{name} is at {pointer:?}; expected an aligned address"))),
        _ => Ok(pointer.cast_mut()),
    }
}

/// # Safety
/// `first` is null, or points to `count` elements that last for `'a`.
pub(crate) unsafe fn array<'a, T>(name: &str, first: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if count > isize::MAX as usize / size_of::<T>() => Err(invalid(format!("{name} has an impossible length"))),
        // SAFETY: the caller promises `count` elements, and their address and total size have been checked.
        _ => pointer(name, first).map(|first| unsafe { slice::from_raw_parts(first, count) }),
    }
}

/// # Safety
/// `first` is null, or points to a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(name: &str, first: *const c_char) -> Result<&'a str> {
    // SAFETY: the pointer is not null, so the caller promises a C string.
    let bytes = unsafe { CStr::from_ptr(pointer(name, first)?) };
    bytes.to_str().map_err(|_| invalid(format!("{name} is not UTF-8")))
}

/// Reads a struct that starts with its size. A larger struct from a later release is accepted if its added fields are
/// zero.
///
/// # Safety
/// `given` is null, or points to as many bytes as its first field says. Any bits must be a valid `T`.
pub(crate) unsafe fn read_struct<T: Copy>(name: &str, given: *const T) -> Result<T> {
    let (given, known) = (pointer(name, given)?, size_of::<T>());
    // SAFETY: the caller promises `size` bytes, and no more than those are read.
    unsafe {
        let size = given.cast::<usize>().read();
        if !(known..=LARGEST_STRUCT).contains(&size) || !size.is_multiple_of(align_of::<T>()) {
            return Err(invalid(format!("{name} has the size {size}; expected its sizeof, which is {known}")));
        }
        if slice::from_raw_parts(given.add(1).cast::<u8>(), size - known).iter().any(|&byte| byte != 0) {
            return Err(invalid(format!("{name} uses fields that this release of anyccl does not have")));
        }
        Ok(given.read())
    }
}

pub(crate) fn rank(name: &str, number: c_int) -> Result<usize> {
    usize::try_from(number).map_err(|_| invalid(format!("{name} is {number}; expected a rank")))
}

pub(crate) fn reduce_op(op: anyccl_reduce_op) -> Result<ReduceOp> {
    Ok(match op {
        ANYCCL_SUM => ReduceOp::Sum,
        ANYCCL_PROD => ReduceOp::Prod,
        ANYCCL_MIN => ReduceOp::Min,
        ANYCCL_MAX => ReduceOp::Max,
        ANYCCL_AVG => ReduceOp::Avg,
        ANYCCL_BIT_AND => ReduceOp::BitAnd,
        ANYCCL_BIT_OR => ReduceOp::BitOr,
        ANYCCL_BIT_XOR => ReduceOp::BitXor,
        _ => return Err(invalid(format!("op is {op}; expected an anyccl_reduce_op, such as ANYCCL_SUM"))),
    })
}

pub(crate) fn compression(compression: anyccl_compression) -> Result<Compression> {
    match compression {
        ANYCCL_COMPRESS_BF16 => Ok(Compression::Bf16),
        ANYCCL_COMPRESS_INT8 => Ok(Compression::Int8),
        _ => {
            Err(invalid(format!("compression is {compression}; expected ANYCCL_COMPRESS_BF16 or ANYCCL_COMPRESS_INT8")))
        }
    }
}

pub(crate) fn dtype(name: &str, dtype: anyccl_dtype) -> Result<DType> {
    Ok(match dtype {
        ANYCCL_I8 => DType::I8,
        ANYCCL_U8 => DType::U8,
        ANYCCL_I16 => DType::I16,
        ANYCCL_U16 => DType::U16,
        ANYCCL_I32 => DType::I32,
        ANYCCL_U32 => DType::U32,
        ANYCCL_I64 => DType::I64,
        ANYCCL_U64 => DType::U64,
        ANYCCL_F16 => DType::F16,
        ANYCCL_BF16 => DType::BF16,
        ANYCCL_F32 => DType::F32,
        ANYCCL_F64 => DType::F64,
        ANYCCL_F8E4M3 => DType::F8E4M3,
        ANYCCL_F8E5M2 => DType::F8E5M2,
        _ => return Err(invalid(format!("{name} has the dtype {dtype}; expected one such as ANYCCL_F32"))),
    })
}

fn place(name: &str, &anyccl_buffer { memory, stream, .. }: &anyccl_buffer) -> Result<Place> {
    match memory {
        ANYCCL_HOST => Ok(Place::host()),
        ANYCCL_CUDA => Ok(Place::cuda(stream)),
        ANYCCL_ROCM => Ok(Place::rocm(stream)),
        _ => Err(invalid(format!("{name} has the memory {memory}; expected ANYCCL_HOST, ANYCCL_CUDA or ANYCCL_ROCM"))),
    }
}

/// # Safety
/// `buffer` is null, or describes memory that can be read for `'a`.
pub(crate) unsafe fn buf<'a>(name: &str, buffer: *const anyccl_buffer) -> Result<Buf<'a>> {
    // SAFETY: the caller promises a valid struct, and the memory that it describes.
    unsafe {
        let buffer = read_struct(name, buffer)?;
        Ok(Buf::from_raw(buffer.data, buffer.count, dtype(name, buffer.dtype)?, place(name, &buffer)?))
    }
}

/// # Safety
/// `buffer` is null, or describes memory that can be read and written for `'a`.
pub(crate) unsafe fn buf_mut<'a>(name: &str, buffer: *const anyccl_buffer) -> Result<BufMut<'a>> {
    // SAFETY: the caller promises a valid struct, and that the memory which it describes is writable.
    unsafe {
        buf(name, buffer).map(|buf| BufMut::from_raw(buf.as_ptr().cast_mut(), buf.len(), buf.dtype(), buf.place()))
    }
}

/// A null input or output counts as an empty buffer with the type and place of the other one.
///
/// # Safety
/// `input` meets the requirement of [`buf`], and `output` that of [`buf_mut`].
pub(crate) unsafe fn io<'a>(input: *const anyccl_buffer, output: *const anyccl_buffer) -> Result<Io<'a>> {
    let nothing = std::ptr::null_mut();
    // SAFETY: the caller promises that both buffers are null or valid, and an empty buffer describes no memory.
    unsafe {
        if output.is_null() {
            let input = buf("the input", input)?;
            return Ok(Io::from_bufs(input, BufMut::from_raw(nothing, 0, input.dtype(), input.place())));
        }
        let output = buf_mut("the output", output)?;
        let empty = Buf::from_raw(nothing, 0, output.dtype(), output.place());
        Ok(Io::from_bufs(if input.is_null() { empty } else { buf("the input", input)? }, output))
    }
}

/// A null layout has no blocks.
///
/// # Safety
/// `given` is null, or points to a layout whose arrays last for `'a`.
pub(crate) unsafe fn blocks<'a>(given: *const anyccl_layout) -> Result<Layout<'a>> {
    if given.is_null() {
        return Ok(Layout::counts(&[]));
    }
    // SAFETY: the caller promises a valid struct, whose arrays are null or have `ranks` elements.
    unsafe {
        let anyccl_layout { counts, offsets, ranks, .. } = read_struct("the layout", given)?;
        let layout = Layout::counts(array("the layout's counts", counts, ranks)?);
        if offsets.is_null() { Ok(layout) } else { Ok(layout.offsets(array("the layout's offsets", offsets, ranks)?)) }
    }
}
