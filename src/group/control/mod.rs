//! The control thread: one for each rank of a job, shared by all its groups, and asleep unless something is wrong or
//! a link is being opened.
//!
//! It gives sockets and a clock to the [failure machine](crate::group::failure), which decides what their troubles mean.

#[cfg(test)]
#[cfg(feature = "tcp")]
mod fuzz;
mod health;
mod history;
mod lanes;
mod letters;
mod links;
mod mail;
mod message;
mod monitor;
mod node;
mod report;
mod stopping;
mod thread;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

pub(crate) use self::health::Health;
pub(crate) use self::history::mismatch;
use self::mail::Mailroom;
#[cfg(nccl_common)]
pub(crate) use self::mail::Protocol;
use self::node::Command;
pub(crate) use self::node::{Node, NodeGuard, Reservation};
pub(crate) use crate::group::failure::{Awaited, Doing, Member, Members, Status};
use crate::group::trace::Recorder;
use crate::platform::sync::lock;
use crate::types::error::{Error, error};

/// Who is in a group, and where it comes from.
pub(crate) struct Membership {
    /// The same on all its ranks, and different for each group of a job.
    pub name: String,
    pub members: Arc<Members>,
    /// Each rank's rank in the group that this one was made from.
    pub former_ranks: Vec<usize>,
    /// How many shrinks it has behind it.
    pub generation: u32,
}

impl Membership {
    const WHOLE_JOB: &str = "job";

    pub fn is_whole_job(&self) -> bool {
        self.name == Self::WHOLE_JOB
    }

    /// Only the latest of several shrinks in a row is named, or the name would grow without end.
    pub fn name_after_shrink(&self, attempt: u32) -> String {
        let is_shrunk = |(_, last): &(&str, &str)| last.starts_with("shrunk:");
        let base = self.name.rsplit_once('/').filter(is_shrunk).map_or(self.name.as_str(), |(base, _)| base);
        format!("{base}/shrunk:{}.{attempt}", self.generation + 1)
    }

    pub fn whole_job(ranks: usize) -> Self {
        let members = Arc::new(Members::new((0..ranks).map(|node| Member { node, context_id: 0 }).collect()));
        Self { name: Self::WHOLE_JOB.into(), members, former_ranks: (0..ranks).collect(), generation: 0 }
    }
}

/// Calls, posted transfers and work on a device each wait apart from the others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Track {
    Calls,
    Posted,
    /// The oldest call that a vendor's library has yet to finish.
    Stream,
}

/// The state of one group that its callers' threads and the control thread share.
pub(crate) struct Control {
    pub node: Arc<Node>,
    pub membership: Membership,
    pub health: Health,
    pub recorder: Recorder,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
    /// For each track: 0 when not waiting, 1 for any rank, 2 for the device, else the rank plus 3; times two, plus one
    /// once the wait is long.
    awaited: [AtomicUsize; 3],
    /// For each track, until when its call counts as moving data, as a [`Monitor::stamp`](monitor::Monitor::stamp).
    flowing_until: [AtomicU64; 3],
    mailroom: Mailroom,
    /// This rank's latest failure in any group, and how many calls it had made in this one by then.
    failure_cause: Mutex<Option<(Error, u64)>>,
    aborts: AtomicUsize,
    /// The group that a `split` or `shrink` of this one is connecting.
    offspring: Mutex<Weak<Control>>,
}

/// Dropping it leaves the group.
pub(crate) struct ContextGuard {
    pub control: Arc<Control>,
    pub node_guard: Arc<NodeGuard>,
}

impl ContextGuard {
    pub fn new(reservation: Reservation, membership: Membership, rank: usize) -> Self {
        let node_guard = Arc::clone(&reservation.node_guard);
        let mut lowest = HashMap::new();
        let host_of =
            |(rank, member): (usize, &Member)| *lowest.entry(node_guard.0.roster.hosts[member.node]).or_insert(rank);
        let control = Arc::new(Control {
            hosts: membership.members.by_rank.iter().enumerate().map(host_of).collect(),
            node: Arc::clone(&node_guard.0),
            health: Health::new(rank, reservation.context_id, Arc::clone(&node_guard.0.monitor)),
            recorder: Recorder::default(),
            membership,
            awaited: Default::default(),
            flowing_until: Default::default(),
            mailroom: Mailroom::new(),
            failure_cause: Mutex::default(),
            aborts: AtomicUsize::new(0),
            offspring: Mutex::default(),
        });
        // In this order, since joining delivers what has come for the context id.
        control.node.admit(&control);
        control.health.join(Arc::clone(&control.membership.members));
        Self { control, node_guard }
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        self.control.leave();
    }
}

impl Control {
    fn context_id(&self) -> u64 {
        self.member(self.health.rank).context_id
    }

    pub fn member(&self, rank: usize) -> Member {
        self.membership.members.by_rank[rank]
    }

    /// The rank here of a rank of the job.
    pub fn rank_of_node(&self, node: usize) -> Option<usize> {
        self.membership.members.rank_of_node(node)
    }

    pub fn rank_of(&self, member: Member) -> Option<usize> {
        self.membership.members.rank_of(member)
    }

    /// Readies an error of this group for the program, or for another group, to which its ranks mean nothing.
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

    /// Makes an exported error one of this group.
    pub fn import(&self, error: Error) -> Error {
        match error.job_peer() {
            Some(node) => error.with_peers(self.rank_of_node(node), node),
            None => error,
        }
    }

