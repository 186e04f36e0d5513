//! The schedules of calls that are compressed between hosts. Every value is compressed at most twice, however many hosts
//! there are, because no partial sum is passed on from host to host.
//!
//! Each block has an *owner*, and on every other host a *handler*. A reduction has these rounds:
//!
//! 0. A host's ranks give their plain blocks to the handlers, which add them up and compress the sums.
//! 1. Those go to the owners, which add them to their own host's plain blocks. A reduce_scatter ends here. Otherwise
//!    the owners compress the results.
//! 2. The results go to the handlers, or to the root.
//! 3. The handlers share them inside their hosts. Every rank decompresses them, the owner too, so all get the same bits.
//!
//! An all_gather compresses each rank's block, and goes on with round 2. Rounds line up on all ranks, so the executor
//! overlaps those that stay inside a host with the other rounds of another segment.

use super::Block::{self, Input, Output, Packed, Scratch};
use super::{Hosts, Schedule, Slots, Step};
use crate::types::operation::Operation;

/// The number of blocks that a reduction with one result is cut into.
pub(super) fn block_count(schedule: &Schedule<'_>, hosts: &Hosts) -> Option<usize> {
    match schedule.operation {
        Operation::AllReduce => Some(schedule.ranks),
        Operation::Reduce => Some(schedule.ranks - hosts.members(hosts.of(schedule.root)).len()),
        _ => None,
    }
}

/// The rounds from the start of one segment to the start of the next, and the segments that are then under way.
pub(super) fn overlap(operation: Operation) -> (usize, usize) {
    match operation {
        Operation::ReduceScatter => (1, 2),
        Operation::AllGather => (1, 3),
        _ => (2, 2),
    }
}

/// A rank receives plain blocks from its neighbours for the block that it owns, and for those that it handles.
pub(super) fn scratch_slots(schedule: &Schedule<'_>, hosts: &Hosts) -> usize {
    let on_host = |locals: usize| (1 + schedule.ranks.div_ceil(locals)) * (locals - 1);
    let most = (0..hosts.count()).map(|host| on_host(hosts.members(host).len())).max();
    most.filter(|_| schedule.operation.reduces()).unwrap_or(0)
}

/// There is a slot for each block, and then one for each other host's sum of the block that this rank owns.
pub(super) fn packed_slots(schedule: &Schedule<'_>, hosts: &Hosts) -> usize {
    schedule.ranks + if schedule.operation.reduces() { hosts.count() - 1 } else { 0 }
}

/// A block, and the rank that owns it.
#[derive(Clone, Copy)]
struct Share {
    block: usize,
    owner: usize,
}

impl Share {
    fn packed(self) -> Block {
        Packed { slot: self.block, like: self.block }
    }
}

pub(super) struct Compressed<'a> {
    pub schedule: &'a Schedule<'a>,
    pub hosts: &'a Hosts,
}

