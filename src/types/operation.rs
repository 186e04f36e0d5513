//! The operations, and the one table that says what each does with its buffers.

use std::ops::Range;

use crate::types::names::publish_names;

/// Which method of [`Communicator`](crate::Communicator) a [`Call`](crate::Call) stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Operation {
    /// [`batch`](crate::Communicator::batch), and also `send` and `recv`, which are batches of one.
    Batch,
    /// [`barrier`](crate::Communicator::barrier).
    Barrier,
    /// [`broadcast`](crate::Communicator::broadcast).
    Broadcast,
    /// [`all_reduce`](crate::Communicator::all_reduce).
    AllReduce,
    /// [`reduce`](crate::Communicator::reduce).
    Reduce,
    /// [`reduce_scatter`](crate::Communicator::reduce_scatter).
    ReduceScatter,
    /// [`reduce_scatter_v`](crate::Communicator::reduce_scatter_v).
    ReduceScatterV,
    /// [`all_gather`](crate::Communicator::all_gather).
    AllGather,
    /// [`all_gather_v`](crate::Communicator::all_gather_v).
    AllGatherV,
    /// [`gather`](crate::Communicator::gather).
    Gather,
    /// [`gather_v`](crate::Communicator::gather_v).
    GatherV,
    /// [`scatter`](crate::Communicator::scatter).
    Scatter,
    /// [`scatter_v`](crate::Communicator::scatter_v).
    ScatterV,
    /// [`all_to_all`](crate::Communicator::all_to_all).
    AllToAll,
    /// [`all_to_all_v`](crate::Communicator::all_to_all_v).
    AllToAllV,
    /// [`synchronize`](crate::Communicator::synchronize).
    Synchronize,
    /// [`split`](crate::Communicator::split). The library carries it out itself, so no backend sees it.
    Split,
    /// [`SharedBuffer::new`](crate::SharedBuffer::new). The library carries it out itself, so no backend sees it.
    SharedBuffer,
    /// [`scan`](crate::Communicator::scan).
    Scan,
    /// [`exclusive_scan`](crate::Communicator::exclusive_scan).
    ExclusiveScan,
    /// [`grow`](crate::Communicator::grow). The library carries it out itself, so no backend sees it.
    Grow,
}

publish_names!(Operation);

/// What an operation does. Validation, staging and the backends go by this, and not by the operation's name.
#[derive(Clone, Copy)]
pub(crate) struct Properties {
    pub flow: Flow,
    pub shape: Shape,
    /// Whether the ranks' inputs are combined by a [`ReduceOp`](crate::ReduceOp), rather than copied.
    pub reduces: bool,
}

/// Which ranks' inputs reach which ranks' outputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Flow {
    /// The operation is not a collective: a rank makes it alone, or with the peers that it names.
    Alone,
    /// Every rank's input reaches every rank.
    All,
    /// Only the root has an input, which reaches every rank.
    FromRoot,
    /// Every rank's input reaches the root, and only the root has an output.
    ToRoot,
    /// A rank gets the inputs of the lower ranks, and its own.
    InclusivePrefix,
    /// A rank gets the inputs of the lower ranks only.
    ExclusivePrefix,
}

/// Which of the two buffers have a block for each rank.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shape {
    /// The operation has no input and no output.
    NoBuffers,
    /// Neither buffer has blocks, and the two are equally long.
    Whole,
    /// The output has a block from each rank.
    Gathers(Lengths),
    /// The input has a block for each rank.
    Scatters(Lengths),
    /// The input has a block for each rank, and the output has a block from each rank.
    Exchanges(Lengths),
}

/// How the lengths of the blocks are given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lengths {
    /// All blocks have the same length, which follows from that of the buffer.
    Equal,
    /// A layout gives the lengths, and its counts are the same on all ranks.
    Common,
    /// A layout gives the lengths, and a rank knows only those of the blocks that it sends and receives.
    Private,
}

impl Operation {
    const fn describe(self) -> Properties {
        use Flow::*;
        use Lengths::*;
        use Shape::*;
        const COPIES: bool = false;
        const REDUCES: bool = true;
        let (flow, shape, reduces) = match self {
            Self::Batch | Self::Synchronize => (Alone, NoBuffers, COPIES),
            Self::Barrier | Self::Split | Self::SharedBuffer | Self::Grow => (All, NoBuffers, COPIES),
            Self::Broadcast => (FromRoot, Whole, COPIES),
            Self::AllReduce => (All, Whole, REDUCES),
            Self::Reduce => (ToRoot, Whole, REDUCES),
            Self::ReduceScatter => (All, Scatters(Equal), REDUCES),
            Self::ReduceScatterV => (All, Scatters(Common), REDUCES),
            Self::AllGather => (All, Gathers(Equal), COPIES),
            Self::AllGatherV => (All, Gathers(Common), COPIES),
            Self::Gather => (ToRoot, Gathers(Equal), COPIES),
            Self::GatherV => (ToRoot, Gathers(Private), COPIES),
            Self::Scatter => (FromRoot, Scatters(Equal), COPIES),
            Self::ScatterV => (FromRoot, Scatters(Private), COPIES),
            Self::AllToAll => (All, Exchanges(Equal), COPIES),
            Self::AllToAllV => (All, Exchanges(Private), COPIES),
            Self::Scan => (InclusivePrefix, Whole, REDUCES),
            Self::ExclusiveScan => (ExclusivePrefix, Whole, REDUCES),
        };
        Properties { flow, shape, reduces }
    }

