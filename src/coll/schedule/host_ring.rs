//! A ring of hosts, in which all of a host's ranks take a share of the blocks. Each block crosses each link once.
//!
//! A round moves one host's blocks over the network while it prepares the next host's inside the host. The first and the
//! last round stay inside the host, and rounds line up on all ranks, so the executor overlaps those with other segments.

use super::Block::{self, Input, Output, Scratch};
use super::{Hosts, Schedule, Step};

/// There are slots for the partial results of two rounds, and one to receive each block from each rank that sends it.
pub(super) fn scratch_slots(hosts: &Hosts) -> usize {
    4 * hosts.largest()
}

/// The partial results for a host's blocks start at the next host, and go round the ring to their own.
pub(super) fn reduce_scatter(schedule: &Schedule<'_>, hosts: &Hosts, round: usize, steps: &mut Vec<Step>) -> bool {
    let (count, own_host) = (hosts.count(), hosts.of(schedule.rank));
    if round >= count {
        return false;
    }
    let (locals, blocks_at) =
        (hosts.members(own_host), |round: usize| hosts.members(own_host + count - 1 - round).iter().copied());
    let (is_ours, nth) = (
        |block: &usize| hosts.handler(*block, own_host) == schedule.rank,
        |block| hosts.position(block) / locals.len(),
    );
    let most = hosts.largest().div_ceil(locals.len());
    let partial = |round: usize, block| Scratch { slot: round % 2 * most + nth(block), like: block };
    if let Some(before) = round.checked_sub(1) {
        for block in blocks_at(before).filter(is_ours) {
            let is_untouched = before == 0 && locals.len() == 1;
            let sent = if is_untouched { Input(block) } else { partial(before, block) };
            steps.push(Step::Send { to: hosts.handler(block, own_host + 1), block: sent });
        }
    }
    for block in blocks_at(round) {
        if !is_ours(&block) {
            steps.push(Step::Send { to: hosts.handler(block, own_host), block: Input(block) });
            continue;
        }
        // The previous host's partial result is received into the slot for this rank's position, which is otherwise
        // unused.
        let remote = (round > 0).then(|| hosts.handler(block, own_host + count - 1));
        let sources = locals
            .iter()
            .enumerate()
            .filter_map(|(position, &rank)| Some((position, if rank == schedule.rank { remote? } else { rank })));
        let (mut sources, mut left) = (sources.peekable(), Input(block));
        while let Some((position, from)) = sources.next() {
            let incoming = Scratch { slot: 2 * most + nth(block) * locals.len() + position, like: block };
            let last = block == schedule.rank && sources.peek().is_none();
            let to = if last { Output(block) } else { partial(round, block) };
            steps.extend([Step::Recv { from, block: incoming }, Step::Reduce { to, left, right: incoming, last }]);
            left = to;
        }
    }
    true
}

/// `own` is where this rank's block is at the start.
pub(super) fn all_gather(
    schedule: &Schedule<'_>,
    hosts: &Hosts,
    round: usize,
    own: Block,
    steps: &mut Vec<Step>,
) -> bool {
    let (count, own_host) = (hosts.count(), hosts.of(schedule.rank));
    if round >= count {
        return false;
    }
    let (forwards, blocks_at) =
        (round + 1 < count, |round: usize| hosts.members(own_host + count - round).iter().copied());
    for block in blocks_at(round) {
        match hosts.handler(block, own_host) {
            handler if handler == schedule.rank => {
                let locals = hosts.members(own_host).iter().copied().filter(|&rank| rank != schedule.rank);
                let receivers = forwards.then(|| hosts.handler(block, own_host + 1)).into_iter().chain(locals);
                steps
                    .extend(receivers.map(|to| Step::Send { to, block: if round == 0 { own } else { Output(block) } }));
            }
            from => steps.push(Step::Recv { from, block: Output(block) }),
        }
    }
    for block in blocks_at(round + 1).filter(|&block| forwards && hosts.handler(block, own_host) == schedule.rank) {
        steps.push(Step::Recv { from: hosts.handler(block, own_host + count - 1), block: Output(block) });
    }
    steps.extend((round == 0).then_some(Step::Copy { to: Output(schedule.rank), from: own }));
    true
}

pub(super) fn all_reduce(schedule: &Schedule<'_>, hosts: &Hosts, round: usize, steps: &mut Vec<Step>) -> bool {
    reduce_scatter(schedule, hosts, round, steps)
        || all_gather(schedule, hosts, round - hosts.count(), Output(schedule.rank), steps)
}
