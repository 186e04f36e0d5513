//! One group's view of the failure machine. It keeps no state of its own about failures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::history::History;
use super::monitor::Monitor;
use crate::group::consensus::{Outcome, ShrinkInput};
use crate::group::failure::{Awaited, GroupState, Machine, Members};
use crate::types::error::Error;
use crate::types::signature::Signature;

/// Forwards to the failure machine for one group. [`GroupState`] and [`Machine`] document the methods of the same
/// names.
pub(crate) struct Health {
    pub rank: usize,
    context_id: u64,
    pub history: History,
    troubled: Arc<AtomicBool>,
    monitor: Arc<Monitor>,
}

/// Queries.
impl Health {
    fn read<T: Default>(&self, read: impl FnOnce(&GroupState) -> T) -> T {
        self.monitor.read(|machine| machine.group(self.context_id).map(read).unwrap_or_default())
    }

    /// Whether any rank has failed or left. The data path asks only this, which takes no lock.
    #[inline]
    pub fn is_troubled(&self) -> bool {
        self.troubled.load(Ordering::Acquire)
    }

    pub fn own_failure(&self) -> Option<Error> {
        self.read(GroupState::own_failure)
    }

    pub fn has_only_withdrawn(&self) -> bool {
        self.read(GroupState::has_only_withdrawn)
    }

    pub fn has_failed(&self) -> bool {
        self.read(GroupState::has_failed)
    }

    pub fn is_checking(&self) -> bool {
        self.read(GroupState::is_checking)
    }

    pub fn fatal(&self) -> Option<Error> {
        self.read(GroupState::fatal)
    }

    pub fn obstacle(&self, awaited: Awaited, collective: Option<u64>) -> Option<Error> {
        let compare = |peer, calls: &[Signature]| self.history.compare(self.rank, peer, calls);
        self.read(|group| group.obstacle(awaited, collective, compare))
    }

    /// See [`Monitor::has_undelivered`].
    pub fn has_undelivered(&self) -> bool {
        self.monitor.has_undelivered()
    }

    pub fn first_present(&self) -> Option<usize> {
        self.read(GroupState::first_present)
    }

    /// Why a collective cannot finish, if a rank has left before making it.
    pub fn left_before(&self, sequence: u64) -> Option<Error> {
        self.obstacle(Awaited::Rank(self.read(|group| group.left_before(sequence))?), None)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.read(|group| group.has_left(peer))
    }

    /// Whether it is worth waiting until `peer` has what this rank has sent it.
    pub fn may_receive(&self, peer: usize) -> bool {
        self.monitor.read(|machine| machine.may_receive(self.context_id, peer))
    }

    pub fn reply_timeout(&self) -> Duration {
        self.monitor.read(Machine::reply_timeout)
    }

    pub fn first_unlinked(&self) -> Option<usize> {
        self.monitor.read(|machine| machine.first_unlinked(self.context_id))
    }

    pub fn expired(&self, awaited: Awaited) -> Option<usize> {
        self.monitor.read(|machine| machine.expired(self.context_id, awaited))
    }

    pub fn outcome(&self, vote: u32) -> Option<Outcome> {
        self.monitor.read(|machine| machine.outcome(self.context_id, vote))
    }
}

/// Changes.
impl Health {
    pub(super) fn new(rank: usize, context_id: u64, monitor: Arc<Monitor>) -> Self {
        Self { rank, context_id, history: History::default(), troubled: Arc::default(), monitor }
    }

    pub(super) fn join(&self, members: Arc<Members>) {
        self.monitor.change(|machine| machine.join(members, self.rank, Arc::clone(&self.troubled)));
    }

    fn next_collective(&self) -> u64 {
        self.history.recent().pop().map_or(0, Signature::sequence) + 1
    }

    pub(super) fn fail(&self, error: Error, collective: Option<u64>) {
        let first_missed = collective.unwrap_or_else(|| self.next_collective());
        self.monitor.change(|machine| machine.fail(self.context_id, error, first_missed));
    }

    fn change(&self, change: impl FnOnce(&mut GroupState)) {
        self.monitor.change(|machine| machine.group_mut(self.context_id).map(change));
    }

    /// Poisons this rank between two calls. The others may finish all that it has done its part in.
    pub fn withdraw(&self, reason: Error) {
        self.change(|group| group.withdraw(reason, self.next_collective()));
    }

    pub fn raise(&self, error: Error) {
        self.change(|group| group.raise(error));
    }

    pub(super) fn leave(&self) {
        self.change(|group| group.leave(self.history.recent()));
    }

    pub fn begin_vote(&self, vote: u32, candidates: Vec<usize>, input: ShrinkInput, timeout: Duration) {
        self.monitor.change(|machine| machine.begin_vote(self.context_id, vote, candidates, input, timeout));
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        if self.monitor.owner_process.is_current() {
            self.monitor.change(|machine| machine.forget(self.context_id));
        }
    }
}