    /// Looks the properties up in a table, since every call asks several times and a `match` may compile to a jump.
    #[inline]
    pub(crate) const fn properties(self) -> Properties {
        const TABLE: [Properties; Operation::ALL.len()] = {
            let (mut table, mut index) = ([Operation::Batch.describe(); _], 0);
            while index < table.len() {
                table[index] = Operation::ALL[index].describe();
                index += 1;
            }
            table
        };
        TABLE[self as usize]
    }

    /// Whether the operation combines the ranks' inputs, and so takes a [`ReduceOp`](crate::ReduceOp).
    #[inline]
    pub const fn reduces(self) -> bool {
        self.properties().reduces
    }

    #[inline]
    pub(crate) fn flow(self) -> Flow {
        self.properties().flow
    }

    #[inline]
    pub(crate) fn shape(self) -> Shape {
        self.properties().shape
    }

    /// Whether every rank takes part, which gives the call a sequence number.
    #[inline]
    pub(crate) fn is_collective(self) -> bool {
        self.flow() != Flow::Alone
    }

    /// Whether each rank knows only the lengths of its own messages, so that no signature can cover them.
    #[inline]
    pub(crate) fn is_irregular(self) -> bool {
        self.shape().lengths() == Some(Lengths::Private)
    }

    /// Whether a call in place writes its result over input that other ranks still need.
    #[inline]
    pub(crate) fn overwrites_what_others_need(self) -> bool {
        let has_one_layout = match self.shape() {
            Shape::Whole | Shape::Exchanges(_) => true,
            Shape::NoBuffers | Shape::Gathers(_) | Shape::Scatters(_) => false,
        };
        has_one_layout && !self.flow().has_root()
    }

    /// Whether the operation has a single result, which combines all ranks' whole inputs. Each rank can then compute a
    /// part of that result.
    #[inline]
    pub(crate) fn has_one_reduced_result(self) -> bool {
        let Properties { flow, shape, reduces } = self.properties();
        reduces && shape == Shape::Whole && matches!(flow, Flow::All | Flow::ToRoot)
    }
}

impl Flow {
    #[inline]
    pub fn has_root(self) -> bool {
        match self {
            Self::FromRoot | Self::ToRoot => true,
            Self::Alone | Self::All | Self::InclusivePrefix | Self::ExclusivePrefix => false,
        }
    }

    /// The ranks whose inputs go into the output of `rank`. They may include `rank` itself.
    #[inline]
    pub fn sources(self, rank: usize, ranks: usize, root: usize) -> Range<usize> {
        match self {
            Self::Alone => 0..0,
            Self::All => 0..ranks,
            Self::FromRoot => root..root + 1,
            Self::ToRoot => 0..if rank == root { ranks } else { 0 },
            Self::InclusivePrefix => 0..rank + 1,
            Self::ExclusivePrefix => 0..rank,
        }
    }

    /// The ranks whose outputs the input of `rank` goes into. They may include `rank` itself.
    #[inline]
    pub fn destinations(self, rank: usize, ranks: usize, root: usize) -> Range<usize> {
        match self {
            Self::Alone => 0..0,
            Self::All => 0..ranks,
            Self::FromRoot => 0..if rank == root { ranks } else { 0 },
            Self::ToRoot => root..root + 1,
            Self::InclusivePrefix => rank..ranks,
            Self::ExclusivePrefix => rank + 1..ranks,
        }
    }

    /// How many ranks, from rank 0 on, a reduction on `rank` combines. A rank that reduces a part on behalf of the root
    /// combines as many as the root would.
    #[inline]
    pub fn terms(self, rank: usize, ranks: usize) -> usize {
        self.sources(rank, ranks, rank).end
    }
}

impl Shape {
    /// How the lengths of the blocks are given, or `None` if no buffer has blocks.
    #[inline]
    pub fn lengths(self) -> Option<Lengths> {
        match self {
            Self::NoBuffers | Self::Whole => None,
            Self::Gathers(lengths) | Self::Scatters(lengths) | Self::Exchanges(lengths) => Some(lengths),
        }
    }

    /// Whether the input, and whether the output, has a block for each rank.
    #[inline]
    pub fn has_blocks(self) -> (bool, bool) {
        match self {
            Self::NoBuffers | Self::Whole => (false, false),
            Self::Gathers(_) => (false, true),
            Self::Scatters(_) => (true, false),
            Self::Exchanges(_) => (true, true),
        }
    }
}

#[cfg(test)]
#[test]
fn every_source_has_its_reader_among_its_destinations() {
    const RANKS: usize = 4;
    for flow in Operation::ALL.iter().map(|operation| operation.flow()) {
        for [from, to, root] in (0..RANKS.pow(3)).map(|n| [n % RANKS, n / RANKS % RANKS, n / RANKS / RANKS]) {
            assert_eq!(
                flow.sources(to, RANKS, root).contains(&from),
                flow.destinations(from, RANKS, root).contains(&to)
            );
        }
    }
}
