//! One round of the watchdog's checks: whether the job, the vendor's communicator and the oldest call are still well.

use std::time::{Duration, Instant};

use super::pending::Watched;
use super::watch::Watch;
use crate::device::Current;
use crate::group::context::Context;
use crate::group::control::{Awaited, Track};
use crate::types::error::{Error, Result};

/// The time between two rounds while there is work on the device.
pub(super) const TICK: Duration = Duration::from_millis(20);
/// How often the other ranks are told of this one's calls, unless one of them is waiting to hear.
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// A call that is stuck this long has its neighbour compare calls, which finds one that was made on the host instead.
const ASK_EVERY: Duration = Duration::from_millis(500);

/// What the thread remembers between two looks.
pub(super) struct Inspector<'a> {
    pub watch: &'a Watch,
    pub context: &'a Context,
    pub current: Current<'a>,
    /// The oldest call, and when it was first seen to be that. Time behind others does not count against it.
    oldest: (u64, Instant),
    /// When that call's peer was first seen to be gone without having made its side. Its last report may be on its way.
    deserted: Option<Instant>,
    asked: Instant,
    reported: Instant,
}

impl<'a> Inspector<'a> {
    pub fn new(watch: &'a Watch, context: &'a Context, current: Current<'a>) -> Self {
        let now = Instant::now();
        Self { watch, context, current, oldest: (0, now), deserted: None, asked: now, reported: now }
    }

    /// One look at the job, the vendor's communicator and the oldest call. Returns whether there is such a call.
    pub fn inspect(&mut self) -> Result<bool> {
        let (watch, context, control) = (self.watch, self.context, self.context.control());
        context.own_failure().map_or(Ok(()), Err)?;
        watch.handle.check(context)?;
        watch.retire(&self.current)?;
        if self.reported.elapsed() >= REPORT_EVERY {
            watch.update_ledger(|ledger| ledger.has_news() && ledger.ask());
            self.reported = Instant::now();
        }
        let is_hidden = watch.pending().is_hidden(&self.current);
        let Some(Watched { number, call, peer }) = watch.oldest() else {
            control.set_awaited(Track::Stream, None, false);
            return Ok(false);
        };
        if self.oldest.0 != number || is_hidden {
            (self.oldest, self.deserted) = ((number, Instant::now()), None);
        }
        let waited = self.oldest.1.elapsed();
        control.set_awaited(Track::Stream, Some(peer.map_or(Awaited::Device, Awaited::Rank)), waited >= TICK);

        context.restore(call);
        obstacle(context, call.sequence()).or_else(|| self.desertion(peer?)).map_or(Ok(()), Err)?;
        if waited >= call.timeout() {
            return Err(context.blame_device_timeout(peer));
        }
        if waited >= ASK_EVERY && self.asked.elapsed() >= ASK_EVERY && context.size() > 1 {
            control.request_status(control.member(peer.unwrap_or((context.rank() + 1) % context.size())));
            self.asked = Instant::now();
        }
        Ok(true)
    }

    fn desertion(&mut self, peer: usize) -> Option<Error> {
        let cause = self.context.control().health.obstacle(Awaited::Rank(peer), None)?;
        let is_absent = self.watch.comparer.ledger().absent_peers().any(|absent| absent == peer);
        (is_absent && self.deserted.get_or_insert_with(Instant::now).elapsed() >= REPORT_EVERY).then_some(cause)
    }
}

/// Why a device call, which is the collective with this number if any, cannot finish on all ranks.
pub(super) fn obstacle(context: &Context, sequence: Option<u64>) -> Option<Error> {
    let health = &context.control().health;
    sequence.and_then(|sequence| health.left_before(sequence)).or_else(|| health.obstacle(Awaited::Device, sequence))
}
