//! The one way to wait: spin, yield, then sleep. This is where deadline, abort and peer death are noticed.

use std::time::{Duration, Instant};
use std::{hint, thread};

use super::backoff::Step;
use super::{CallProgress, Context, WARN_AFTER};
use crate::bootstrap::config::Interrupt;
use crate::group::control::{Awaited, Track};
use crate::platform::sync;
use crate::types::error::{Error, Result};

/// How many polls come before the clock is first read. They take a few microseconds when a poll is a load from memory.
const SPINS: u32 = 128;
/// No sleep is longer than this, so nothing has to wake the sleeper for an abort or a death.
const LONGEST_SLEEP: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
/// The longest sleep while waiting for a device, which is shorter because nothing wakes us when a device is done.
const DEVICE_SLEEP: Duration = Duration::from_millis(1);
/// How long a call goes on after hearing of a failure elsewhere. What it needs may already be on its way.
pub(super) const GRACE: Duration = Duration::from_millis(15);
/// A shorter stall is an ordinary part of a call, and no reason to time it.
const RECORDED_FROM: Duration = Duration::from_micros(50);
/// After this long with no progress, a wait counts as long and requests the awaited rank's status.
const FIRST_ASK_AFTER: Duration = Duration::from_millis(50);
const ASK_AT_LEAST_EVERY: Duration = Duration::from_secs(1);
/// A call counts as moving data for this long after it last did, or for a quarter of its timeout.
const FLOWING_FOR: Duration = Duration::from_secs(1);

/// A period of waiting with no progress.
struct Stall {
    since: Instant,
    /// The rank whose status was last requested.
    asked: Option<usize>,
    /// How long the stall has to have lasted before the next request.
    ask_after: Duration,
    /// When the wait first saw a reason why it cannot finish.
    obstacle_since: Option<Instant>,
}

/// Waits on behalf of one call. See [`Group::waiter`](crate::Group::waiter).
pub struct Waiter<'g> {
    context: &'g Context,
    spins: u32,
    deadline: Option<Instant>,
    /// When to ask whether the program wants to interrupt.
    next_interrupt_check: Option<Instant>,
    stall: Option<Stall>,
    /// Whether a stall has ended since the deadline was set.
    has_resumed: bool,
    /// Whether this call's long wait needs no more warning of.
    has_warned: bool,
    /// How far the call has got, for the message if it times out. The transport keeps it up to date.
    pub(crate) progress: CallProgress,
}

impl<'g> Waiter<'g> {
    #[inline]
    pub(super) fn new(context: &'g Context) -> Self {
        Self {
            context,
            spins: 0,
            deadline: None,
            next_interrupt_check: None,
            stall: None,
            has_resumed: false,
            has_warned: false,
            progress: CallProgress::Unknown,
        }
    }

