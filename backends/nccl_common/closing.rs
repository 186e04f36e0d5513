//! Ends the vendor's communicator, without losing what it still has to send.
//!
//! A kernel that sends to another host is done before its data has left, and an abort or the end of the process drops
//! that data. Destroying the communicator does send it, but also waits until the other processes on the host have ended
//! theirs. So a drop waits for the receivers' word instead, and can then leave the destroying to the watchdog's thread.

use std::sync::{Arc, Condvar, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::inspector::{Inspector, obstacle};
use super::watch::Watch;
use crate::backends::sys::nccl::Code;
use crate::group::context::Context;
use crate::platform::os::fork::Birth;
use crate::platform::os::process;
use crate::platform::sync::{self, lock};
use crate::types::error::{Result, error};

/// How long a drop waits for the vendor to let go, which blocks for one while a graph that uses the communicator exists.
const LET_GO_WITHIN: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Open,
    Closing,
    /// Nothing is left but for the vendor to let go.
    Settled,
    /// The thread no longer keeps the rank in its group.
    Released,
    /// The vendor is sending what graphs' replays have left, of which no rank can tell.
    Flushing,
    Ended,
}

/// How far the watchdog's thread has got.
pub(super) struct Lifecycle {
    /// With whether the thread has been asked to look.
    stage: Mutex<(Stage, bool)>,
    changed: Condvar,
    timeout: Duration,
    birth: Birth,
}

impl Lifecycle {
    pub fn new(context: &Context) -> Self {
        let stage = Mutex::new((Stage::Open, false));
        Self { stage, changed: Condvar::new(), timeout: context.timeout(), birth: Birth::here() }
    }

    pub fn advance(&self, to: Stage) {
        let stage = &mut lock(&self.stage).0;
        if *stage < to {
            *stage = to;
        }
        self.changed.notify_all();
    }

    pub fn wake(&self) {
        lock(&self.stage).1 = true;
        self.changed.notify_all();
    }

    /// For the thread. Returns whether it is time to close.
    pub fn sleep(&self, limit: Duration) -> bool {
        let woken = self.changed.wait_timeout_while(lock(&self.stage), limit, |state| *state == (Stage::Open, false));
        let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
        state.1 = false;
        state.0 != Stage::Open
    }

    /// Returns the stage that has been reached.
    fn wait_for(&self, stage: Stage, limit: Duration) -> Stage {
        let waited = self.changed.wait_timeout_while(lock(&self.stage), limit, |state| state.0 < stage);
        waited.unwrap_or_else(PoisonError::into_inner).0.0
    }

    pub fn await_abort(&self) {
        self.wait_for(Stage::Ended, LET_GO_WITHIN);
    }

    /// Returns whether the thread has got there. It keeps the deadline itself, and may need a moment more to find who
    /// is at fault.
    pub fn close(&self, until: Stage) -> bool {
        self.advance(Stage::Closing);
        self.wait_for(until, self.timeout.saturating_add(LET_GO_WITHIN)) >= until
    }

    fn await_end(&self) {
        if self.wait_for(Stage::Ended, LET_GO_WITHIN) == Stage::Flushing {
            self.wait_for(Stage::Ended, self.timeout);
        }
    }
}

/// Its drop waits for the vendor to let go. That comes after the goodbye, which other ranks may need before they drop
/// their own communicators.
pub(super) struct Ending(pub Arc<Lifecycle>);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.await_end();
    }
}

static OPEN: Mutex<Vec<Weak<Lifecycle>>> = Mutex::new(Vec::new());

/// For a program that exits without dropping its communicator.
pub(super) fn close_at_exit(lifecycle: &Arc<Lifecycle>) {
    extern "C" fn close_all() {
        // In a forked child the lock may be held for ever, by a thread that is not there.
        let Ok(open) = OPEN.try_lock() else { return };
        let own: Vec<_> = open.iter().filter_map(Weak::upgrade).filter(|lifecycle| lifecycle.birth.is_here()).collect();
        own.iter().for_each(|lifecycle| lifecycle.advance(Stage::Closing));
        own.iter().filter(|lifecycle| lifecycle.close(Stage::Settled)).for_each(|lifecycle| lifecycle.await_end());
    }
    static HOOK: Once = Once::new();
    // Hooks run in reverse order, so this one comes before the vendor's own, and before the goodbye on the control links.
    HOOK.call_once(|| process::at_exit(close_all));
    let mut open = lock(&OPEN);
    open.retain(|other| other.strong_count() > 0);
    open.push(Arc::downgrade(lifecycle));
}

