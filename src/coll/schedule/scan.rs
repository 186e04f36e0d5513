//! Inclusive and exclusive scans. Their partial results are passed on, so these schedules cannot divide for an average.

use super::Block::{self, Input, Output, Scratch};
use super::{Schedule, Step};

const RECEIVED: Block = Scratch { slot: 0, like: 0 };

fn is_exclusive(schedule: &Schedule<'_>) -> bool {
    !schedule.sources().contains(&schedule.rank)
}

/// Hillis and Steele's scan: each rank adds the partial result of the rank 1, 2, 4, ... below it. For an exclusive scan,
/// the inputs first move up by one rank, and rank 0 then takes no part.
pub(super) fn doubling(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let lowest = usize::from(is_exclusive(schedule));
    let (distance, from_rank, sent) = match round {
        0 if lowest == 0 => {
            steps.push(Step::Copy { to: Output(0), from: Input(0) });
            return true;
        }
        0 => (1, 0, Input(0)),
        _ if schedule.rank >= lowest && 1 << (round - 1) < schedule.ranks - lowest => {
            (1 << (round - 1), lowest, Output(0))
        }
        _ => return false,
    };
    if schedule.rank + distance < schedule.ranks {
        steps.push(Step::Send { to: schedule.rank + distance, block: sent });
    }
    if schedule.rank >= from_rank + distance {
        steps.push(Step::Recv { from: schedule.rank - distance, block: RECEIVED });
        steps.push(match round {
            0 => Step::Copy { to: Output(0), from: RECEIVED },
            _ => Step::Reduce { to: Output(0), left: RECEIVED, right: Output(0), last: false },
        });
    }
    true
}

/// Each rank adds its input to the total of the ranks below, and passes that up. Segments make this a pipeline.
pub(super) fn chain(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let (is_exclusive, has_next) = (is_exclusive(schedule), schedule.rank + 1 < schedule.ranks);
    let total = match schedule.rank {
        0 => Input(0),
        _ if is_exclusive => Scratch { slot: 1, like: 0 },
        _ => Output(0),
    };
    match round {
        0 if schedule.rank == 0 => {
            steps.extend((!is_exclusive).then_some(Step::Copy { to: Output(0), from: Input(0) }))
        }
        0 => {
            steps.push(Step::Recv { from: schedule.rank - 1, block: RECEIVED });
            if has_next || !is_exclusive {
                steps.push(Step::Reduce { to: total, left: RECEIVED, right: Input(0), last: false });
            }
            steps.extend(is_exclusive.then_some(Step::Copy { to: Output(0), from: RECEIVED }));
        }
        1 if has_next => steps.push(Step::Send { to: schedule.rank + 1, block: total }),
        _ => return false,
    }
    true
}
