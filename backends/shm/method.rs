//! The methods by which data can cross between cores. None changes a result's bits.
//!
//! Which is fastest depends on whether the ranks share a cache, and in a virtual machine that changes while the job
//! runs. So this file only lists the methods that suit a call, and the tuner chooses among them.

use std::ops::RangeInclusive;

use strum::VariantArray;

use super::map::{MAX_DEPTH, SLOT_BYTES};
use crate::bootstrap::config::{Config, ShmMethod};
use crate::coll::tune::{self, Space};
use crate::comm::tuning::{Case, Choice, Kind};
use crate::platform::kernels::{Preferences, Stores};
use crate::types::operation::{Flow, Operation, Properties};

/// With fewer bytes than this, a call's time is mostly latency, which is lowest with ordinary stores.
pub(super) const SMALL_BELOW: usize = 4 << 10;
/// A regular call with fewer bytes than this, on all ranks together, takes the path in `small` or that in `tree`.
pub(super) const FLAT_BELOW: usize = 2 * SMALL_BELOW;
/// With fewer ranks than this, reading every other rank's slot cannot take longer than the tree's second hop.
const TREE_FROM_RANKS: usize = 5;
/// From this many ranks, the tree is the first choice, and the tuner's own barriers use it.
pub(super) const MANY_RANKS: usize = 16;
/// With longer inputs than this, rank 0 reads more lines in the tree than any rank does in a split reduction.
const TREE_BEATS_SPLIT_UP_TO: usize = 128;
/// With fewer bytes than this, a system call costs more than the copy that it saves.
const SINGLE_COPY_FROM: usize = 16 << 10;
/// A reduction over fewer bytes than this, on all ranks together, is not worth a second round.
const SPLIT_FROM: usize = 16 << 10;
/// A reduction over more bytes than this, on all ranks together, is always split if there are more than two ranks.
/// Otherwise the work of each rank would grow with their number.
const WHOLE_UP_TO: usize = 256 << 10;
/// The tuner's segment is the base-2 logarithm of the bytes in a chunk.
const LONGEST_SEGMENT: u8 = SLOT_BYTES.ilog2() as u8;
const SEGMENTS: RangeInclusive<u8> = 13..=LONGEST_SEGMENT;
/// Chunks of this length hide the latency of a round, and a few of them still fit a core's own cache.
const USUAL_SEGMENT: u8 = 16;

/// The segment to start with for a block of `bytes` in a collective with a root. A rank that only receives is idle
/// until the first chunk has been sent, so that chunk should be a small part of the block.
fn one_way_segment(bytes: usize) -> u8 {
    match bytes >> 10 {
        ..128 => 14,
        128..=1024 => 15,
        _ => USUAL_SEGMENT,
    }
}

/// Whether small calls of `operation` may use [`Method::Tree`].
pub(super) fn has_tree(operation: Operation, ranks: usize) -> bool {
    matches!(operation, Operation::Barrier | Operation::AllReduce) && ranks >= TREE_FROM_RANKS
}

/// Tuning profiles store these names, in snake case.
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
    /// Copies through the slots with ordinary stores.
    Copy,
    /// Copies through the slots with streaming stores, which bypass the cache.
    Stream,
    /// Reads the sender's own buffer through the kernel, which is a single copy.
    Read,
    /// Copies through pair buffers, or for transfers, through swap buffers.
    Swap,
    /// Like `Copy`, but each rank folds one block of a reduction, and a second round distributes the results.
    SplitCopy,
    /// Like `SplitCopy`, with streaming stores.
    SplitStream,
    /// Like `SplitCopy`, with pair buffers in the first round.
    SplitSwap,
    /// Each rank reads all that it needs from the others' shared buffers.
    Whole,
    /// Each rank folds one block of a reduction from the others' shared buffers, and then reads their results.
    Split,
    /// Each rank reads every other's whole input from its slot, by the path in `small`.
    Flat,
    /// The inputs go up a tree to rank 0, which publishes the result.
    Tree,
    /// Like `Copy`, but on each NUMA node other than the root's, one rank passes a broadcast on to the others.
    Relay,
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
    pub fn is_single_copy(self, bytes: usize) -> bool {
        self == Self::Read && bytes >= SINGLE_COPY_FROM
    }

    #[inline]
    pub fn splits(self) -> bool {
        matches!(self, Self::SplitCopy | Self::SplitStream | Self::SplitSwap | Self::Split)
    }

    #[inline]
    pub fn uses_pair_buffers(self) -> bool {
        matches!(self, Self::Swap | Self::SplitSwap)
    }
}

