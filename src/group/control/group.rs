//! A rank's shared state in one group, and how the rank fails, aborts or leaves there.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::command::Command;
use super::health::Health;
use super::inbox::Inbox;
use super::lane_table::LaneTable;
use super::membership::Membership;
use super::node::Node;
use super::protocol::Protocol;
use super::waits::Waits;
use crate::group::failure::Member;
use crate::group::trace::Recorder;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result, error};

/// The state of one group that the program's threads and the control thread share.
pub(crate) struct Control {
    pub node: Arc<Node<Control>>,
    pub membership: Membership,
    pub health: Health,
    pub recorder: Recorder,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
    pub(super) waits: Waits,
    pub(super) inbox: Inbox,
    pub(super) lanes: LaneTable,
    pub(super) protocol: OnceLock<Arc<dyn Protocol>>,
    /// This rank's latest failure in another group, and how many calls it had made in this group by then.
    failure_cause: Mutex<Option<(Error, u64)>>,
    aborts: AtomicUsize,
    /// Why a `shrink` is refused, if it is.
    shrink_refusal: OnceLock<Error>,
    /// The name of the backend, once it has connected.
    pub backend: OnceLock<String>,
    /// The group that a `split`, `shrink` or `grow` of this one is connecting. An abort is passed on to it.
    connecting_child: Mutex<Weak<Control>>,
}

impl Control {
    pub(super) fn new(node: &Arc<Node<Self>>, context_id: u64, membership: Membership, rank: usize) -> Self {
        let mut lowest = HashMap::new();
        let host_of = |(rank, member): (usize, &Member)| *lowest.entry(node.roster.hosts[member.node]).or_insert(rank);
        Self {
            hosts: membership.members.by_rank.iter().enumerate().map(host_of).collect(),
            node: Arc::clone(node),
            health: Health::new(rank, context_id, Arc::clone(&node.monitor)),
            recorder: Recorder::default(),
            membership,
            waits: Waits::default(),
            inbox: Inbox::new(),
            lanes: LaneTable::default(),
            protocol: OnceLock::new(),
            failure_cause: Mutex::default(),
            aborts: AtomicUsize::new(0),
            shrink_refusal: OnceLock::new(),
            backend: OnceLock::new(),
            connecting_child: Mutex::default(),
        }
    }

    pub(super) fn context_id(&self) -> u64 {
        self.member(self.health.rank).context_id
    }

    pub fn member(&self, rank: usize) -> Member {
        self.membership.members.by_rank[rank]
    }

    /// Converts a rank of the job to a rank of this group.
    pub fn rank_of_node(&self, node: usize) -> Option<usize> {
        self.membership.members.rank_of_node(node)
    }

    pub fn rank_of(&self, member: Member) -> Option<usize> {
        self.membership.members.rank_of(member)
    }

    /// Prepares an error of this group for the program or for another group, by adding which rank of the job is at
    /// fault. This group's ranks mean nothing elsewhere.
    pub fn export(&self, error: Error) -> Error {
        let members = &self.membership.members.by_rank;
        if self.membership.is_whole_job() {
            return error;
        }
        match error.peer().and_then(|peer| Some((peer, members.get(peer)?.node))) {
            Some((peer, node)) if !error.has_job_peer() => error
                .with_peers(Some(peer), node)
                .noting(format_args!("in this group of {}, rank {peer} is rank {node} of the job", members.len())),
            _ => error,
        }
    }

    /// Converts the rank at fault in an [exported](Self::export) error to a rank of this group.
    pub fn import(&self, error: Error) -> Error {
        match error.job_peer() {
            Some(node) => error.with_peers(self.rank_of_node(node), node),
            None => error,
        }
    }

    /// Leaves this group and tells its other ranks. It does nothing the second time, or in a forked child.
    pub fn leave(self: &Arc<Self>) {
        if self.node.owner_process.is_current() {
            self.failure_cause().inspect(|cause| self.health.withdraw(cause.clone()));
            if self.node.groups.remove(self.context_id(), self.health.has_failed()) {
                self.node.command(Command::Leave(Arc::clone(self)));
            }
        }
    }

    /// Fails unless this is the first `shrink`, and the rank may still vote.
    pub fn begin_shrinking(&self) -> Result<()> {
        let again = error!(InvalidArgument, "shrink: it has been called before; expected it once a communicator");
        self.shrink_refusal.set(again).or_else(|_| self.shrink_refusal.get().cloned().map_or(Ok(()), Err))
    }

    /// Fails this rank and leaves the group for good, so that it cannot go on by `shrink` either.
    pub fn renounce(self: &Arc<Self>, cause: &Error) {
        self.shrink_refusal.get_or_init(|| cause.clone().during("shrink: the others may have grown without this rank"));
        self.health.withdraw(cause.clone());
        self.leave();
    }

    /// Poisons this rank and tells the others.
    pub fn fail(&self, error: Error, collective: Option<u64>) {
        if self.health.own_failure().is_none() {
            self.record_cause_in_other_groups(&error);
        }
        self.health.fail(error, collective);
    }

    /// Records `error` as the failure cause in this rank's other groups. A program that fails in one group stops
    /// calling the rest, and their ranks should not blame it for that.
    pub fn record_cause_in_other_groups(&self, error: &Error) {
        let error = self.export(error.clone());
        for other in self.node.groups.live().iter().filter(|other| other.context_id() != self.context_id()) {
            *lock(&other.failure_cause) = Some((error.clone(), other.recorder.calls()));
        }
    }

    /// The failure in another group that this rank has had since its last call in this one.
    pub fn failure_cause(&self) -> Option<Error> {
        let is_current = lock(&self.failure_cause).as_ref()?.1 == self.recorder.calls();
        self.latest_failure_cause().filter(|_| is_current)
    }

    /// As [`failure_cause`](Self::failure_cause), however many calls have followed.
    pub fn latest_failure_cause(&self) -> Option<Error> {
        let (cause, node) = (lock(&self.failure_cause).as_ref()?.0.clone(), self.node.rank);
        let culprit = cause.job_peer().unwrap_or(node);
        let error = error!(PeerLost, "rank {node} of the job gave up over a failure in another group: {cause}");
        Some(error.with_peers(self.rank_of_node(culprit), culprit))
    }

    /// Clears the failure cause in all of this rank's groups. The program has recovered, so an earlier failure no
    /// longer explains its absence from any of them.
    pub fn forget_failure_causes(&self) {
        self.node.groups.live().iter().for_each(|control| *lock(&control.failure_cause) = None);
    }

    /// Fails the group with `reason`, and also a child group that is still connecting.
    pub fn abort(self: &Arc<Self>, reason: Error) {
        if self.node.owner_process.is_current() {
            self.aborts.fetch_add(1, Ordering::SeqCst);
            self.fail(reason.clone(), None);
            self.node.command(Command::WriteTrace);
            let child = lock(&self.connecting_child).upgrade();
            // A grown group is a job of its own, in which the members have the ranks that they have here.
            child.inspect(|child| match Arc::ptr_eq(&child.node, &self.node) {
                true => child.fail(child.import(self.export(reason)), None),
                false => child.fail(reason, None),
            });
        }
    }

    /// Returns how many aborts there have been, for code that has to notice one although the group has failed already.
    pub fn aborts(&self) -> usize {
        self.aborts.load(Ordering::SeqCst)
    }

    pub fn set_connecting_child(&self, child: Weak<Control>) {
        *lock(&self.connecting_child) = child;
    }
}
