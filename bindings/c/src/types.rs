//! The constants and structs of the header. Enums are plain integers, since C can put any value in one.

use std::ffi::{c_int, c_void};

/// Returned in place of a rank where there is none to report.
pub const ANYCCL_NO_RANK: c_int = -1;
/// As the peer of a receive: whichever other rank sends first.
pub const ANYCCL_ANY_RANK: c_int = -2;
/// As the color in anyccl_split: this rank joins no group.
pub const ANYCCL_NO_COLOR: i64 = -1;

/// The type of a buffer's elements.
pub type anyccl_dtype = i32;
/// int8_t
pub const ANYCCL_I8: anyccl_dtype = 1;
/// uint8_t
pub const ANYCCL_U8: anyccl_dtype = 2;
/// int16_t
pub const ANYCCL_I16: anyccl_dtype = 3;
/// uint16_t
pub const ANYCCL_U16: anyccl_dtype = 4;
/// int32_t
pub const ANYCCL_I32: anyccl_dtype = 5;
/// uint32_t
pub const ANYCCL_U32: anyccl_dtype = 6;
/// int64_t
pub const ANYCCL_I64: anyccl_dtype = 7;
/// uint64_t
pub const ANYCCL_U64: anyccl_dtype = 8;
/// IEEE half precision
pub const ANYCCL_F16: anyccl_dtype = 9;
/// bfloat16
pub const ANYCCL_BF16: anyccl_dtype = 10;
/// float
pub const ANYCCL_F32: anyccl_dtype = 11;
/// double
pub const ANYCCL_F64: anyccl_dtype = 12;
/// An 8-bit float with 3 bits of mantissa and no infinity, like CUDA's __nv_fp8_e4m3
pub const ANYCCL_F8E4M3: anyccl_dtype = 13;
/// An 8-bit float with 2 bits of mantissa, like CUDA's __nv_fp8_e5m2
pub const ANYCCL_F8E5M2: anyccl_dtype = 14;

/// How a reduction combines the ranks' elements. Sums and products of integers wrap.
pub type anyccl_reduce_op = i32;
/// The sum.
pub const ANYCCL_SUM: anyccl_reduce_op = 101;
/// The product.
pub const ANYCCL_PROD: anyccl_reduce_op = 102;
/// The least value.
pub const ANYCCL_MIN: anyccl_reduce_op = 103;
/// The greatest value.
pub const ANYCCL_MAX: anyccl_reduce_op = 104;
/// The mean. For integers it never wraps and is truncated towards zero, and NCCL and RCCL refuse it.
pub const ANYCCL_AVG: anyccl_reduce_op = 105;
/// Bitwise and, for integers.
pub const ANYCCL_BIT_AND: anyccl_reduce_op = 106;
/// Bitwise or, for integers.
pub const ANYCCL_BIT_OR: anyccl_reduce_op = 107;
/// Bitwise exclusive or, for integers.
pub const ANYCCL_BIT_XOR: anyccl_reduce_op = 108;

/// How a call may shorten the floats that it sends between hosts.
pub type anyccl_compression = i32;
/// Each value is rounded to the 8 significant bits of a bfloat16.
pub const ANYCCL_COMPRESS_BF16: anyccl_compression = 201;
/// Each value becomes one byte, and each 128 values share a scale.
pub const ANYCCL_COMPRESS_INT8: anyccl_compression = 202;

/// Where a buffer is: ANYCCL_HOST, ANYCCL_CUDA or ANYCCL_ROCM.
pub type anyccl_memory = i32;
/// Ordinary memory.
pub const ANYCCL_HOST: anyccl_memory = 0;
/// Memory of the CUDA device that the setting `device` names.
pub const ANYCCL_CUDA: anyccl_memory = 1;
/// Memory of the ROCm device that the setting `device` names.
pub const ANYCCL_ROCM: anyccl_memory = 2;

/// Whether a transfer is a send or a receive.
pub type anyccl_direction = i32;
/// The transfer reads its buffer.
pub const ANYCCL_SEND: anyccl_direction = 1;
/// The transfer fills its buffer.
pub const ANYCCL_RECV: anyccl_direction = 2;

/// Elements in memory. A call's input and output agree in type, memory and stream. They are apart, or in place: the
/// same, or the smaller is this rank's own block of the larger. A buffer that only the root needs may be NULL
/// elsewhere.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyccl_buffer {
    /// sizeof(anyccl_buffer)
    pub size: usize,
    /// The first element, aligned for its type. It may be NULL if there are none.
    pub data: *mut c_void,
    /// The number of elements.
    pub count: usize,
    /// The type of the elements.
    pub dtype: anyccl_dtype,
    /// The kind of memory that holds the elements.
    pub memory: anyccl_memory,
    /// For device memory, the cudaStream_t or hipStream_t that the call is ordered on. NULL is the default stream.
    pub stream: *mut c_void,
}

/// How a buffer divides into one block for each rank, in elements.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyccl_layout {
    /// sizeof(anyccl_layout)
    pub size: usize,
    /// The length of each block.
    pub counts: *const usize,
    /// Where each block starts. If this is NULL, they lie back to back and fill the buffer.
    pub offsets: *const usize,
    /// The length of both arrays, which has to be the communicator's size.
    pub ranks: usize,
}

/// One send or receive in anyccl_batch. A receive matches the earliest message from its peer that has the same tag.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anyccl_transfer {
    /// sizeof(anyccl_transfer)
    pub size: usize,
    /// The buffer to send or fill. Its count and type must equal those of the peer's buffer.
    pub buffer: *const anyccl_buffer,
    /// ANYCCL_SEND or ANYCCL_RECV.
    pub direction: anyccl_direction,
    /// The other rank, or for a receive ANYCCL_ANY_RANK.
    pub peer: c_int,
    /// Any number, by which a receive is matched with a send. NCCL and RCCL take only 0.
    pub tag: u32,
    /// Set on success: the rank that a receive came from, and ANYCCL_NO_RANK for a send.
    pub source: c_int,
}
