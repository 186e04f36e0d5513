//! What an exporter says about its memory.

use std::ffi::c_void;
use std::fmt;

use anyccl::{DType, Place, ReduceOp};

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    Number(DType),
    /// A pair of these.
    Complex(DType),
    Bool,
    /// With its code in DLPack.
    Float8(u8),
}

impl Element {
    fn of_size(bytes: usize, choices: &[DType]) -> Option<DType> {
        choices.iter().copied().find(|dtype| dtype.size() == bytes)
    }

    pub fn signed(bytes: usize) -> Option<Self> {
        Self::of_size(bytes, &[DType::I8, DType::I16, DType::I32, DType::I64]).map(Self::Number)
    }

    pub fn unsigned(bytes: usize) -> Option<Self> {
        Self::of_size(bytes, &[DType::U8, DType::U16, DType::U32, DType::U64]).map(Self::Number)
    }

    pub fn float(bytes: usize) -> Option<Self> {
        Self::of_size(bytes, &[DType::F16, DType::F32, DType::F64]).map(Self::Number)
    }

    pub fn complex(bytes: usize) -> Option<Self> {
        let Self::Number(part) = Self::float(bytes / 2).filter(|_| bytes.is_multiple_of(2))? else { return None };
        Some(Self::Complex(part))
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Number(dtype) | Self::Complex(dtype) => dtype,
            Self::Bool | Self::Float8(_) => DType::U8,
        }
    }

    /// How many of the library's elements make one of these.
    pub fn width(self) -> usize {
        if matches!(self, Self::Complex(_)) { 2 } else { 1 }
    }

    /// The library's reduction that does `op` to such elements.
    pub fn lower(self, op: ReduceOp) -> Result<ReduceOp, String> {
        use ReduceOp::*;
        match (self, op) {
            (Self::Number(_), _) | (Self::Complex(_), Sum | Avg) | (Self::Bool, BitXor) => Ok(op),
            (Self::Bool, Sum | Max | BitOr) => Ok(Max),
            (Self::Bool, Prod | Min | BitAnd) => Ok(Min),
            (Self::Bool, _) => Err(format!("{op} cannot reduce bools; expected numbers")),
            (Self::Complex(_), _) => Err(format!("{op} cannot reduce complex numbers; expected sum or avg")),
            (Self::Float8(_), _) => Err(format!("{op} cannot reduce 8-bit floats; expected a wider type")),
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(dtype) => write!(f, "{dtype}"),
            Self::Complex(dtype) => write!(f, "complex {dtype}"),
            Self::Bool => f.write_str("bool"),
            Self::Float8(code) => write!(f, "DLPack's 8-bit float {code}"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct View {
    pub address: *mut c_void,
    pub count: usize,
    pub element: Element,
    pub place: Place,
    /// Its index, for device memory.
    pub device: usize,
    pub is_contiguous: bool,
    pub is_writable: bool,
}
