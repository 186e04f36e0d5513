//! Rings: each rank sends the least that is possible, to one neighbour, in as many rounds as there are ranks.

use super::Block::{self, Input, Output, Scratch};
use super::{Schedule, Step};

/// Each partial result travels up the ring, and ends at the rank that owns its block.
pub(super) fn reduce_scatter(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round + 1 >= at.ranks {
        return false;
    }
    let (sent, received) = (at.below(round + 1), at.below(round + 2));
    let outgoing = if round == 0 { Input(sent) } else { Scratch { slot: (round + 1) % 2, like: sent } };
    let landing = Scratch { slot: round % 2, like: received };
    let last = received == at.rank;
    steps.extend([
        Step::Send { to: at.above(1), block: outgoing },
        Step::Recv { from: at.below(1), block: landing },
        Step::Reduce { to: if last { Output(received) } else { landing }, left: landing, right: Input(received), last },
    ]);
    true
}

/// `own` is where this rank's block is at the start.
pub(super) fn all_gather(at: &Schedule<'_>, round: usize, own: Block, steps: &mut Vec<Step>) -> bool {
    if round + 1 >= at.ranks {
        return false;
    }
    steps.extend([
        Step::Send { to: at.above(1), block: if round == 0 { own } else { Output(at.below(round)) } },
        Step::Recv { from: at.below(1), block: Output(at.below(round + 1)) },
    ]);
    steps.extend((round == 0).then_some(Step::Copy { to: Output(at.rank), from: own }));
    true
}

pub(super) fn all_reduce(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    reduce_scatter(at, round, steps) || all_gather(at, round + 1 - at.ranks, Output(at.rank), steps)
}

/// Every rank's whole buffer goes round the ring. All then fold the same buffers, in rank order.
pub(super) fn all_reduce_whole(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round + 1 >= at.ranks {
        return false;
    }
    let of = |rank: usize| if rank == at.rank { Input(0) } else { Scratch { slot: rank, like: 0 } };
    steps.push(Step::Send { to: at.above(1), block: of(at.below(round)) });
    steps.push(Step::Recv { from: at.below(1), block: of(at.below(round + 1)) });
    steps.extend((round + 2 == at.ranks).then_some(Step::FoldRanks { to: Output(0), index: 0 }));
    true
}
