//! Collective algorithms, as pure functions from a round to its steps. Nothing here does I/O or knows a length.
//!
//! A [`Schedule`] gives one rank's [`Step`]s, which refer to memory as [`Block`]s. Each family of algorithms has a
//! file, whose functions append the steps of a round and return false when the round is past the last.
//!
//! In a round, all sends and receives progress together; then its local steps run, in order. Rounds are each rank's own
//! and need not have the same numbers as its peers'. Between two ranks, messages arrive in the order they were listed.
//!
//! Rounds that are connected by messages must be able to run at the same time: none may have to wait for another's end.
//! That lets the executor interleave the rounds of several segments, and the symbolic test proves it.

mod bcube;
mod bruck;
mod compressed;
mod cost;
mod direct;
mod doubling;
mod host_ring;
mod hosts;
mod leaders;
mod ring;
mod scan;
mod tree;

use std::ops::Range;

use self::compressed::Compressed;
pub(crate) use self::cost::LinkModel;
pub(crate) use self::hosts::Hosts;
use self::leaders::Leaders;
use self::tree::Tree;
use crate::bootstrap::config::Algorithm;
use crate::types::compression::TileBytes;
use crate::types::operation::{Operation, Shape};

/// The scratch memory that one slot of the window may use.
pub(crate) const SCRATCH_BYTES: usize = 8 << 20;
/// The scratch memory for all slots together, in a group that spans hosts.
pub(crate) const WINDOW_SCRATCH_BYTES: usize = 32 << 20;
/// The most slots in a window.
const MAX_WINDOW: usize = 128;
/// The most segments that one slot of the window has under way.
pub(crate) const MAX_OVERLAP: usize = 3;
pub(crate) const CACHE_LINE: usize = 64;

/// A block of one of the call's buffers. A buffer that is not cut into blocks is the same for every index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Block {
    Input(usize),
    Output(usize),
    /// A slot of scratch memory, as long as the block with index `like`.
    Scratch {
        slot: usize,
        like: usize,
    },
    /// A slot of scratch memory, as long as the block with index `like` is once it has been compressed.
    Packed {
        slot: usize,
        like: usize,
    },
}

/// Neighbouring slots of scratch memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slots {
    pub first: usize,
    pub count: usize,
}

impl Slots {
    const NONE: Self = Self { first: 0, count: 0 };
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Send {
        to: usize,
        block: Block,
    },
    Recv {
        from: usize,
        block: Block,
    },
    Copy {
        to: Block,
        from: Block,
    },
    /// Combines `left` and `right` into `to`. `last` marks the step after which every rank has been counted, where an
    /// average divides.
    Reduce {
        to: Block,
        left: Block,
        right: Block,
        last: bool,
    },
    /// Folds block `index` of all the ranks that make up the result, in rank order. Our own comes from the input, and
    /// rank `r`'s from scratch slot `r`.
    FoldRanks {
        to: Block,
        index: usize,
    },
    /// Adds up block `index` of the input, the `plain` scratch slots and the `packed` ones. The sum is compressed if
    /// `to` is a packed slot. `last` is as in `Reduce`.
    AddUp {
        to: Block,
        index: usize,
        plain: Slots,
        packed: Slots,
        last: bool,
    },
    Decompress {
        to: Block,
        from: Block,
    },
}

/// One rank's part in one collective.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule<'a> {
    pub operation: Operation,
    pub algorithm: Algorithm,
    pub rank: usize,
    pub ranks: usize,
    pub root: usize,
    /// This may differ between ranks, so it never changes what is sent.
    pub in_place: bool,
    /// The number of parts into which `bcube` divides at each stage.
    pub radix: usize,
    /// Which ranks share a host. It is given only if the transport is faster inside a host, or the call is compressed.
    pub hosts: Option<&'a Hosts>,
    /// The sizes of a tile, if the call is compressed. `algorithm` then has no effect.
    pub compression: Option<TileBytes>,
}

impl Algorithm {
    /// The algorithms that an operation has.
    pub(crate) fn of(operation: Operation) -> &'static [Self] {
        use Operation::*;
        match operation {
            Barrier => &[Self::Bruck],
            Broadcast => &[Self::Tree, Self::Chain, Self::Direct],
            Reduce => &[Self::Tree, Self::Chain, Self::Direct, Self::TwoStep],
            AllReduce => &[
                Self::RecursiveDoubling,
                Self::ChunkedRing,
                Self::HalvingDoubling,
                Self::Bcube,
                Self::Ring,
                Self::Direct,
                Self::TwoStep,
            ],
            ReduceScatter | ReduceScatterV | AllGather | AllGatherV => &[Self::Bruck, Self::Ring, Self::Direct],
            Scan | ExclusiveScan => &[Self::RecursiveDoubling, Self::Chain, Self::Direct],
            Gather | Scatter => &[Self::Tree, Self::Direct],
            GatherV | ScatterV => &[Self::Direct],
            AllToAll => &[Self::Bruck, Self::Pairwise],
            AllToAllV => &[Self::Pairwise],
            Batch | Synchronize | Split | SharedBuffer | Grow => &[],
        }
    }

    /// Whether a reduction folds ranks 0, 1, 2, ... in one step.
    pub(crate) fn keeps_rank_order(self) -> bool {
        matches!(self, Self::Direct | Self::TwoStep)
    }
}

