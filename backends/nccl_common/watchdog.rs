//! Times the calls that are on the device, and aborts the vendor's communicator when the job fails. Otherwise its
//! kernels would wait for a dead rank for ever, and the program with them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::closing::{self, Ending, Lifecycle, Stage};
use super::compare::Ledger;
use super::pending::Watched;
use super::watch::Watch;
use crate::device::Current;
use crate::group::context::Context;
use crate::group::control::{Awaited, Track};
use crate::platform::os::process;
use crate::types::error::{Error, OrFail, Result};

const TICK: Duration = Duration::from_millis(20);
const IDLE_TICK: Duration = Duration::from_secs(1);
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

impl Inspector<'_> {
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

        context.recall(call);
        closing::obstacle(context, call.sequence()).or_else(|| self.desertion(peer?)).map_or(Ok(()), Err)?;
        if waited >= call.timeout() {
            return Err(context.blame_device_timeout(peer));
        }
        if waited >= ASK_EVERY && self.asked.elapsed() >= ASK_EVERY && context.size() > 1 {
            control.ask(control.member(peer.unwrap_or((context.rank() + 1) % context.size())));
            self.asked = Instant::now();
        }
        Ok(true)
    }

    fn desertion(&mut self, peer: usize) -> Option<Error> {
        let cause = self.context.control().health.obstacle(Awaited::Rank(peer), None)?;
        let is_absent = self.watch.comparer.ledger().absent_peers().any(|absent| absent == peer);
        (is_absent && self.deserted.get_or_insert_with(Instant::now).elapsed() >= REPORT_EVERY).then_some(cause)
    }

    /// Returns when the communicator is dropped, or has been given up in good order for a `shrink`.
    fn watch_until_closed(&mut self, lifecycle: &Lifecycle) -> Result<()> {
        let (mut pause, mut made) = (TICK, 0);
        while !lifecycle.sleep(pause) && !self.context.control().health.has_only_withdrawn() {
            let is_busy = self.inspect()? || Ledger::has_news(&self.watch.comparer.ledger());
            let mut pending = self.watch.pending();
            let was_used = std::mem::replace(&mut made, pending.made) != made;
            pending.is_idle = !is_busy && !was_used && !pending.has_graphs;
            pause = if pending.is_idle { IDLE_TICK } else { TICK };
        }
        Ok(())
    }
}

fn run(watch: &Watch, context: Context, lifecycle: &Lifecycle) {
    // The device stays current for as long as the vendor is being called.
    let _current = watch.device.enter();
    let outcome = watch.device.enter().and_then(|current| {
        current.ignore_captures_on_this_thread()?;
        let now = Instant::now();
        let mut inspector = Inspector {
            watch,
            context: &context,
            current,
            oldest: (0, now),
            deserted: None,
            asked: now,
            reported: now,
        };
        let watched = inspector.watch_until_closed(lifecycle);
        // A `shrink` may begin between that loop's two questions.
        watched.or_else(|error| if context.control().health.has_only_withdrawn() { Ok(()) } else { Err(error) })?;
        closing::wind_down(&mut inspector)
    });
    closing::end(watch, context, lifecycle, outcome);
}

pub(super) struct Watchdog {
    pub watch: Arc<Watch>,
    lifecycle: Arc<Lifecycle>,
}

impl Watchdog {
    pub fn start(watch: Arc<Watch>, context: &Context) -> Result<Self> {
        let lifecycle = Arc::new(Lifecycle::new(context));
        let (shared, stages, own) = (Arc::clone(&watch), Arc::clone(&lifecycle), context.sibling());
        let body = move || {
            run(&shared, own, &stages);
            drop(shared);
            stages.advance(Stage::Ended);
        };
        process::spawn_quiet("anyccl-watchdog", body).or_fail("start the watchdog")?;
        Ok(Self { watch, lifecycle })
    }

    /// To be called once the vendor's communicator exists.
    pub fn ending(&self) -> Ending {
        closing::close_at_exit(&self.lifecycle);
        Ending(Arc::clone(&self.lifecycle))
    }

    pub fn wake(&self) {
        self.lifecycle.wake();
    }

    /// For a failure that the caller has found.
    #[cold]
    pub fn fail(&self, context: &Context, error: &Error) {
        self.watch.report(context, error);
        self.wake();
        // The vendor's thread could otherwise still launch the call, on buffers that the program has freed.
        if self.watch.handle.library.is_non_blocking() {
            self.lifecycle.await_abort();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if !self.lifecycle.close(Stage::Released) {
            self.watch.control.leave();
        }
    }
}
