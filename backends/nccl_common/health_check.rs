//! One round of the watchdog's checks: whether the job or the NCCL communicator has failed, and whether the oldest call
//! has timed out.

use std::time::{Duration, Instant};

use super::pending::WatchedCall;
use super::state::CommState;
use crate::device::Current;
use crate::group::context::{Context, WARN_AFTER};
use crate::group::control::{Awaited, Track};
use crate::types::error::{Error, Result};

/// The time between two rounds while there is work on the device.
pub(super) const CHECK_EVERY: Duration = Duration::from_millis(20);
/// How often the other ranks are told of this rank's calls, unless one of them is waiting to hear.
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// A call that is stuck for this long requests a neighbour's status, and again at this interval. That compares the two
/// ranks' collectives, and so finds one that the neighbour made on the host instead.
const REQUEST_STATUS_EVERY: Duration = Duration::from_millis(500);

/// Runs the watchdog's checks, and holds what they remember from one round to the next.
pub(super) struct HealthChecker<'a> {
    pub state: &'a CommState,
    pub context: &'a Context,
    pub current: Current<'a>,
    /// The number of the oldest call, and when it was first seen to be the oldest. Time spent behind other calls does
    /// not count towards its timeout.
    oldest: (u64, Instant),
    /// When the oldest call's peer was first seen to be gone without having made its side of the transfer. The peer's
    /// last report may still be on its way.
    peer_gone_since: Option<Instant>,
    status_requested: Instant,
    reported: Instant,
    /// The number of the last call whose long wait has been logged.
    warned_of: Option<u64>,
}

impl<'a> HealthChecker<'a> {
    pub fn new(state: &'a CommState, context: &'a Context, current: Current<'a>) -> Self {
        let now = Instant::now();
        Self {
            state,
            context,
            current,
            oldest: (0, now),
            peer_gone_since: None,
            status_requested: now,
            reported: now,
            warned_of: None,
        }
    }

    /// Checks the job, the NCCL communicator and the oldest call. Returns whether any call is unfinished or
    /// unconfirmed.
    pub fn check(&mut self) -> Result<bool> {
        let (state, context, control) = (self.state, self.context, self.context.control());
        context.own_failure().map_or(Ok(()), Err)?;
        state.handle.check(context)?;
        state.retire(&self.current)?;
        if self.reported.elapsed() >= REPORT_EVERY {
            state.update_log(|log| log.has_unreported() && log.request_step());
            self.reported = Instant::now();
        }
        let is_masked_by_capture = state.pending().is_masked_by_capture(&self.current);
        let Some(WatchedCall { number, call, peer }) = state.oldest() else {
            control.set_awaited(Track::Stream, None, false);
            control.recorder.note_device_call(None);
            return Ok(false);
        };
        if self.oldest.0 != number || is_masked_by_capture {
            (self.oldest, self.peer_gone_since) = ((number, Instant::now()), None);
        }
        let waited = self.oldest.1.elapsed();
        control.set_awaited(Track::Stream, Some(peer.map_or(Awaited::Device, Awaited::Rank)), waited >= CHECK_EVERY);
        control.recorder.note_device_call(Some((call.collective(), self.oldest.1)));

        context.restore(call);
        obstacle(context, call.sequence()).or_else(|| self.departed_peer_error(peer?)).map_or(Ok(()), Err)?;
        if waited >= call.timeout() {
            return Err(context.blame_device_timeout(peer));
        }
        if waited >= WARN_AFTER && self.warned_of.replace(number) != Some(number) {
            context.warn_of_long_wait(|context| context.blame_device_timeout(peer));
        }
        if waited >= REQUEST_STATUS_EVERY
            && self.status_requested.elapsed() >= REQUEST_STATUS_EVERY
            && context.size() > 1
        {
            control.request_status(control.member(peer.unwrap_or((context.rank() + 1) % context.size())));
            self.status_requested = Instant::now();
        }
        Ok(true)
    }

    /// Returns the error for a transfer whose peer is gone without having made its side, once the peer's last report
    /// has had time to arrive.
    fn departed_peer_error(&mut self, peer: usize) -> Option<Error> {
        let cause = self.context.control().health.obstacle(Awaited::Rank(peer), None)?;
        let is_absent = self.state.comparer.log().absent_peers().any(|absent| absent == peer);
        (is_absent && self.peer_gone_since.get_or_insert_with(Instant::now).elapsed() >= REPORT_EVERY).then_some(cause)
    }
}

/// Returns the reason why a device call cannot finish on all ranks, if there is one. `sequence` is the call's number if
/// it is a collective.
pub(super) fn obstacle(context: &Context, sequence: Option<u64>) -> Option<Error> {
    let health = &context.control().health;
    sequence.and_then(|sequence| health.left_before(sequence)).or_else(|| health.obstacle(Awaited::Device, sequence))
}
