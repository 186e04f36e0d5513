//! What an exporter says about its memory.

use std::ffi::c_void;

use anyccl::{DType, LogicalType, Place};

/// The type of an array's elements.
#[derive(Clone, Copy)]
pub enum Element {
    Number(DType),
    Logical(LogicalType),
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
        let choices = [LogicalType::ComplexF16, LogicalType::ComplexF32, LogicalType::ComplexF64];
        choices.into_iter().find(|logical| logical.width() * logical.dtype().size() == bytes).map(Self::Logical)
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::Number(dtype) => dtype,
            Self::Logical(logical) => logical.dtype(),
        }
    }

    pub fn logical(self) -> Option<LogicalType> {
        if let Self::Logical(logical) = self { Some(logical) } else { None }
    }

    pub fn bytes(self) -> usize {
        self.width() * self.dtype().size()
    }

    /// How many of the library's elements make one of these.
    pub fn width(self) -> usize {
        self.logical().map_or(1, LogicalType::width)
    }
}

/// Describes an array's memory, without keeping it alive.
#[derive(Clone, Copy)]
pub struct View {
    pub address: *mut c_void,
    pub count: usize,
    pub element: Element,
    pub place: Place,
    /// The index of the one device that can use the memory. Host memory and managed memory have none.
    pub device: Option<usize>,
    pub is_contiguous: bool,
    pub is_writable: bool,
}
