//! Bruck's family: a logarithmic number of rounds for any number of ranks, over distances that double or halve.

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};

fn rounds(schedule: &Schedule<'_>) -> usize {
    schedule.ranks.next_power_of_two().ilog2() as usize
}

fn doubling_distance(schedule: &Schedule<'_>, round: usize) -> Option<usize> {
    (round < rounds(schedule)).then(|| 1 << round)
}

pub(super) fn barrier(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let Some(distance) = doubling_distance(schedule, round) else { return false };
    steps.push(Step::Send { to: schedule.below(distance), block: Input(0) });
    steps.push(Step::Recv { from: schedule.above(distance), block: Output(0) });
    true
}

/// Before a round, a rank has the blocks of itself and the `distance - 1` ranks above it.
pub(super) fn all_gather(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let Some(distance) = doubling_distance(schedule, round) else { return false };
    for nth in 0..distance.min(schedule.ranks - distance) {
        steps.push(Step::Send {
            to: schedule.below(distance),
            block: if nth == 0 { Input(0) } else { Output(schedule.above(nth)) },
        });
        steps.push(Step::Recv { from: schedule.above(distance), block: Output(schedule.above(distance + nth)) });
    }
    steps.extend((round == 0).then_some(Step::Copy { to: Output(schedule.rank), from: Input(0) }));
    true
}

/// This is [`all_gather`] run backwards. The partial result for the rank `nth` above is in slot `nth`, once there is
/// one.
pub(super) fn reduce_scatter(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let Some(exponent) = rounds(schedule).checked_sub(round + 1) else { return false };
    let (distance, farthest) = (1 << exponent, 1 << (rounds(schedule) - 1));
    let slot = |slot, nth| Scratch { slot, like: schedule.above(nth) };
    let partial = |nth: usize| match round {
        0 => Input(schedule.above(nth)),
        1 if nth >= schedule.ranks - farthest => Input(schedule.above(nth)),
        _ => slot(nth, nth),
    };
    for nth in 0..distance.min(schedule.ranks - distance) {
        let (incoming, last) = (slot(farthest + nth, nth), distance == 1);
        steps.extend([
            Step::Send { to: schedule.above(distance), block: partial(distance + nth) },
            Step::Recv { from: schedule.below(distance), block: incoming },
            Step::Reduce {
                to: if last { Output(schedule.rank) } else { slot(nth, nth) },
                left: partial(nth),
                right: incoming,
                last,
            },
        ]);
    }
    true
}

/// The block that has to go `nth` ranks up makes one hop for each bit of `nth`.
pub(super) fn all_to_all(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    // Each block alternates between two slots, since its replacement arrives while it is being sent.
    let after_hops = |nth: usize, hops: u32| match hops {
        0 => Input(schedule.above(nth)),
        _ => Scratch { slot: nth + schedule.ranks * (hops as usize % 2), like: 0 },
    };
    let Some(distance) = doubling_distance(schedule, round) else { return false };
    for nth in (0..schedule.ranks).filter(|nth| nth & distance != 0) {
        let hops = (nth % distance).count_ones();
        steps.push(Step::Send { to: schedule.above(distance), block: after_hops(nth, hops) });
        steps.push(Step::Recv { from: schedule.below(distance), block: after_hops(nth, hops + 1) });
    }
    if round + 1 == rounds(schedule) {
        let deliver =
            |nth: usize| Step::Copy { to: Output(schedule.below(nth)), from: after_hops(nth, nth.count_ones()) };
        steps.extend((0..schedule.ranks).map(deliver));
    }
    true
}
