//! Works out the [`Status`] that this rank reports to a rank that asks what it is doing.

use std::time::Instant;

use super::group::Control;
use super::node::Node;
use super::waits::Track;
use crate::group::failure::{Awaited, Status, WaitState};

impl Control {
    /// Publishes what `track` is waiting for, or `None` once its wait is over.
    #[inline]
    pub fn set_awaited(&self, track: Track, awaited: Option<Awaited>, is_long: bool) {
        self.waits.set_awaited(track, awaited, is_long);
    }

    /// Publishes until when the call on `track` counts as moving data.
    pub fn set_flowing(&self, track: Track, until: Option<Instant>) {
        self.waits.set_flowing(track, until.map_or(0, |until| self.node.monitor.stamp(until)));
    }

    pub fn is_flowing(&self, track: Track) -> bool {
        self.waits.is_flowing(track, self.node.monitor.stamp(Instant::now()))
    }

    fn wait_on(&self, track: Track, must_be_long: bool) -> Option<WaitState> {
        self.waits.get(track, must_be_long, &self.membership.members)
    }

    /// Returns the wait of the current call. A call that waits for the device waits for whatever the device does.
    fn wait_in_call(&self, must_be_long: bool) -> Option<WaitState> {
        match self.wait_on(Track::Calls, must_be_long)? {
            WaitState::WaitingForDevice => self.wait_on(Track::Stream, true).or(Some(WaitState::WaitingForDevice)),
            wait_state => Some(wait_state),
        }
    }

    /// Returns a long wait on any track, unless this rank has failed in the group.
    pub(super) fn long_wait(&self) -> WaitState {
        let wait = (self.wait_in_call(true))
            .or_else(|| self.wait_on(Track::Stream, true))
            .or_else(|| self.wait_on(Track::Posted, true));
        wait.filter(|_| self.health.own_failure().is_none()).unwrap_or(WaitState::NotWaiting)
    }

    /// The rank of the job that a long wait is for, if it is for a particular one.
    pub(super) fn awaited_node(&self) -> Option<usize> {
        match self.long_wait() {
            WaitState::WaitingFor(member) | WaitState::WaitingForPosted(member) => Some(member.node),
            _ => None,
        }
    }

    pub(super) fn status(&self) -> Status {
        let failure = self.health.own_failure().map(|error| self.export(error));
        let wait_state = (failure.map(WaitState::GaveUp))
            .or_else(|| self.wait_in_call(false))
            .or_else(|| self.failure_cause().map(WaitState::GaveUp))
            .unwrap_or_else(|| long_wait_in_any_group(&self.node));
        let is_flowing = self.is_flowing(Track::Calls) || self.is_flowing(Track::Posted);
        Status { last_collective: self.health.history.recent().pop(), wait_state, is_flowing }
    }
}

/// Returns the long wait that best explains why this rank is absent from a group in which it is not waiting.
pub(super) fn long_wait_in_any_group(node: &Node<Control>) -> WaitState {
    let precedence = |wait_state: &WaitState| match wait_state {
        WaitState::WaitingFor(_) => Some(0),
        WaitState::WaitingForPosted(_) => Some(1),
        WaitState::WaitingForDevice => Some(2),
        _ => None,
    };
    let waits = node.groups.live().into_iter().map(|control| control.long_wait());
    waits.filter(|wait_state| precedence(wait_state).is_some()).min_by_key(precedence).unwrap_or(WaitState::NotWaiting)
}
