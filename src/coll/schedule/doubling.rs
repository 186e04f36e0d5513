//! Recursive doubling: partners swap all that they have, at distances 1, 2, 4, ...

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};

/// Each *extra* rank, past the largest power of two, sends its input to a *proxy* rank below that power, and gets the
/// result back at the end.
pub(super) fn all_reduce(schedule: &Schedule<'_>, round: usize, steps: &mut Vec<Step>) -> bool {
    let swaps = schedule.ranks.ilog2() as usize;
    let active = 1 << swaps;
    if schedule.rank >= active {
        let proxy = schedule.rank - active;
        match round {
            0 => steps.push(Step::Send { to: proxy, block: Input(0) }),
            1 => steps.push(Step::Recv { from: proxy, block: Output(0) }),
            _ => return false,
        }
        return true;
    }
    let extra = Some(schedule.rank + active).filter(|&extra| extra < schedule.ranks);
    let partial = if round == 0 { Input(0) } else { Output(0) };
    let incoming = Scratch { slot: 0, like: 0 };
    let receive_and_reduce = |from, last| {
        [Step::Recv { from, block: incoming }, Step::Reduce { to: Output(0), left: partial, right: incoming, last }]
    };
    match (extra, round.checked_sub(extra.is_some().into())) {
        (Some(extra), None) => steps.extend(receive_and_reduce(extra, false)),
        (_, Some(swap)) if swap < swaps => {
            let partner = schedule.rank ^ (1 << swap);
            steps.push(Step::Send { to: partner, block: partial });
            steps.extend(receive_and_reduce(partner, swap + 1 == swaps));
        }
        (Some(extra), Some(swap)) if swap == swaps => steps.push(Step::Send { to: extra, block: Output(0) }),
        _ => return false,
    }
    true
}
