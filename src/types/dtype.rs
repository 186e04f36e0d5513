//! The types of elements, and the ways to reduce them.

use half::{bf16, f16};

use crate::types::float8::{F8E4M3, F8E5M2};
use crate::types::names::publish_names;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// `i8`
    I8,
    /// `u8`
    U8,
    /// `i16`
    I16,
    /// `u16`
    U16,
    /// `i32`
    I32,
    /// `u32`
    U32,
    /// `i64`
    I64,
    /// `u64`
    U64,
    /// IEEE half precision, [`f16`](struct@f16)
    F16,
    /// Brain floating point, [`bf16`]
    BF16,
    /// `f32`
    F32,
    /// `f64`
    F64,
    /// An 8-bit float with 3 bits of mantissa, [`F8E4M3`]
    F8E4M3,
    /// An 8-bit float with 2 bits of mantissa, [`F8E5M2`]
    F8E5M2,
}

publish_names!(DType);

/// The bytes in an element, and whether it is a floating-point number.
struct Representation {
    size: usize,
    is_float: bool,
}

impl DType {
    #[inline]
    const fn describe(self) -> Representation {
        const INTEGER: bool = false;
        const FLOAT: bool = true;
        let (size, is_float) = match self {
            Self::I8 | Self::U8 => (1, INTEGER),
            Self::I16 | Self::U16 => (2, INTEGER),
            Self::I32 | Self::U32 => (4, INTEGER),
            Self::I64 | Self::U64 => (8, INTEGER),
            Self::F8E4M3 | Self::F8E5M2 => (1, FLOAT),
            Self::F16 | Self::BF16 => (2, FLOAT),
            Self::F32 => (4, FLOAT),
            Self::F64 => (8, FLOAT),
        };
        Representation { size, is_float }
    }

    /// Bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        self.describe().size
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        self.describe().is_float
    }
}

/// How a reduction combines the ranks' elements. Sums and products of integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least value. On host backends NaN wins, and -0 is less than +0.
    Min,
    /// The greatest value. On host backends NaN wins, and +0 is greater than -0.
    Max,
    /// The mean. A mean of integers never wraps, and is truncated towards zero; NCCL and RCCL refuse it.
    Avg,
    /// Bitwise and, for integers.
    BitAnd,
    /// Bitwise or, for integers.
    BitOr,
    /// Bitwise exclusive or, for integers.
    BitXor,
}

publish_names!(ReduceOp);

impl ReduceOp {
    /// Whether elements of `dtype` can be reduced this way.
    #[inline]
    pub const fn accepts(self, dtype: DType) -> bool {
        match self {
            Self::Sum | Self::Prod | Self::Min | Self::Max | Self::Avg => true,
            Self::BitAnd | Self::BitOr | Self::BitXor => !dtype.is_float(),
        }
    }
}

/// A Rust type that buffers can hold. This trait is sealed.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        const _: () = assert!(size_of::<$type>() == DType::$dtype.size());
    )+};
}

elements!(
    i8 => I8, u8 => U8, i16 => I16, u16 => U16, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2
);
