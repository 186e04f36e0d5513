//! Every block goes straight to the rank that needs it. Reductions then see all ranks at once, and fold them in order.

use super::Block::{self, Input, Output, Scratch};
use super::{Schedule, Step};

fn collect_and_fold(at: &Schedule<'_>, to: Block, steps: &mut Vec<Step>) {
    let terms = at.operation.flow().terms(at.rank, at.ranks);
    let senders = at.others().filter(|&from| from < terms);
    steps.extend(senders.map(|from| Step::Recv { from, block: Scratch { slot: from, like: at.rank } }));
    steps.push(Step::FoldRanks { to, index: at.rank });
}

/// Any reduction, in one round.
pub(super) fn reduce(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round > 0 {
        return false;
    }
    steps.extend(at.others().filter(|to| at.destinations().contains(to)).map(|to| Step::Send { to, block: Input(to) }));
    if !at.sources().is_empty() {
        collect_and_fold(at, Output(at.rank), steps);
    }
    true
}

/// `reduce` or `all_reduce`: each rank folds one block, and passes it to whoever wants the result.
pub(super) fn reduce_in_two_steps(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let keeps = !at.sources().is_empty();
    let folded = if keeps { Output(at.rank) } else { Scratch { slot: at.rank, like: at.rank } };
    match round {
        0 => {
            steps.extend(at.others().map(|to| Step::Send { to, block: Input(to) }));
            collect_and_fold(at, folded, steps);
        }
        1 => {
            steps.extend(
                at.others().filter(|to| at.destinations().contains(to)).map(|to| Step::Send { to, block: folded }),
            );
            steps.extend(at.others().filter(|_| keeps).map(|from| Step::Recv { from, block: Output(from) }));
        }
        _ => return false,
    }
    true
}

pub(super) fn all_gather(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round > 0 {
        return false;
    }
    for peer in at.others() {
        steps.extend([Step::Send { to: peer, block: Input(0) }, Step::Recv { from: peer, block: Output(peer) }]);
    }
    steps.push(Step::Copy { to: Output(at.rank), from: Input(0) });
    true
}

/// Ranks whose sum is `round + 1` swap blocks. Swapping with one partner is what lets it work in place.
pub(super) fn all_to_all_pairwise(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round >= at.ranks {
        return false;
    }
    let partner = (round + 1 + at.ranks - at.rank) % at.ranks;
    if partner == at.rank {
        steps.push(Step::Copy { to: Output(partner), from: Input(partner) });
        return true;
    }
    let landing = if at.in_place { Scratch { slot: 0, like: partner } } else { Output(partner) };
    steps.extend([
        Step::Send { to: partner, block: Input(partner) },
        Step::Recv { from: partner, block: landing },
        Step::Copy { to: Output(partner), from: landing },
    ]);
    true
}
