//! A reduce-scatter by recursive division into `radix` parts, and then the all-gather that mirrors it. With radix 2 this
//! is halving-doubling. A rank sends as little as in a ring, in a logarithmic number of rounds.
//!
//! The last division may be into fewer parts. Each *extra* rank that still does not fit sends its input to a *proxy*
//! rank that does, and gets the result back at the end.

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};

/// Returns how many ranks own a block, and how many full divisions there are.
pub(super) fn active_ranks(ranks: usize, radix: usize) -> (usize, u32) {
    let depth = ranks.ilog(radix);
    (ranks / radix.pow(depth) * radix.pow(depth), depth)
}

pub(super) fn all_reduce(schedule: &Schedule<'_>, radix: usize, round: usize, steps: &mut Vec<Step>) -> bool {
    let (active, depth) = active_ranks(schedule.ranks, radix);
    if schedule.rank >= active {
        let proxy = schedule.rank - active;
        match round {
            0 => steps.extend((0..active).map(|block| Step::Send { to: proxy, block: Input(block) })),
            1 => steps.extend((0..active).map(|block| Step::Recv { from: proxy, block: Output(block) })),
            _ => return false,
        }
        return true;
    }
    let extra = Some(schedule.rank + active).filter(|&extra| extra < schedule.ranks);
    let stages = depth as usize + usize::from(active > radix.pow(depth));
    let partial = |block| if round == 0 { Input(block) } else { Output(block) };
    let (stage, gathers) = match (extra, round.checked_sub(extra.is_some().into())) {
        (Some(from), None) => {
            for block in 0..active {
                let incoming = Scratch { slot: block, like: block };
                steps.push(Step::Recv { from, block: incoming });
                steps.push(Step::Reduce { to: Output(block), left: Input(block), right: incoming, last: false });
            }
            return true;
        }
        (_, Some(nth_round)) if nth_round < stages => (nth_round, false),
        (_, Some(nth_round)) if nth_round < 2 * stages => (2 * stages - 1 - nth_round, true),
        (Some(to), Some(nth_round)) if nth_round == 2 * stages => {
            steps.extend((0..active).map(|block| Step::Send { to, block: Output(block) }));
            return true;
        }
        _ => return false,
    };
    // Before this stage's division, this rank is one of `size` ranks that share `size` blocks. After it, the number is
    // `part`.
    let size = active / radix.pow(stage as u32);
    let (parts, part) = (radix.min(size), size / radix.min(size));
    let blocks_of = |rank: usize| rank - rank % part..rank - rank % part + part;
    for nth in 1..parts {
        let peer = schedule.rank - schedule.rank % size + (schedule.rank + nth * part) % size;
        if gathers {
            steps.extend(blocks_of(schedule.rank).map(|block| Step::Send { to: peer, block: Output(block) }));
            steps.extend(blocks_of(peer).map(|block| Step::Recv { from: peer, block: Output(block) }));
            continue;
        }
        steps.extend(blocks_of(peer).map(|block| Step::Send { to: peer, block: partial(block) }));
        for block in blocks_of(schedule.rank) {
            let incoming = Scratch { slot: nth * part + block % part, like: block };
            let (left, last) = (if nth == 1 { partial(block) } else { Output(block) }, part == 1 && nth + 1 == parts);
            steps.extend([
                Step::Recv { from: peer, block: incoming },
                Step::Reduce { to: Output(block), left, right: incoming, last },
            ]);
        }
    }
    true
}
