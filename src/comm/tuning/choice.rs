//! How calls are grouped for tuning, and what is chosen for each such case.

use crate::types::operation::Operation;

/// What, besides its operation and size, decides which methods a call may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Kind {
    Plain,
    /// A sum or product of floats, whose bits depend on the order.
    Rounding,
    /// Promised to fold ranks in order.
    Exact,
    Shared,
    SharedInPlace,
    /// These two are for a vendor's library.
    Device,
    DeviceRounding,
}

/// Calls that share a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Case {
    pub operation: Operation,
    pub kind: Kind,
    /// The longest block has this many bits in its length.
    pub class: u8,
}

impl Case {
    pub const CLASSES: usize = 48;

    #[inline]
    pub fn new(operation: Operation, kind: Kind, bytes: usize) -> Self {
        Self { operation, kind, class: (usize::BITS - bytes.leading_zeros()).min(Self::CLASSES as u32 - 1) as u8 }
    }

    pub fn least_bytes(self) -> usize {
        (1 << self.class) / 2
    }
}

/// How to make one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Choice {
    /// The backend's own number for an algorithm, or for a way to copy.
    pub method: u8,
    /// The logarithm of a segment's bytes.
    pub segment: u8,
    /// Whether the result is written past the cache.
    pub streams_result: bool,
    /// The logarithm of how many segments are under way at once: in a pipeline, or on NCCL's channels.
    pub depth: u8,
}

impl Choice {
    /// For a logarithm that is left to the vendor's library.
    pub const UNSET: u8 = u8::MAX;

    pub fn power(logarithm: u8) -> Option<usize> {
        1usize.checked_shl(logarithm.into())
    }
}
