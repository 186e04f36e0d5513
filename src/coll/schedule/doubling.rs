//! Recursive doubling: partners swap all that they have, at distances 1, 2, 4, ...

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};

/// Ranks past the largest power of two hand their input to one inside it, and get the result back at the end.
pub(super) fn all_reduce(at: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let swaps = at.ranks.ilog2() as usize;
    let core = 1 << swaps;
    if at.rank >= core {
        let host = at.rank - core;
        match round {
            0 => steps.push(Step::Send { to: host, block: Input(0) }),
            1 => steps.push(Step::Recv { from: host, block: Output(0) }),
            _ => return false,
        }
        return true;
    }
    let guest = Some(at.rank + core).filter(|&guest| guest < at.ranks);
    let partial = if round == 0 { Input(0) } else { Output(0) };
    let landing = Scratch { slot: 0, like: 0 };
    let take = |from, last| {
        [Step::Recv { from, block: landing }, Step::Reduce { to: Output(0), left: partial, right: landing, last }]
    };
    match (guest, round.checked_sub(guest.is_some().into())) {
        (Some(guest), None) => steps.extend(take(guest, false)),
        (_, Some(swap)) if swap < swaps => {
            let partner = at.rank ^ (1 << swap);
            steps.push(Step::Send { to: partner, block: partial });
            steps.extend(take(partner, swap + 1 == swaps));
        }
        (Some(guest), Some(swap)) if swap == swaps => steps.push(Step::Send { to: guest, block: Output(0) }),
        _ => return false,
    }
    true
}
