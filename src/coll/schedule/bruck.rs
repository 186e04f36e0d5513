//! Bruck's family: a logarithmic number of rounds for any number of ranks, over distances that double or halve.

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};

fn rounds(at: &Schedule<'_>) -> usize {
    at.ranks.next_power_of_two().ilog2() as usize
}

fn doubling_distance(at: &Schedule<'_>, round: usize) -> Option<usize> {
    (round < rounds(at)).then(|| 1 << round)
}

pub(super) fn barrier(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let Some(distance) = doubling_distance(at, round) else { return false };
    steps.push(Step::Send { to: at.below(distance), block: Input(0) });
    steps.push(Step::Recv { from: at.above(distance), block: Output(0) });
    true
}

/// Before a round, a rank has the blocks of itself and the `distance - 1` ranks above it.
pub(super) fn all_gather(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let Some(distance) = doubling_distance(at, round) else { return false };
    for nth in 0..distance.min(at.ranks - distance) {
        steps.push(Step::Send {
            to: at.below(distance),
            block: if nth == 0 { Input(0) } else { Output(at.above(nth)) },
        });
        steps.push(Step::Recv { from: at.above(distance), block: Output(at.above(distance + nth)) });
    }
    steps.extend((round == 0).then_some(Step::Copy { to: Output(at.rank), from: Input(0) }));
    true
}

/// [`all_gather`] backwards. The partial result for the rank `nth` above is in slot `nth`, once there is one.
pub(super) fn reduce_scatter(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let Some(exponent) = rounds(at).checked_sub(round + 1) else { return false };
    let (distance, farthest) = (1 << exponent, 1 << (rounds(at) - 1));
    let slot = |slot, nth| Scratch { slot, like: at.above(nth) };
    let partial = |nth: usize| match round {
        0 => Input(at.above(nth)),
        1 if nth >= at.ranks - farthest => Input(at.above(nth)),
        _ => slot(nth, nth),
    };
    for nth in 0..distance.min(at.ranks - distance) {
        let (landing, last) = (slot(farthest + nth, nth), distance == 1);
        steps.extend([
            Step::Send { to: at.above(distance), block: partial(distance + nth) },
            Step::Recv { from: at.below(distance), block: landing },
            Step::Reduce {
                to: if last { Output(at.rank) } else { slot(nth, nth) },
                left: partial(nth),
                right: landing,
                last,
            },
        ]);
    }
    true
}

/// The block that has to go `nth` ranks up makes one hop for each bit of `nth`.
pub(super) fn all_to_all(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    // Two slots for each, taken in turn, since one block arrives while another leaves.
    let after_hops = |nth: usize, hops: u32| match hops {
        0 => Input(at.above(nth)),
        _ => Scratch { slot: nth + at.ranks * (hops as usize % 2), like: 0 },
    };
    let Some(distance) = doubling_distance(at, round) else { return false };
    for nth in (0..at.ranks).filter(|nth| nth & distance != 0) {
        let hops = (nth % distance).count_ones();
        steps.push(Step::Send { to: at.above(distance), block: after_hops(nth, hops) });
        steps.push(Step::Recv { from: at.below(distance), block: after_hops(nth, hops + 1) });
    }
    if round + 1 == rounds(at) {
        let deliver = |nth: usize| Step::Copy { to: Output(at.below(nth)), from: after_hops(nth, nth.count_ones()) };
        steps.extend((0..at.ranks).map(deliver));
    }
    true
}