    /// Says goodbye to this group.
    pub fn leave(self: &Arc<Self>) {
        if self.node.birth.is_here() {
            self.failure_cause().inspect(|failure_cause| self.health.withdraw(failure_cause.clone()));
            if self.node.retire(self, self.health.has_failed()) {
                self.node.command(Command::Leave(Arc::clone(self)));
            }
        }
    }

    /// Poisons this rank and tells the others.
    pub fn fail(&self, error: Error, collective: Option<u64>) {
        if self.health.own_failure().is_none() {
            self.leave_cause_in_other_groups(&error);
        }
        self.health.fail(error, collective);
    }

    /// A program that fails in one group stops calling the rest, and their ranks should not blame it for that.
    pub fn leave_cause_in_other_groups(&self, error: &Error) {
        let error = self.export(error.clone());
        for other in self.node.live_groups().iter().filter(|other| other.context_id() != self.context_id()) {
            *lock(&other.failure_cause) = Some((error.clone(), other.recorder.calls()));
        }
    }

    /// The failure in another group that this rank has had since its last call in this one.
    pub fn failure_cause(&self) -> Option<Error> {
        let is_current = lock(&self.failure_cause).as_ref()?.1 == self.recorder.calls();
        self.latest_failure_cause().filter(|_| is_current)
    }

    /// As [`failure_cause`](Self::failure cause), however many calls have followed.
    pub fn latest_failure_cause(&self) -> Option<Error> {
        let (cause, node) = (lock(&self.failure_cause).as_ref()?.0.clone(), self.node.rank);
        let culprit = cause.job_peer().unwrap_or(node);
        let error = error!(PeerLost, "rank {node} of the job gave up over a failure in another group: {cause}");
        Some(error.with_peers(self.rank_of_node(culprit), culprit))
    }

    pub fn abort(self: &Arc<Self>, reason: Error) {
        if self.node.birth.is_here() {
            self.aborts.fetch_add(1, Ordering::SeqCst);
            self.fail(reason.clone(), None);
            self.node.command(Command::WriteTrace);
            let offspring = lock(&self.offspring).upgrade();
            offspring.inspect(|child| child.fail(child.import(self.export(reason)), None));
        }
    }

    /// Counts aborts, for what has to notice one although the group has failed already.
    pub fn aborts(&self) -> usize {
        self.aborts.load(Ordering::SeqCst)
    }

    pub fn set_offspring(&self, child: Weak<Control>) {
        *lock(&self.offspring) = child;
    }

    #[inline]
    pub fn set_awaited(&self, track: Track, awaited: Option<Awaited>, is_long: bool) {
        let code =
            |awaited: Awaited| awaited.rank().map_or(1 + usize::from(awaited == Awaited::Device), |rank| rank + 3);
        self.awaited[track as usize].store(2 * awaited.map_or(0, code) + usize::from(is_long), Ordering::Relaxed);
    }

    pub fn set_flowing(&self, track: Track, until: Option<Instant>) {
        let stamp = until.map_or(0, |until| self.node.monitor.stamp(until));
        self.flowing_until[track as usize].store(stamp, Ordering::Relaxed);
    }

    pub fn is_flowing(&self, track: Track) -> bool {
        self.node.monitor.stamp(Instant::now()) < self.flowing_until[track as usize].load(Ordering::Relaxed)
    }

    fn wait_on(&self, track: Track, must_be_long: bool) -> Option<Doing> {
        let word = self.awaited[track as usize].load(Ordering::Relaxed);
        match (word / 2, track) {
            _ if must_be_long && word.is_multiple_of(2) => None,
            (0, _) | (1 | 2, Track::Posted) => None,
            (1, _) => Some(Doing::WaitingForAny),
            (2, _) => Some(Doing::WaitingForDevice),
            (code, Track::Calls | Track::Stream) => {
                self.membership.members.by_rank.get(code - 3).copied().map(Doing::WaitingFor)
            }
            (code, Track::Posted) => self.membership.members.by_rank.get(code - 3).copied().map(Doing::Expecting),
        }
    }

    /// A call that waits for the device waits for whatever that does.
    fn wait_in_call(&self, must_be_long: bool) -> Option<Doing> {
        match self.wait_on(Track::Calls, must_be_long)? {
            Doing::WaitingForDevice => self.wait_on(Track::Stream, true).or(Some(Doing::WaitingForDevice)),
            doing => Some(doing),
        }
    }

    fn long_wait(&self) -> Doing {
        let wait = (self.wait_in_call(true))
            .or_else(|| self.wait_on(Track::Stream, true))
            .or_else(|| self.wait_on(Track::Posted, true));
        wait.filter(|_| self.health.own_failure().is_none()).unwrap_or(Doing::Nothing)
    }

    fn status(&self) -> Status {
        let failure = self.health.own_failure().map(|error| self.export(error));
        let doing = (failure.map(Doing::GaveUp))
            .or_else(|| self.wait_in_call(false))
            .or_else(|| self.failure_cause().map(Doing::GaveUp))
            .unwrap_or_else(|| self.node.distraction());
        let is_flowing = self.is_flowing(Track::Calls) || self.is_flowing(Track::Posted);
        Status { last_collective: self.health.history.recent().pop(), doing, is_flowing }
    }
}
