//! Types that Rust lacks and other languages have. They are sent as a [`DType`], but ranks still have to agree on them.

use std::fmt;

use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::{Result, error};
use crate::types::names::publish_names;

/// What a buffer's elements stand for, when no [`DType`] says it. See
/// [`Buf::with_logical_type`](crate::Buf::with_logical_type).
///
/// The 8-bit floats here have DLPack's names, and can be moved but not reduced. Its `float8_e4m3fn` and `float8_e5m2` are
/// [`DType::F8E4M3`] and [`DType::F8E5M2`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum LogicalType {
    /// A byte that is 0 or 1. `Sum` and `Max` are *or*, and `Prod` and `Min` are *and*.
    Bool,
    /// Two `f16`. Complex numbers have `Sum` and `Avg`.
    #[strum(serialize = "complex f16")]
    ComplexF16,
    /// Two `f32`.
    #[strum(serialize = "complex f32")]
    ComplexF32,
    /// Two `f64`.
    #[strum(serialize = "complex f64")]
    ComplexF64,
    /// `float8_e3m4`
    #[strum(serialize = "float8_e3m4")]
    F8E3M4,
    /// `float8_e4m3`, which has infinities
    #[strum(serialize = "float8_e4m3")]
    F8E4M3Ieee,
    /// `float8_e4m3b11fnuz`
    #[strum(serialize = "float8_e4m3b11fnuz")]
    F8E4M3B11Fnuz,
    /// `float8_e4m3fnuz`
    #[strum(serialize = "float8_e4m3fnuz")]
    F8E4M3Fnuz,
    /// `float8_e5m2fnuz`
    #[strum(serialize = "float8_e5m2fnuz")]
    F8E5M2Fnuz,
    /// `float8_e8m0fnu`
    #[strum(serialize = "float8_e8m0fnu")]
    F8E8M0Fnu,
}

publish_names!(LogicalType);

/// A class of logical types that are stored and reduced in the same way.
#[derive(Clone, Copy)]
enum Family {
    Bool,
    Complex(DType),
    Float8,
}

impl LogicalType {
    const fn family(self) -> Family {
        match self {
            Self::Bool => Family::Bool,
            Self::ComplexF16 => Family::Complex(DType::F16),
            Self::ComplexF32 => Family::Complex(DType::F32),
            Self::ComplexF64 => Family::Complex(DType::F64),
            Self::F8E3M4
            | Self::F8E4M3Ieee
            | Self::F8E4M3B11Fnuz
            | Self::F8E4M3Fnuz
            | Self::F8E5M2Fnuz
            | Self::F8E8M0Fnu => Family::Float8,
        }
    }

    /// The type of the elements in which a value of this type is stored.
    pub const fn dtype(self) -> DType {
        match self.family() {
            Family::Complex(part) => part,
            Family::Bool | Family::Float8 => DType::U8,
        }
    }

    /// How many elements make one value of this type. Lengths and layouts count elements, not values.
    pub const fn width(self) -> usize {
        match self.family() {
            Family::Complex(_) => 2,
            Family::Bool | Family::Float8 => 1,
        }
    }

    /// Returns the reduction that, applied to the stored elements, has the effect of `op` on the values.
    pub(crate) fn lower(self, op: ReduceOp) -> Result<ReduceOp> {
        use ReduceOp::*;
        let cannot = |what: &str| Err(error!(InvalidArgument, "{op} cannot reduce {what}"));
        match (self.family(), op) {
            (Family::Bool, BitXor) => Ok(op),
            (Family::Bool, Sum | Max | BitOr) => Ok(Max),
            (Family::Bool, Prod | Min | BitAnd) => Ok(Min),
            (Family::Bool, Avg) => cannot("bools; expected numbers"),
            (Family::Complex(_), Sum | Avg) => Ok(op),
            (Family::Complex(_), _) => cannot("complex numbers; expected sum or avg"),
            (Family::Float8, _) => cannot("this kind of 8-bit float; expected float8_e4m3fn or float8_e5m2"),
        }
    }
}

/// The caller's type as ranks compare it: a [`DType`] or a [`LogicalType`], in [`BITS`](Self::BITS) bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TypeCode(pub u8);

const FIRST_LOGICAL: u8 = 16;
const _: () = assert!(DType::ALL.len() <= FIRST_LOGICAL as usize);
const _: () = assert!(FIRST_LOGICAL as usize + LogicalType::ALL.len() <= 1 << TypeCode::BITS);

impl TypeCode {
    pub const BITS: u32 = 5;

    #[inline]
    pub const fn of(dtype: DType) -> Self {
        Self(dtype as u8)
    }

    #[inline]
    pub fn logical(self) -> Option<LogicalType> {
        LogicalType::ALL.get(usize::from(self.0.checked_sub(FIRST_LOGICAL)?)).copied()
    }

    /// The type of the stored elements. It is `None` for a code that names no type, which may come from the network.
    pub fn dtype(self) -> Option<DType> {
        self.logical().map(LogicalType::dtype).or(DType::ALL.get(usize::from(self.0)).copied())
    }

    /// Converts a count of elements to a count of values, which for complex numbers is half as many.
    pub fn values_in(self, elements: u64) -> u64 {
        elements / self.logical().map_or(1, LogicalType::width) as u64
    }
}

impl From<DType> for TypeCode {
    #[inline]
    fn from(dtype: DType) -> Self {
        Self::of(dtype)
    }
}

impl From<LogicalType> for TypeCode {
    #[inline]
    fn from(logical: LogicalType) -> Self {
        Self(FIRST_LOGICAL + logical as u8)
    }
}

impl fmt::Display for TypeCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.logical().map(LogicalType::name).or(self.dtype().map(DType::name)).unwrap_or("an unknown type"))
    }
}