/// Waits up to the timeout for the pending calls, and then for their receivers. Returns whether all was delivered.
pub(super) fn wind_down(inspector: &mut Inspector<'_>) -> Result<bool> {
    let (watch, context) = (inspector.watch, inspector.context);
    let (health, rank, timeout) = (&context.control().health, context.rank(), context.timeout());
    let deadline = sync::deadline(Instant::now(), timeout);
    let pause = || {
        watch.update_ledger(|ledger| ledger.hurry() || (ledger.has_news() && ledger.ask()));
        std::thread::sleep(POLL_EVERY);
        Instant::now() < deadline
    };
    // A `shrink` has waited for them already.
    if !health.has_only_withdrawn() {
        let mut are_replays_over = watch.await_replays()?;
        while inspector.inspect()? || !are_replays_over()? || watch.comparer.ledger().has_news() {
            if !pause() {
                return Err(error!(
                    Aborted by rank,
                    "rank {rank} dropped its communicator, and its device calls were still unfinished after {timeout:?}"
                ));
            }
        }
    }
    let sequence = watch.pending().last_collective.and_then(|call| call.sequence());
    loop {
        let ledger = watch.comparer.ledger();
        let (receivers, late, has_news) =
            (Vec::from_iter(ledger.receivers()), ledger.late_neighbour(), ledger.has_news());
        drop(ledger);
        let may_finish = late.is_some_and(|peer| !health.has_left(peer)) && obstacle(context, sequence).is_none();
        if !has_news && !may_finish && !receivers.iter().any(|&peer| health.may_receive(peer)) {
            return Ok(receivers.is_empty() && late.is_none() && health.fatal().is_none());
        }
        if !pause() {
            return Err(
                error!(Aborted by rank, "rank {rank} has left, after waiting {timeout:?} for its data to be received"),
            );
        }
    }
}

/// Destroys the vendor's communicator if `outcome` says that all was delivered, and otherwise aborts it.
pub(super) fn end(watch: &Watch, context: Context, lifecycle: &Lifecycle, outcome: Result<bool>) {
    let spans_hosts =
        context.control().hosts.iter().any(|&host| host != 0) || std::env::var_os("NCCL_HOSTID").is_some();
    if let Err(error) = &outcome {
        context.announce(error);
        // An aborted kernel feeds its peers garbage, so they have to know of the failure before their streams drain.
        context.await_failure_delivery();
    }
    // Before the program's handler, which may exit, and so wait for this.
    lifecycle.advance(Stage::Settled);
    outcome.as_ref().err().inspect(|error| watch.report(&context, error));
    // The vendor may keep this thread for long, which must not keep the rank in the job.
    drop(context);
    lifecycle.advance(Stage::Released);
    let (api, has_graphs) = (&watch.handle.library.api, watch.pending().has_graphs);
    // SAFETY: the communicator has left its handle, so no other thread can start a call on it.
    watch.handle.take(has_graphs).inspect(|&comm| unsafe {
        if !matches!(outcome, Ok(true)) {
            (api.abort)(comm);
            return;
        }
        // This returns once the graphs are gone, and without waiting for other ranks.
        if let Some(finalize) = api.finalize.filter(|_| has_graphs && spans_hosts) {
            let mut state = finalize(comm);
            while state == Code::IN_PROGRESS && (api.state)(comm, &mut state) == Code::SUCCESS {
                std::thread::sleep(POLL_EVERY);
            }
            lifecycle.advance(Stage::Flushing);
        }
        (api.destroy)(comm);
    });
    let rest = (lock(&watch.child).take(), lock(&watch.spare_byte).take());
    drop(rest);
}