    #[inline]
    pub(crate) fn context(&self) -> &'g Context {
        self.context
    }

    /// Calls `poll` until it gives a value. Fails on the call's deadline, on abort, on a mismatch, or when a rank dies.
    /// `peer` is the rank being waited for, or `None` if any will do.
    pub fn until<T>(&mut self, peer: Option<usize>, mut poll: impl FnMut() -> Option<T>) -> Result<T> {
        loop {
            if let Some(value) = poll() {
                self.progressed();
                return Ok(value);
            }
            self.wait_once(peer)?;
        }
    }

    /// Waits once after a failed poll, as [`until`](Self::until) does: it spins, yields or sleeps briefly.
    pub(crate) fn wait_once(&mut self, peer: Option<usize>) -> Result<()> {
        self.pause(|| peer.map_or(Awaited::Any, Awaited::Rank), 1).map(|limit| limit.map_or((), thread::sleep))
    }

    /// Resets the deadline and the progress, for a waiter that serves one transfer after another.
    pub(crate) fn renew(&mut self) {
        (self.deadline, self.has_resumed, self.progress) = (None, false, CallProgress::Unknown);
        self.has_warned = false;
    }

    /// Calls `is_done` until it says so, for work on this rank's own device or in a vendor's library.
    pub(crate) fn until_device(&mut self, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        self.until_device_or(is_done, || None)
    }

    /// As `until_device`, with no deadline, for a call that a watchdog is timing.
    pub(crate) fn until_watched(&mut self, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        (self.deadline, self.has_warned) = (Some(sync::deadline(Instant::now(), Duration::MAX)), true);
        self.until_device(is_done)
    }

    /// As `until_device`. At the deadline, `blame` may give a better error than the current call can.
    pub(crate) fn until_device_or(
        &mut self,
        mut is_done: impl FnMut() -> Result<bool>,
        blame: impl Fn() -> Option<Error>,
    ) -> Result<()> {
        while !is_done()? {
            // `blame` runs a little before the deadline, so that `pause` does not time out first.
            if self.deadline.is_some_and(|deadline| Instant::now() + 2 * DEVICE_SLEEP >= deadline) {
                blame().map_or(Ok(()), Err)?;
            }
            if let Some(limit) = self.pause(|| Awaited::Device, 4)? {
                thread::sleep(limit.min(DEVICE_SLEEP));
            }
        }
        self.progressed();
        Ok(())
    }

    /// Ends the current stall. Call it whenever a poll succeeds.
    #[inline]
    pub(crate) fn progressed(&mut self) {
        self.spins = 0;
        if self.stall.take().is_some() {
            self.has_resumed = true;
            self.context.control().set_awaited(self.context.track, None, false);
        }
    }

    /// Spins or yields once, and checks for failures and the deadline. Call it whenever a poll fails; `cost` is about
    /// how many loads from memory that poll was worth. If it returns a time, the caller should sleep for at most that
    /// long, in whatever way its peer can end early.
    #[inline]
    pub(crate) fn pause(&mut self, awaited: impl FnOnce() -> Awaited, cost: u32) -> Result<Option<Duration>> {
        if self.spin(cost) { Ok(None) } else { self.pause_long(awaited()) }
    }

    /// Spins once, which is the quick part of [`pause`](Self::pause). Returns false if it is time to call `pause`
    /// instead.
    #[inline]
    pub(crate) fn spin(&mut self, cost: u32) -> bool {
        let spins = self.spins < SPINS && !self.context.backoff.get().shares_core;
        if spins {
            self.spins += cost;
            hint::spin_loop();
        }
        spins
    }

    #[inline(never)]
    fn pause_long(&mut self, awaited: Awaited) -> Result<Option<Duration>> {
        let (context, now) = (self.context, Instant::now());
        let (control, call) = (context.control(), context.call.get());
        let deadline = *self.deadline.get_or_insert_with(|| sync::deadline(call.start.unwrap_or(now), call.timeout));
        if self.stall.is_none() {
            control.set_flowing(context.track, self.has_resumed.then(|| now + FLOWING_FOR.min(call.timeout / 4)));
        }
        let stall = self.stall.get_or_insert(Stall {
            since: now,
            asked: None,
            ask_after: FIRST_ASK_AFTER,
            obstacle_since: None,
        });
        let stalled = now - stall.since;
        control.set_awaited(context.track, Some(awaited), stalled >= FIRST_ASK_AFTER);
        if context.track == Track::Calls && stalled >= RECORDED_FROM {
            control.recorder.note_stall(stall.since, stalled, awaited.rank().and_then(|peer| context.job_rank(peer)));
        }

        if control.health.is_troubled() {
            if let Some(error) = control.health.own_failure() {
                return Err(error);
            }
            // An obstacle does not fail the call at once: the caller has to poll once more, for what the peer sent
            // before it went. On a busy host, the control thread may need longer than the grace to hand that over.
            if let Some(error) = control.health.obstacle(awaited, context.sequence())
                && !control.health.has_undelivered()
                && now - *stall.obstacle_since.get_or_insert(now) >= GRACE
            {
                return Err(error);
            }
        }
        if now >= deadline {
            return Err(context.blame_timeout(awaited, self.progress));
        }
        // A watchdog warns for a device, and a posted transfer's clock may have started later than the stall.
        if stalled >= WARN_AFTER
            && (awaited != Awaited::Device || !control.recorder.has_device_call())
            && call.start.is_none_or(|start| now >= start + WARN_AFTER)
            && !std::mem::replace(&mut self.has_warned, true)
        {
            context.warn_of_long_wait(|context| context.blame_timeout(awaited, self.progress));
            return Ok(None);
        }
        // Data may flow although the control links are cut, so the call too has to have stood still for that long.
        if stalled >= control.node.host_timeout
            && let Some(peer) = control.health.expired(awaited)
        {
            return Err(context.blame_host(peer));
        }
        if now >= *self.next_interrupt_check.get_or_insert(now + Interrupt::POLL_INTERVAL) {
            self.next_interrupt_check = None;
            control.node.interrupt.check(context.rank)?;
        }
        if context.spin_or_yield(now, stalled) {
            return Ok(None);
        }
        if stalled >= FIRST_ASK_AFTER {
            // Asking also opens a link, over which we would hear of the end of the last rank that could still send.
            let peer = awaited.rank().or_else(|| control.health.first_present());
            if std::mem::replace(&mut stall.asked, peer) != peer || stalled >= stall.ask_after {
                stall.ask_after = stalled + stalled.min(ASK_AT_LEAST_EVERY);
                peer.inspect(|&peer| control.request_status(control.member(peer)));
            }
        }
        let longest = if stall.obstacle_since.is_some() { GRACE / 3 } else { LONGEST_SLEEP };
        Ok(Some((stalled / 4).clamp(SHORTEST_SLEEP, longest).min(deadline - now)))
    }
}

impl Context {
    /// Spins or yields once, and returns true. If it is time to sleep, it does neither and returns false.
    fn spin_or_yield(&self, now: Instant, stalled: Duration) -> bool {
        let mut backoff = self.backoff.get();
        let step = backoff.step(now, stalled);
        match step {
            Step::Spin => hint::spin_loop(),
            Step::Yield => {
                thread::yield_now();
                backoff.note_yield(now, Instant::now());
            }
            Step::Sleep => {}
        }
        self.backoff.set(backoff);
        step != Step::Sleep
    }
}
