//! Every block goes straight to the rank that needs it. Reductions then see all ranks at once, and fold them in order.

use super::Block::{self, Input, Output, Scratch};
use super::{Schedule, Step};

fn collect_and_fold(schedule: &Schedule<'_>, to: Block, steps: &mut Vec<Step>) {
    let terms = schedule.operation.flow().terms(schedule.rank, schedule.ranks);
    let senders = schedule.others().filter(|&from| from < terms);
    steps.extend(senders.map(|from| Step::Recv { from, block: Scratch { slot: from, like: schedule.rank } }));
    steps.push(Step::FoldRanks { to, index: schedule.rank });
}

/// Makes any reduction in one round.
pub(super) fn reduce(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round > 0 {
        return false;
    }
    steps.extend(
        schedule
            .others()
            .filter(|to| schedule.destinations().contains(to))
            .map(|to| Step::Send { to, block: Input(to) }),
    );
    if !schedule.sources().is_empty() {
        collect_and_fold(schedule, Output(schedule.rank), steps);
    }
    true
}

/// Makes a `reduce` or an `all_reduce`. Each rank folds one block, and sends it to the ranks that get the result.
pub(super) fn reduce_in_two_steps(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let has_result = !schedule.sources().is_empty();
    let folded = if has_result { Output(schedule.rank) } else { Scratch { slot: schedule.rank, like: schedule.rank } };
    match round {
        0 => {
            steps.extend(schedule.others().map(|to| Step::Send { to, block: Input(to) }));
            collect_and_fold(schedule, folded, steps);
        }
        1 => {
            steps.extend(
                schedule
                    .others()
                    .filter(|to| schedule.destinations().contains(to))
                    .map(|to| Step::Send { to, block: folded }),
            );
            steps.extend(schedule.others().filter(|_| has_result).map(|from| Step::Recv { from, block: Output(from) }));
        }
        _ => return false,
    }
    true
}

pub(super) fn all_gather(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round > 0 {
        return false;
    }
    for peer in schedule.others() {
        steps.extend([Step::Send { to: peer, block: Input(0) }, Step::Recv { from: peer, block: Output(peer) }]);
    }
    steps.push(Step::Copy { to: Output(schedule.rank), from: Input(0) });
    true
}

/// Ranks whose sum is `round + 1` swap blocks. Swapping with one partner is what lets it work in place.
pub(super) fn all_to_all_pairwise(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    if round >= schedule.ranks {
        return false;
    }
    let partner = (round + 1 + schedule.ranks - schedule.rank) % schedule.ranks;
    if partner == schedule.rank {
        steps.push(Step::Copy { to: Output(partner), from: Input(partner) });
        return true;
    }
    let incoming = if schedule.in_place { Scratch { slot: 0, like: partner } } else { Output(partner) };
    steps.extend([
        Step::Send { to: partner, block: Input(partner) },
        Step::Recv { from: partner, block: incoming },
        Step::Copy { to: Output(partner), from: incoming },
    ]);
    true
}