impl Compressed<'_> {
    pub fn round(&self, round: usize, steps: &mut Vec<Step>) -> bool {
        let (operation, rank) = (self.schedule.operation, self.schedule.rank);
        match (operation, round) {
            (Operation::AllGather, 0) => {
                let to = Packed { slot: rank, like: rank };
                steps.push(Step::AddUp { to, index: rank, plain: Slots::NONE, packed: Slots::NONE, last: true });
            }
            (Operation::AllGather, 1) | (Operation::AllReduce | Operation::Reduce, 2) => self.send_results(steps),
            (Operation::AllGather, 2) | (Operation::AllReduce | Operation::Reduce, 3) => self.share_results(steps),
            (_, 0) => self.add_up_host(steps),
            (_, 1) => self.add_up_hosts(steps),
            _ => return false,
        }
        true
    }

    fn host(&self) -> usize {
        self.hosts.of(self.schedule.rank)
    }

    fn other_hosts(&self) -> impl Iterator<Item = usize> {
        (1..self.hosts.count()).map(|distance| (self.host() + distance) % self.hosts.count())
    }

    /// The other ranks on this host.
    fn neighbours(&self) -> impl Iterator<Item = usize> {
        self.hosts.members(self.host()).iter().copied().filter(|&rank| rank != self.schedule.rank)
    }

    /// The root's host owns no block, so that its link carries only the results.
    fn shares(&self) -> impl Iterator<Item = Share> {
        let Schedule { operation, ranks, root, .. } = *self.schedule;
        let owns = move |rank: &usize| operation != Operation::Reduce || self.hosts.of(*rank) != self.hosts.of(root);
        (0..ranks).filter(owns).enumerate().map(|(block, owner)| Share { block, owner })
    }

    fn own_share(&self) -> Option<Share> {
        self.shares().find(|share| share.owner == self.schedule.rank)
    }

    /// The rank that deals with a block on `host`. On the owner's host that is the owner.
    fn handler(&self, share: Share, host: usize) -> usize {
        let members = self.hosts.members(host);
        if self.hosts.of(share.owner) == host { share.owner } else { members[share.block % members.len()] }
    }

    /// The blocks that `rank` owns or handles.
    fn handled_by(&self, rank: usize) -> impl Iterator<Item = Share> {
        self.shares().filter(move |&share| self.handler(share, self.hosts.of(rank)) == rank)
    }

    /// The blocks that this rank handles for owners on other hosts.
    fn handled_for_others(&self) -> impl Iterator<Item = Share> {
        self.handled_by(self.schedule.rank).filter(|share| share.owner != self.schedule.rank)
    }

    /// Where the neighbours' plain blocks arrive.
    fn plain_slots(&self, share: Share) -> Slots {
        let locals = self.hosts.members(self.host()).len();
        let position = if share.owner == self.schedule.rank { 0 } else { 1 + share.block / locals };
        Slots { first: position * (locals - 1), count: locals - 1 }
    }

    fn add_up_host(&self, steps: &mut Vec<Step>) {
        for (number, peer) in self.neighbours().enumerate() {
            steps.extend(self.handled_by(peer).map(|share| Step::Send { to: peer, block: Input(share.block) }));
            steps.extend(self.handled_by(self.schedule.rank).map(|share| {
                let slot = self.plain_slots(share).first + number;
                Step::Recv { from: peer, block: Scratch { slot, like: share.block } }
            }));
        }
        steps.extend(self.handled_for_others().map(|share| {
            let (plain, packed) = (self.plain_slots(share), Slots::NONE);
            Step::AddUp { to: share.packed(), index: share.block, plain, packed, last: false }
        }));
    }

    fn add_up_hosts(&self, steps: &mut Vec<Step>) {
        steps.extend(self.handled_for_others().map(|share| Step::Send { to: share.owner, block: share.packed() }));
        let Some(own) = self.own_share() else { return };
        let packed = Slots { first: self.schedule.ranks, count: self.hosts.count() - 1 };
        steps.extend(
            self.other_hosts().zip(packed.first..).map(|(host, slot)| Step::Recv {
                from: self.handler(own, host),
                block: Packed { slot, like: own.block },
            }),
        );
        let to = if self.schedule.operation == Operation::ReduceScatter { Output(own.block) } else { own.packed() };
        steps.push(Step::AddUp { to, index: own.block, plain: self.plain_slots(own), packed, last: true });
    }

    fn send_results(&self, steps: &mut Vec<Step>) {
        let (Schedule { operation, rank, root, .. }, own) = (*self.schedule, self.own_share());
        let receive = |share: Share| Step::Recv { from: share.owner, block: share.packed() };
        if operation == Operation::Reduce {
            steps.extend(own.map(|own| Step::Send { to: root, block: own.packed() }));
            steps.extend(self.shares().filter(|_| rank == root).map(receive));
        } else if let Some(own) = own {
            steps
                .extend(self.other_hosts().map(|host| Step::Send { to: self.handler(own, host), block: own.packed() }));
            steps.extend(self.handled_for_others().map(receive));
        }
    }

    fn share_results(&self, steps: &mut Vec<Step>) {
        for peer in self.neighbours().filter(|_| self.schedule.operation != Operation::Reduce) {
            steps.extend(
                self.handled_by(self.schedule.rank).map(|share| Step::Send { to: peer, block: share.packed() }),
            );
            steps.extend(self.handled_by(peer).map(|share| Step::Recv { from: peer, block: share.packed() }));
        }
        if !self.schedule.sources().is_empty() {
            steps.extend(self.shares().map(|share| Step::Decompress { to: Output(share.block), from: share.packed() }));
        }
    }
}
