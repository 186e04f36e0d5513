//! Rings: each rank sends only to the next, and one pass takes `ranks - 1` rounds.

use super::Block::{self, Input, Output, Scratch};
use super::{Schedule, Step};

/// Each partial result travels up the ring, and ends at the rank that owns its block.
pub(super) fn reduce_scatter(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round + 1 >= schedule.ranks {
        return false;
    }
    let (sent, received) = (schedule.below(round + 1), schedule.below(round + 2));
    let outgoing = if round == 0 { Input(sent) } else { Scratch { slot: (round + 1) % 2, like: sent } };
    let incoming = Scratch { slot: round % 2, like: received };
    let last = received == schedule.rank;
    steps.extend([
        Step::Send { to: schedule.above(1), block: outgoing },
        Step::Recv { from: schedule.below(1), block: incoming },
        Step::Reduce {
            to: if last { Output(received) } else { incoming },
            left: incoming,
            right: Input(received),
            last,
        },
    ]);
    true
}

/// `own` is where this rank's block is at the start.
pub(super) fn all_gather(schedule: &Schedule<'_>, round: usize, own: Block, steps: &mut Vec<Step>) -> bool {
    if round + 1 >= schedule.ranks {
        return false;
    }
    steps.extend([
        Step::Send { to: schedule.above(1), block: if round == 0 { own } else { Output(schedule.below(round)) } },
        Step::Recv { from: schedule.below(1), block: Output(schedule.below(round + 1)) },
    ]);
    steps.extend((round == 0).then_some(Step::Copy { to: Output(schedule.rank), from: own }));
    true
}

pub(super) fn all_reduce(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    reduce_scatter(schedule, round, steps)
        || all_gather(schedule, round + 1 - schedule.ranks, Output(schedule.rank), steps)
}

/// Every rank's whole buffer goes round the ring. All then fold the same buffers, in rank order.
pub(super) fn all_reduce_whole(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round + 1 >= schedule.ranks {
        return false;
    }
    let of = |rank: usize| if rank == schedule.rank { Input(0) } else { Scratch { slot: rank, like: 0 } };
    steps.push(Step::Send { to: schedule.above(1), block: of(schedule.below(round)) });
    steps.push(Step::Recv { from: schedule.below(1), block: of(schedule.below(round + 1)) });
    steps.extend((round + 2 == schedule.ranks).then_some(Step::FoldRanks { to: Output(0), index: 0 }));
    true
}
