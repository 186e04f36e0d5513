//! What ranks must agree on about a collective, packed small enough to go in every message header.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::types::compression::Compression;
use crate::types::dtype::ReduceOp;
use crate::types::logical_type::TypeCode;
use crate::types::operation::{Lengths, Operation, Shape};

/// One collective call, in three words. The first has the sequence number, the operation, the type and the reduce op.
/// The second has the count and the compression. The third has the root, or a checksum in its place, and the lineage.
///
/// The lineage is a running hash of all earlier signatures. It exposes a mismatch in which every rank only sent, such
/// as two roots of one broadcast, at the next call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature(pub [u64; 3]);

const SEQUENCE_BITS: u32 = 48;
const TYPE_SHIFT: u32 = 5;
const OP_SHIFT: u32 = TYPE_SHIFT + TypeCode::BITS;
const OP_BITS: u32 = 4;
const REFUSED: u64 = 1 << 63;
const ON_DEVICE: u64 = 1 << 62;
/// No address space is large enough for a count to reach these bits.
const COMPRESSION_SHIFT: u32 = 62;

// A value that outgrew its field would make two different calls compare equal. Reduce ops and compressions count
// from 1.
const _: () = assert!(Operation::ALL.len() <= 1 << TYPE_SHIFT && ReduceOp::ALL.len() < 1 << OP_BITS);
const _: () = assert!(SEQUENCE_BITS + OP_SHIFT + OP_BITS <= ON_DEVICE.ilog2());
const _: () = assert!(Compression::ALL.len() < 1 << (u64::BITS - COMPRESSION_SHIFT));

impl Signature {
    /// Makes a signature with no sequence number yet. `detail` is the root if there is one. Otherwise it is a checksum
    /// of the layout's counts, where all ranks have the same ones, or of the lengths of a coalesced list.
    #[inline]
    pub fn new(
        operation: Operation,
        dtype: impl Into<TypeCode>,
        op: Option<ReduceOp>,
        count: usize,
        detail: u32,
    ) -> Self {
        let (dtype, op) = (u64::from(dtype.into().0), op.map_or(0, |op| op as u64 + 1));
        let kinds = operation as u64 | dtype << TYPE_SHIFT | op << OP_SHIFT;
        Self([kinds << SEQUENCE_BITS, count as u64, detail.into()])
    }

    /// Records whether the buffers are on a device. Ranks have to agree on that, since device memory takes another
    /// route than host memory.
    #[inline]
    pub fn on_device(self, is_on_device: bool) -> Self {
        Self([self.0[0] | if is_on_device { ON_DEVICE } else { 0 }, self.0[1], self.0[2]])
    }

    /// Records the compression that the call allows.
    pub fn compressed(self, compression: Compression) -> Self {
        Self([self.0[0], self.0[1] | (compression as u64 + 1) << COMPRESSION_SHIFT, self.0[2]])
    }

    /// Returns the signature that replaces this one once its call has been refused. It keeps only the sequence number
    /// and the lineage, so that all refusals of a call compare equal.
    pub fn refused(self) -> Self {
        Self([REFUSED | self.sequence(), 0, self.0[2] >> 32 << 32])
    }

    /// Gives this call the sequence number and lineage that follow `previous`. The first call follows the default
    /// signature and is number 1.
    #[inline]
    pub fn after(self, previous: Self) -> Self {
        let [kinds, count, detail] = self.0;
        let [a, b, c] = previous.0;
        let sequence = (previous.sequence() + 1) % (1 << SEQUENCE_BITS);
        Self([kinds | sequence, count, detail | u64::from(checksum([a, b, c])) << 32])
    }

    #[inline]
    pub fn sequence(self) -> u64 {
        self.0[0] % (1 << SEQUENCE_BITS)
    }

    /// Whether the two signatures describe the same call, ignoring their lineage.
    pub fn same_arguments(self, other: Self) -> bool {
        self.0[..2] == other.0[..2] && self.0[2] as u32 == other.0[2] as u32
    }

    /// The call's operation, or `None` if the call was refused.
    pub fn operation(self) -> Option<Operation> {
        Operation::ALL.get(self.field(0, TYPE_SHIFT)).copied().filter(|_| self.0[0] & REFUSED == 0)
    }

    /// The hash of all the signatures before this one.
    pub fn lineage(self) -> u32 {
        (self.0[2] >> 32) as u32
    }

    /// Describes the call's arguments for a message. Returns `None` for a call that has no buffers or was refused.
    pub fn arguments(self) -> Option<String> {
        let operation = self.operation().filter(|operation| operation.shape() != Shape::NoBuffers)?;
        let dtype = TypeCode(self.field(TYPE_SHIFT, TypeCode::BITS) as u8);
        let (count, detail) = (dtype.values_in(self.0[1] % (1 << COMPRESSION_SHIFT)), self.0[2] as u32);
        let op = self.field(OP_SHIFT, OP_BITS).checked_sub(1).and_then(|index| ReduceOp::ALL.get(index));
        let compression = (self.0[1] >> COMPRESSION_SHIFT).checked_sub(1);
        let compression = compression.and_then(|index| Compression::ALL.get(index as usize));
        let parts = [
            Some(format!("{dtype}{}", if self.0[0] & ON_DEVICE == 0 { "" } else { " on a device" })),
            (!operation.is_irregular()).then(|| format!("count {count}")),
            op.map(ReduceOp::to_string),
            compression.map(|compression| format!("compress {compression}")),
            match operation.shape().lengths() {
                _ if operation.flow().has_root() => Some(format!("root {detail}")),
                Some(Lengths::Common) => Some(format!("counts with checksum {detail:08x}")),
                _ => (detail != 0).then(|| format!("a list of lengths with checksum {detail:08x}")),
            },
        ];
        Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }

    fn field(self, shift: u32, bits: u32) -> usize {
        (self.0[0] >> (SEQUENCE_BITS + shift)) as usize % (1 << bits)
    }
}

/// A fast hash for telling calls apart. It is not cryptographic.
#[inline]
pub(crate) fn checksum(words: impl IntoIterator<Item = u64>) -> u32 {
    let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (words.into_iter().fold(1, mix) >> 32) as u32
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sequence = self.sequence();
        match (self.operation(), self.arguments()) {
            (Some(operation), Some(arguments)) => write!(f, "{operation} #{sequence} ({arguments})"),
            (Some(operation), None) => write!(f, "{operation} #{sequence}"),
            _ if self.0[0] & REFUSED != 0 => write!(f, "a call #{sequence} that was refused for its arguments"),
            _ => write!(f, "an unknown call #{sequence}"),
        }
    }
}