/// What decides which methods a group may use.
#[derive(Clone, Copy)]
pub(super) struct Methods {
    forced: ShmMethod,
    has_single_copy: bool,
    has_relays: bool,
    ranks: usize,
}

impl Methods {
    pub fn new(config: &Config, has_single_copy: bool, ranks: usize) -> Self {
        Self { forced: config.shm_method, has_single_copy, has_relays: false, ranks }
    }

    pub fn with_relays(self, has_relays: bool) -> Self {
        Self { has_relays, ..self }
    }

    pub fn without_single_copy(self) -> Self {
        let forced = if self.forced == ShmMethod::Read { ShmMethod::Copy } else { self.forced };
        Self { forced, has_single_copy: false, ..self }
    }

    /// The choices that the tuner may try for `case`. They depend only on what all ranks share, so all get the same
    /// list.
    #[cold]
    pub fn space(self, case: Case) -> Space {
        use Method::*;
        let (Self { forced, has_single_copy, has_relays, ranks }, Case { operation, kind, .. }, bytes) =
            (self, case, case.least_bytes());
        let (can_split, total) = (operation.has_one_reduced_result(), bytes.saturating_mul(ranks));
        let (Properties { flow, shape, reduces }, is_batch) = (operation.properties(), operation == Operation::Batch);
        let is_small = bytes < SMALL_BELOW;
        let has_tree = is_small && has_tree(operation, ranks);

        // Where each rank only sends or only receives, the sender runs ahead without being told to pipeline.
        let is_one_way = is_batch || (flow.has_root() && !reduces);
        let has_root = kind == Kind::Plain && flow.has_root();
        let favours_pair_buffers = Preferences::current().favours_pair_buffers;

        let [whole, split]: [&[Method]; 2] = match (kind, forced) {
            (Kind::Shared, _) => [&[Whole], &[Method::Split]],
            (Kind::SharedInPlace, _) => [&[], &[Method::Split]],
            (_, ShmMethod::Stream) => [&[Stream], &[SplitStream]],
            (_, ShmMethod::Read) => [&[Read], &[SplitCopy]],
            (_, ShmMethod::Copy) => [&[Copy], &[SplitCopy]],
            (_, ShmMethod::Swap) => [&[Swap], &[SplitSwap]],
            _ if is_small => [&[Copy], &[SplitCopy]],
            // A pair buffer returns to the sender's cache only if data also flows the other way.
            _ if favours_pair_buffers && has_root => [&[Copy, Swap, Stream], &[SplitSwap, SplitCopy, SplitStream]],
            _ if favours_pair_buffers => [&[Swap, Copy, Stream], &[SplitSwap, SplitCopy, SplitStream]],
            _ if Stores::for_result(bytes) == Stores::Streaming => {
                [&[Stream, Copy, Swap], &[SplitStream, SplitCopy, SplitSwap]]
            }
            _ => [&[Copy, Stream, Swap], &[SplitCopy, SplitStream, SplitSwap]],
        };
        let must_split = can_split && ranks > 2 && total > WHOLE_UP_TO;
        let mut methods = match ranks {
            _ if has_tree && total < FLAT_BELOW => vec![Flat],
            _ if !can_split => whole.to_vec(),
            _ if must_split => split.to_vec(),
            3.. if total >= SPLIT_FROM => [split, whole].concat(),
            _ if is_small => whole.to_vec(),
            _ => [whole, split].concat(),
        };
        // A block with many readers would have to be written to a pair buffer for each of them.
        let has_many_readers = ranks > 2 && flow != Flow::ToRoot && !shape.has_blocks().0;
        if forced == ShmMethod::Auto && has_many_readers && !is_batch {
            methods.retain(|&method| method != Swap);
        }
        if (kind, forced) == (Kind::Plain, ShmMethod::Auto)
            && has_single_copy
            && !must_split
            && Read.is_single_copy(bytes)
        {
            methods.push(Read);
        }
        if has_relays && operation == Operation::Broadcast && forced == ShmMethod::Auto && !is_small {
            methods.insert(0, Relay);
        }
        if has_tree {
            let is_first = ranks >= MANY_RANKS && (total < SPLIT_FROM || bytes <= TREE_BEATS_SPLIT_UP_TO);
            methods.insert(if is_first { 0 } else { methods.len() }, Tree);
        }

        let has_segments = |method: Method| {
            !matches!(method, Whole | Flat | Tree) && (reduces || !method.is_single_copy(bytes)) && !is_batch
        };
        let describe = |method: Method| tune::Method {
            caches_result: method.is_single_copy(bytes),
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
        Space { depths: 0..=if has_pipeline { MAX_DEPTH } else { 0 }, usual, ..space }
    }
}