impl<'a> Schedule<'a> {
    /// How many blocks the buffers of an `all_reduce` or `reduce` are cut into, if they are.
    #[inline]
    pub fn block_count(&self) -> Option<usize> {
        if let Some(hosts) = self.compressed_between() {
            return compressed::block_count(self, hosts);
        }
        match self.algorithm {
            Algorithm::ChunkedRing | Algorithm::TwoStep => Some(self.ranks),
            Algorithm::HalvingDoubling | Algorithm::Bcube => {
                Some(bcube::active_ranks(self.ranks, self.effective_radix()).0)
            }
            _ => None,
        }
    }

    /// The hosts, if the call is compressed.
    #[inline]
    fn compressed_between(&self) -> Option<&'a Hosts> {
        self.compression.and(self.hosts)
    }

    fn effective_radix(&self) -> usize {
        if self.algorithm == Algorithm::Bcube { self.radix } else { 2 }
    }

    /// Whether one leader on each host does all of that host's communication with other hosts.
    #[inline]
    fn has_leaders(&self) -> bool {
        let is_rooted = self.operation.flow().has_root() && self.operation.shape() == Shape::Whole;
        let is_tree = is_rooted && matches!(self.algorithm, Algorithm::Tree | Algorithm::Chain);
        let is_doubling = self.operation == Operation::AllReduce && self.algorithm == Algorithm::RecursiveDoubling;
        self.hosts.is_some() && self.compression.is_none() && (is_tree || is_doubling)
    }

    /// The hosts, if the algorithm has a form with two levels.
    #[inline]
    fn two_levels(&self) -> Option<&'a Hosts> {
        self.hosts.filter(|_| self.has_leaders() || self.period().is_some())
    }

    /// If the schedule lets segments overlap, the rounds from the start of one segment to the start of the next. A slot
    /// of the window then has several under way, and a round need not list the steps for one peer next to each other.
    #[inline]
    pub fn period(&self) -> Option<usize> {
        let hops = self.hosts?.count() - 1;
        match self.algorithm {
            _ if self.compression.is_some() => Some(compressed::overlap(self.operation).0),
            Algorithm::ChunkedRing => Some(2 * hops),
            Algorithm::Ring if self.operation != Operation::AllReduce => Some(hops),
            _ => None,
        }
    }

    /// The most segments that one slot of the window has under way.
    #[inline]
    pub fn overlap(&self) -> usize {
        match self.compression {
            Some(_) => compressed::overlap(self.operation).1,
            None => 1 + usize::from(self.period().is_some()),
        }
    }

    /// The length of every segment but the last is a multiple of this, which is a power of two. Tiles then start at the
    /// same elements whatever that length is.
    #[inline]
    pub fn granule(&self) -> usize {
        self.compression.map_or(CACHE_LINE, |tile| tile.plain)
    }

    /// The longest segment of a block that fits the scratch memory and has no more than `most` bytes.
    #[inline]
    pub fn segment_limit(&self, most: usize) -> usize {
        let granule = self.granule();
        most.max(granule).min(SCRATCH_BYTES / (self.overlap() * self.scratch_bytes(granule)) * granule)
    }

    /// How many segments of `len` bytes have to be under way to keep the links busy, as far as `scratch` bytes of scratch
    /// memory allow. `len` has to be within [`segment_limit`](Self::segment_limit).
    pub fn window(&self, len: usize, links: LinkModel, scratch: usize) -> usize {
        let sent_in_round = match self.compression.zip(self.hosts) {
            Some((tile, hosts)) => tile.packed_len(len) * (hosts.count() - 1),
            None => len,
        };
        // One more segment is being folded while the others travel.
        let wanted = 1 + (links.bytes_in_flight / self.sharers()).div_ceil(sent_in_round);
        wanted.min(scratch / (self.overlap() * self.scratch_bytes(len))).min(MAX_WINDOW)
    }

    /// How many ranks share a host's link. They all do, unless only a leader uses it.
    #[inline]
    pub fn sharers(&self) -> usize {
        self.hosts.filter(|_| !self.has_leaders()).map_or(1, |hosts| hosts.largest())
    }

    /// The scratch memory that a segment of `len` bytes needs. The packed slots come after the plain ones.
    #[inline]
    pub fn scratch_bytes(&self, len: usize) -> usize {
        self.scratch_slots() * len + self.compression.map_or(0, |tile| self.packed_slots() * tile.packed_len(len))
    }

    fn packed_slots(&self) -> usize {
        self.compressed_between().map_or(0, |hosts| compressed::packed_slots(self, hosts))
    }

    /// The number of plain scratch slots needed. It is the same on every rank, since the segment size follows from it.
    pub fn scratch_slots(&self) -> usize {
        use Operation::*;
        if let Some(hosts) = self.compressed_between() {
            return compressed::scratch_slots(self, hosts);
        }
        let reduces = self.operation.reduces();
        match (self.algorithm, self.operation) {
            (Algorithm::Direct | Algorithm::TwoStep, _) if reduces => self.ranks,
            _ if self.has_leaders() => self.ranks.ilog2() as usize + 2,
            (Algorithm::Ring, AllReduce) | (Algorithm::HalvingDoubling | Algorithm::Bcube, _) => self.ranks,
            (Algorithm::Ring | Algorithm::ChunkedRing, _) if reduces => self.hosts.map_or(2, host_ring::scratch_slots),
            (Algorithm::Bruck, ReduceScatter | ReduceScatterV | AllToAll) => 2 * self.ranks,
            (Algorithm::Chain, ExclusiveScan) => 2,
            (Algorithm::Tree, Reduce) => self.ranks.ilog2() as usize + 1,
            (Algorithm::Tree, Gather | Scatter) => self.ranks,
            _ => 1,
        }
    }

    /// Appends the steps of `round`. Returns false when that is past the last.
    pub fn round(&self, round: usize, steps: &mut Vec<Step>) -> bool {
        use Operation::*;
        if self.ranks == 1 {
            steps.extend(
                (round == 0 && !self.sources().is_empty())
                    .then_some(Step::Copy { to: Block::Output(0), from: Block::Input(0) }),
            );
            return round == 0;
        }
        if let Some(hosts) = self.compressed_between() {
            return Compressed { schedule: self, hosts }.round(round, steps);
        }
        let hosts = self.two_levels();
        match (self.operation, self.algorithm, hosts) {
            (.., Some(hosts)) if self.has_leaders() => Leaders { schedule: self, hosts }.round(round, steps),
            (AllReduce, _, Some(hosts)) => host_ring::all_reduce(self, hosts, round, steps),
            (AllGather | AllGatherV, _, Some(hosts)) => {
                host_ring::all_gather(self, hosts, round, Block::Input(0), steps)
            }
            (ReduceScatter | ReduceScatterV, _, Some(hosts)) => host_ring::reduce_scatter(self, hosts, round, steps),
            (Barrier, ..) => bruck::barrier(self, round, steps),
            (Broadcast, ..) => Tree::new(self).broadcast(round, steps),
            (Gather | GatherV, ..) => Tree::new(self).gather(round, steps),
            (Scatter | ScatterV, ..) => Tree::new(self).scatter(round, steps),
            (Reduce | AllReduce, Algorithm::TwoStep, _) => direct::reduce_in_two_steps(self, round, steps),
            (Reduce | AllReduce | ReduceScatter | ReduceScatterV | Scan | ExclusiveScan, Algorithm::Direct, _) => {
                direct::reduce(self, round, steps)
            }
            (Reduce, ..) => Tree::new(self).reduce(round, steps),
            (AllReduce, Algorithm::Ring, _) => ring::all_reduce_whole(self, round, steps),
            (AllReduce, Algorithm::ChunkedRing, _) => ring::all_reduce(self, round, steps),
            (AllReduce, Algorithm::HalvingDoubling | Algorithm::Bcube, _) => {
                bcube::all_reduce(self, self.effective_radix(), round, steps)
            }
            (AllReduce, ..) => doubling::all_reduce(self, round, steps),
            (ReduceScatter | ReduceScatterV, Algorithm::Ring, _) => ring::reduce_scatter(self, round, steps),
            (ReduceScatter | ReduceScatterV, ..) => bruck::reduce_scatter(self, round, steps),
            (AllGather | AllGatherV, Algorithm::Ring, _) => ring::all_gather(self, round, Block::Input(0), steps),
            (AllGather | AllGatherV, Algorithm::Direct, _) => direct::all_gather(self, round, steps),
            (AllGather | AllGatherV, ..) => bruck::all_gather(self, round, steps),
            (Scan | ExclusiveScan, Algorithm::Chain, _) => scan::chain(self, round, steps),
            (Scan | ExclusiveScan, ..) => scan::doubling(self, round, steps),
            (AllToAll, Algorithm::Bruck, _) => bruck::all_to_all(self, round, steps),
            (AllToAll | AllToAllV, ..) => direct::all_to_all_pairwise(self, round, steps),
            (Batch | Synchronize | Split | SharedBuffer | Grow, ..) => false,
        }
    }

    /// The ranks whose inputs go into this rank's output.
    fn sources(&self) -> Range<usize> {
        self.operation.flow().sources(self.rank, self.ranks, self.root)
    }

    /// The ranks whose outputs this rank's input goes into.
    fn destinations(&self) -> Range<usize> {
        self.operation.flow().destinations(self.rank, self.ranks, self.root)
    }

    /// The rank `distance` places up the ring.
    fn above(&self, distance: usize) -> usize {
        (self.rank + distance) % self.ranks
    }

    /// The rank `distance` places down the ring, for a distance of at most one lap.
    fn below(&self, distance: usize) -> usize {
        self.above(self.ranks - distance)
    }

    /// All other ranks, starting with the next, so that they do not all address the same peer first.
    fn others(&self) -> impl Iterator<Item = usize> + Clone {
        (1..self.ranks).map(|distance| self.above(distance))
    }
}

#[cfg(test)]
mod tests;
