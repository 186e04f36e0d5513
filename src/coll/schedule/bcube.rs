//! A reduce-scatter by recursive division into `radix` parts, and then the all-gather that mirrors it. With radix 2 this
//! is halving-doubling. A rank sends as little as in a ring, in a logarithmic number of rounds.
//!
//! The last division may be into fewer parts. Ranks that still do not fit hand their input to one that does.

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};

/// The ranks that own a block, and how many full divisions there are.
pub(super) fn core(ranks: usize, radix: usize) -> (usize, u32) {
    let depth = ranks.ilog(radix);
    (ranks / radix.pow(depth) * radix.pow(depth), depth)
}

pub(super) fn all_reduce(at: &Schedule<'_>, radix: usize, round: usize, steps: &mut Vec<Step>) -> bool {
    let (core, depth) = core(at.ranks, radix);
    if at.rank >= core {
        let host = at.rank - core;
        match round {
            0 => steps.extend((0..core).map(|block| Step::Send { to: host, block: Input(block) })),
            1 => steps.extend((0..core).map(|block| Step::Recv { from: host, block: Output(block) })),
            _ => return false,
        }
        return true;
    }
    let guest = Some(at.rank + core).filter(|&guest| guest < at.ranks);
    let stages = depth as usize + usize::from(core > radix.pow(depth));
    let partial = |block| if round == 0 { Input(block) } else { Output(block) };
    let (stage, gathers) = match (guest, round.checked_sub(guest.is_some().into())) {
        (Some(from), None) => {
            for block in 0..core {
                let landing = Scratch { slot: block, like: block };
                steps.push(Step::Recv { from, block: landing });
                steps.push(Step::Reduce { to: Output(block), left: Input(block), right: landing, last: false });
            }
            return true;
        }
        (_, Some(turn)) if turn < stages => (turn, false),
        (_, Some(turn)) if turn < 2 * stages => (2 * stages - 1 - turn, true),
        (Some(to), Some(turn)) if turn == 2 * stages => {
            steps.extend((0..core).map(|block| Step::Send { to, block: Output(block) }));
            return true;
        }
        _ => return false,
    };
    // Before the division this rank shares `size` blocks with as many ranks, and after it `part`.
    let size = core / radix.pow(stage as u32);
    let (parts, part) = (radix.min(size), size / radix.min(size));
    let blocks_of = |rank: usize| rank - rank % part..rank - rank % part + part;
    for nth in 1..parts {
        let peer = at.rank - at.rank % size + (at.rank + nth * part) % size;
        if gathers {
            steps.extend(blocks_of(at.rank).map(|block| Step::Send { to: peer, block: Output(block) }));
            steps.extend(blocks_of(peer).map(|block| Step::Recv { from: peer, block: Output(block) }));
            continue;
        }
        steps.extend(blocks_of(peer).map(|block| Step::Send { to: peer, block: partial(block) }));
        for block in blocks_of(at.rank) {
            let landing = Scratch { slot: nth * part + block % part, like: block };
            let (left, last) = (if nth == 1 { partial(block) } else { Output(block) }, part == 1 && nth + 1 == parts);
            steps.extend([
                Step::Recv { from: peer, block: landing },
                Step::Reduce { to: Output(block), left, right: landing, last },
            ]);
        }
    }
    true
}
