//! How calls are grouped for tuning, and what is chosen for each such case.

use crate::types::operation::Operation;

/// What, besides its operation and size, decides which methods a call may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Kind {
    /// No method changes the result's bits.
    Plain,
    /// A sum or product of floats, whose bits depend on the order.
    Rounding,
    /// A reduction that has to fold the ranks in order.
    Exact,
    /// Every rank's input is in a shared buffer.
    Shared,
    /// As `Shared`, but some rank's output overwrites input that others need.
    SharedInPlace,
    /// A call that a vendor's library makes on a device.
    Device,
    /// As `Device`, but for a reduction of floats.
    DeviceRounding,
}

/// A set of calls that share one search.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Case {
    pub operation: Operation,
    pub kind: Kind,
    /// The size class, which is the number of significant bits in the byte length of the call's longest block.
    pub class: u8,
}

impl Case {
    pub const CLASSES: usize = 48;

    #[inline]
    pub fn new(operation: Operation, kind: Kind, bytes: usize) -> Self {
        Self { operation, kind, class: (usize::BITS - bytes.leading_zeros()).min(Self::CLASSES as u32 - 1) as u8 }
    }

    /// The shortest length in the size class.
    pub fn least_bytes(self) -> usize {
        (1 << self.class) / 2
    }
}

/// How to make one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Choice {
    /// The backend's own number for an algorithm, or for a way to copy.
    pub method: u8,
    /// The base-2 logarithm of a segment's bytes.
    pub segment: u8,
    /// Whether the result is written past the cache.
    pub streams_result: bool,
    /// The base-2 logarithm of how many segments are under way at once: in a pipeline, or on NCCL's channels.
    pub depth: u8,
}

impl Choice {
    /// As a `segment` or `depth`, this leaves the value to the vendor's library.
    pub const UNSET: u8 = u8::MAX;

    /// The value that a `segment` or `depth` stands for, or `None` for [`UNSET`](Self::UNSET).
    pub fn power(logarithm: u8) -> Option<usize> {
        1usize.checked_shl(logarithm.into())
    }
}
