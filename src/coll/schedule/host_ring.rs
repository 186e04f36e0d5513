//! A ring of hosts, in which all of a host's ranks take a share of the blocks. Each block crosses each link once.
//!
//! A round moves one host's blocks over the network while it prepares the next host's inside the host. The first and the
//! last round stay inside the host, and rounds line up on all ranks, so the executor overlaps those with other segments.

use super::Block::{self, Input, Output, Scratch};
use super::{Hosts, Schedule, Step};

/// Two turns of partial results, and a landing for each block from each neighbour.
pub(super) fn scratch_slots(hosts: &Hosts) -> usize {
    4 * hosts.largest()
}

/// The partial results for a host's blocks start at the next host, and go round to it.
pub(super) fn reduce_scatter(at: &Schedule<'_>, hosts: &Hosts, round: usize, steps: &mut Vec<Step>) -> bool {
    let (count, here) = (hosts.count(), hosts.of(at.rank));
    if round >= count {
        return false;
    }
    let (locals, blocks_at) =
        (hosts.members(here), |round: usize| hosts.members(here + count - 1 - round).iter().copied());
    let (is_ours, nth) =
        (|block: &usize| hosts.deputy(*block, here) == at.rank, |block| hosts.position(block) / locals.len());
    let most = hosts.largest().div_ceil(locals.len());
    let partial = |round: usize, block| Scratch { slot: round % 2 * most + nth(block), like: block };
    if let Some(before) = round.checked_sub(1) {
        for block in blocks_at(before).filter(is_ours) {
            let is_untouched = before == 0 && locals.len() == 1;
            let sent = if is_untouched { Input(block) } else { partial(before, block) };
            steps.push(Step::Send { to: hosts.deputy(block, here + 1), block: sent });
        }
    }
    for block in blocks_at(round) {
        if !is_ours(&block) {
            steps.push(Step::Send { to: hosts.deputy(block, here), block: Input(block) });
            continue;
        }
        // The previous host's partial result lands in the place that would be our own.
        let remote = (round > 0).then(|| hosts.deputy(block, here + count - 1));
        let sources = locals
            .iter()
            .enumerate()
            .filter_map(|(place, &rank)| Some((place, if rank == at.rank { remote? } else { rank })));
        let (mut sources, mut left) = (sources.peekable(), Input(block));
        while let Some((place, from)) = sources.next() {
            let landing = Scratch { slot: 2 * most + nth(block) * locals.len() + place, like: block };
            let last = block == at.rank && sources.peek().is_none();
            let to = if last { Output(block) } else { partial(round, block) };
            steps.extend([Step::Recv { from, block: landing }, Step::Reduce { to, left, right: landing, last }]);
            left = to;
        }
    }
    true
}

/// `own` is where this rank's block is at the start.
pub(super) fn all_gather(at: &Schedule<'_>, hosts: &Hosts, round: usize, own: Block, steps: &mut Vec<Step>) -> bool {
    let (count, here) = (hosts.count(), hosts.of(at.rank));
    if round >= count {
        return false;
    }
    let (goes_on, blocks_at) = (round + 1 < count, |round: usize| hosts.members(here + count - round).iter().copied());
    for block in blocks_at(round) {
        match hosts.deputy(block, here) {
            deputy if deputy == at.rank => {
                let locals = hosts.members(here).iter().copied().filter(|&rank| rank != at.rank);
                let takers = goes_on.then(|| hosts.deputy(block, here + 1)).into_iter().chain(locals);
                steps.extend(takers.map(|to| Step::Send { to, block: if round == 0 { own } else { Output(block) } }));
            }
            from => steps.push(Step::Recv { from, block: Output(block) }),
        }
    }
    for block in blocks_at(round + 1).filter(|&block| goes_on && hosts.deputy(block, here) == at.rank) {
        steps.push(Step::Recv { from: hosts.deputy(block, here + count - 1), block: Output(block) });
    }
    steps.extend((round == 0).then_some(Step::Copy { to: Output(at.rank), from: own }));
    true
}

pub(super) fn all_reduce(at: &Schedule<'_>, hosts: &Hosts, round: usize, steps: &mut Vec<Step>) -> bool {
    reduce_scatter(at, hosts, round, steps) || all_gather(at, hosts, round - hosts.count(), Output(at.rank), steps)
}
