//! The lossy forms in which a call may send floats, and their sizes.

use crate::types::dtype::DType;
use crate::types::names::publish_names;

/// How a call may shorten the floats that it sends between hosts. See [`Call::compress`](crate::Call::compress).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Compression {
    /// Each value is rounded to the 8 significant bits of a `bf16`.
    Bf16,
    /// Each value becomes one byte, and each 128 values share a scale.
    Int8,
}

publish_names!(Compression);

/// The number of neighbouring values that are compressed together.
pub(crate) const TILE: usize = 128;

/// The bytes in one tile, before and after it is compressed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TileBytes {
    pub plain: usize,
    pub packed: usize,
}

impl TileBytes {
    /// The bytes that `plain` bytes are compressed to. A short last tile is sent whole.
    #[inline]
    pub fn packed_len(self, plain: usize) -> usize {
        plain.div_ceil(self.plain) * self.packed
    }
}

impl Compression {
    /// Whether a call on elements of `dtype` may ask for compression. Those are floats of 16 bits or more.
    pub const fn accepts(self, dtype: DType) -> bool {
        dtype.is_float() && dtype.size() > 1
    }
}
