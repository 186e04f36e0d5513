//! The ways in which data can cross between cores. None changes a result's bits.
//!
//! Which is fastest depends on whether the ranks share a cache, and in a virtual machine that changes while the job
//! runs. So this only lists the ways that suit a call, for the tuner.

use std::ops::RangeInclusive;

use strum::VariantArray;

use super::map::{DEEPEST, SLOT_BYTES};
use crate::bootstrap::config::{Config, ShmMethod};
use crate::coll::tune::{self, Space};
use crate::comm::tuning::{Case, Choice, Kind};
use crate::platform::kernels::{Preferences, Stores};
use crate::types::operation::{Flow, Operation, Properties};

/// Below this, a call is mostly latency, and ordinary stores have the least.
pub(super) const SMALL_BELOW: usize = 4 << 10;
/// Below this, a system call costs more than the copy that it saves.
const LEND_FROM: usize = 16 << 10;
/// A reduction over fewer bytes than this, on all ranks together, is not worth a second round.
const SPLIT_FROM: usize = 16 << 10;
/// Over more than this, more than two ranks always split it, or the work of each would grow with their number.
const WHOLE_UP_TO: usize = 256 << 10;
const LONGEST_SEGMENT: u8 = SLOT_BYTES.ilog2() as u8;
const SEGMENTS: RangeInclusive<u8> = 13..=LONGEST_SEGMENT;
/// Long enough to hide the latency of a round, and short enough that a few stay in a core's own cache.
const USUAL_SEGMENT: u8 = 16;

/// A rank that only takes is idle until the first segment has been given, so that should be a small part of the block.
fn one_way_segment(bytes: usize) -> u8 {
    match bytes >> 10 {
        ..128 => 14,
        128..=1024 => 15,
        _ => USUAL_SEGMENT,
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::VariantArray,
    strum::VariantNames,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Method {
    Copy,
    Stream,
    #[strum(serialize = "read")]
    Lend,
    /// Through trays, where the others go through slots.
    Swap,
    /// Each rank folds one block of a reduction, and a second round spreads the results.
    SplitCopy,
    SplitStream,
    SplitSwap,
    /// These two are for shared buffers.
    Whole,
    Split,
}

impl Method {
    #[inline]
    pub fn of(choice: Choice) -> Self {
        Self::VARIANTS[usize::from(choice.method)]
    }

    /// How to write `bytes` bytes into shared memory.
    #[inline]
    pub fn stores(self, bytes: usize) -> Stores {
        match self {
            _ if bytes < SMALL_BELOW => Stores::Cached,
            Self::Stream | Self::SplitStream => Stores::Streaming,
            _ => Stores::for_peer(),
        }
    }

    #[inline]
    pub fn lends(self, bytes: usize) -> bool {
        self == Self::Lend && bytes >= LEND_FROM
    }

    #[inline]
    pub fn splits(self) -> bool {
        matches!(self, Self::SplitCopy | Self::SplitStream | Self::SplitSwap | Self::Split)
    }

    #[inline]
    pub fn swaps(self) -> bool {
        matches!(self, Self::Swap | Self::SplitSwap)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Methods {
    forced: ShmMethod,
    can_lend: bool,
    ranks: usize,
}

impl Methods {
    pub fn new(config: &Config, can_lend: bool, ranks: usize) -> Self {
        Self { forced: config.shm_method, can_lend, ranks }
    }

    pub fn without_lending(self) -> Self {
        let forced = if self.forced == ShmMethod::Read { ShmMethod::Copy } else { self.forced };
        Self { forced, can_lend: false, ..self }
    }

    /// It depends only on what all ranks share.
    #[cold]
    pub fn space(self, case: Case) -> Space {
        use Method::*;
        let (Self { forced, can_lend, ranks }, Case { operation, kind, .. }, bytes) = (self, case, case.least_bytes());
        let (can_split, total) = (operation.has_one_reduced_result(), bytes.saturating_mul(ranks));
        let (Properties { flow, shape, reduces }, is_batch) = (operation.properties(), operation == Operation::Batch);
        let is_small = bytes < SMALL_BELOW;

        // Where ranks only give or only take, the giver runs ahead anyway.
        let is_one_way = is_batch || (flow.has_root() && !reduces);
        let has_root = kind == Kind::Plain && flow.has_root();
        let favours_pair_buffers = Preferences::current().favours_pair_buffers;

        let [whole, split]: [&[Method]; 2] = match (kind, forced) {
            (Kind::Shared, _) => [&[Whole], &[Method::Split]],
            (Kind::SharedInPlace, _) => [&[], &[Method::Split]],
            (_, ShmMethod::Stream) => [&[Stream], &[SplitStream]],
            (_, ShmMethod::Read) => [&[Lend], &[SplitCopy]],
            (_, ShmMethod::Copy) => [&[Copy], &[SplitCopy]],
            (_, ShmMethod::Swap) if is_batch => [&[Copy], &[]],
            (_, ShmMethod::Swap) => [&[Swap], &[SplitSwap]],
            _ if is_small => [&[Copy], &[SplitCopy]],
            // A tray comes back only if something flows the other way.
            _ if favours_pair_buffers && has_root => [&[Copy, Swap, Stream], &[SplitSwap, SplitCopy, SplitStream]],
            _ if favours_pair_buffers => [&[Swap, Copy, Stream], &[SplitSwap, SplitCopy, SplitStream]],
            _ if Stores::for_result(bytes) == Stores::Streaming => {
                [&[Stream, Copy, Swap], &[SplitStream, SplitCopy, SplitSwap]]
            }
            _ => [&[Copy, Stream, Swap], &[SplitCopy, SplitStream, SplitSwap]],
        };
        let must_split = can_split && ranks > 2 && total > WHOLE_UP_TO;
        let mut methods = match ranks {
            _ if !can_split => whole.to_vec(),
            _ if must_split => split.to_vec(),
            3.. if total >= SPLIT_FROM => [split, whole].concat(),
            _ if is_small => whole.to_vec(),
            _ => [whole, split].concat(),
        };
        // A block for many readers would have to be written to a tray for each.
        let has_many_readers = ranks > 2 && flow != Flow::ToRoot && !shape.has_blocks().0;
        if forced == ShmMethod::Auto && (has_many_readers || is_batch) {
            methods.retain(|&method| method != Swap);
        }
        if (kind, forced) == (Kind::Plain, ShmMethod::Auto) && can_lend && !must_split && Lend.lends(bytes) {
            methods.push(Lend);
        }

        let has_segments = |method: Method| method != Whole && (reduces || !method.lends(bytes)) && !is_batch;
        let describe = |method: Method| tune::Method {
            caches_result: method.lends(bytes),
            ..tune::Method::new(method as u8, method.into(), has_segments(method))
        };
        let gathers = shape.has_blocks().1;
        let result = if is_batch {
            0
        } else if gathers {
            total
        } else {
            bytes
        };
        let has_pipeline = kind == Kind::Plain && !is_one_way && case.class > USUAL_SEGMENT;
        let segment = if has_root { one_way_segment(bytes) } else { USUAL_SEGMENT };
        let space = Space::new(case, methods.into_iter().map(describe).collect(), SEGMENTS, segment, result);
        let usual = Choice { depth: has_pipeline.into(), ..space.usual };
        Space { depths: 0..=if has_pipeline { DEEPEST } else { 0 }, usual, ..space }
    }
}
