//! The operations that can be timed, and what the benchmark has to know about each to check its result.

use std::ops::Range;

use anyccl::Operation;
use clap::ValueEnum;

/// What can be timed. The `_v` forms are given equal counts, and `send_recv` is a ring in one batch.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Op {
    All,
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    SendRecv,
    AllGatherV,
    ReduceScatterV,
    GatherV,
    ScatterV,
    AllToAllV,
    Barrier,
    Scan,
    ExclusiveScan,
}

impl Op {
    /// Replaces `all` with what it stands for.
    pub fn expand(ops: &[Self]) -> &[Self] {
        if ops.contains(&Self::All) { &Self::value_variants()[1..] } else { ops }
    }

    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// The library's operation that is timed, or `None` for `all`.
    pub fn operation(self) -> Option<Operation> {
        if self == Self::SendRecv { Some(Operation::Batch) } else { self.name().parse().ok() }
    }

    pub fn reduces(self) -> bool {
        self.operation().is_some_and(Operation::reduces)
    }

    /// Whether the input, and whether the output, has a block for each rank.
    pub fn has_blocks(self) -> (bool, bool) {
        use Op::*;
        match self {
            All | Barrier | AllReduce | Reduce | Broadcast | SendRecv | Scan | ExclusiveScan => (false, false),
            ReduceScatter | ReduceScatterV | Scatter | ScatterV => (true, false),
            AllGather | AllGatherV | Gather | GatherV => (false, true),
            AllToAll | AllToAllV => (true, true),
        }
    }

    /// The ranks whose inputs have to reach the output of `rank`.
    pub fn sources(self, rank: usize, ranks: usize, root: usize) -> Range<usize> {
        use Op::*;
        let only = |source| source..source + 1;
        match self {
            All | Barrier => 0..0,
            AllReduce | ReduceScatter | ReduceScatterV | AllGather | AllGatherV | AllToAll | AllToAllV => 0..ranks,
            Reduce | Gather | GatherV => 0..if rank == root { ranks } else { 0 },
            Broadcast | Scatter | ScatterV => only(root),
            SendRecv => only((rank + ranks - 1) % ranks),
            Scan => 0..rank + 1,
            ExclusiveScan => 0..rank,
        }
    }

    /// The factor from algorithm bandwidth to bus bandwidth, which compares with a link's speed at any number of ranks.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        use Op::*;
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            AllReduce => 2.0 * others,
            All | Barrier | Reduce | Broadcast | SendRecv | Scan | ExclusiveScan => 1.0,
            ReduceScatter | ReduceScatterV | Scatter | ScatterV => others,
            AllGather | AllGatherV | Gather | GatherV | AllToAll | AllToAllV => others,
        }
    }
}

#[cfg(test)]
#[test]
fn every_operation_of_the_library_is_timed_or_left_out_on_purpose() {
    let timed: Vec<_> = Op::expand(&[Op::All]).iter().map(|op| op.operation().unwrap()).collect();
    let left_out: Vec<_> = Operation::ALL.iter().copied().filter(|operation| !timed.contains(operation)).collect();
    assert_eq!(left_out, [Operation::Synchronize, Operation::Split, Operation::SharedBuffer, Operation::Grow]);
}
