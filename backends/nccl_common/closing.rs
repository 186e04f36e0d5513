//! Ends the NCCL communicator, without losing what it still has to send.
//!
//! A kernel that sends to another host is done before its data has left, and an abort or the end of the process drops
//! that data. `ncclCommDestroy` does send it, but also waits until the other processes on the host have ended their
//! communicators. So a drop waits until the receivers confirm that they have the data, and can then leave
//! `ncclCommDestroy` to the watchdog thread.

use std::sync::{Arc, Condvar, Mutex, Once, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::health_check::{HealthChecker, obstacle};
use super::state::CommState;
use crate::backends::sys::nccl::Code;
use crate::group::context::Context;
use crate::platform::os::fork::OwnerProcess;
use crate::platform::os::process;
use crate::platform::sync::{self, lock};
use crate::types::error::{Result, error};

/// How long a drop waits for NCCL to destroy or abort its communicator. NCCL blocks there for as long as a graph that
/// uses the communicator exists.
const CLEANUP_WITHIN: Duration = Duration::from_secs(2);
const POLL_EVERY: Duration = Duration::from_micros(500);

/// How far the watchdog thread has got in closing the communicator. The stages come in this order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Stage {
    Open,
    /// A drop or an exit has asked the thread to close the communicator.
    Closing,
    /// The wait for pending calls is over, and only destroying or aborting the NCCL communicator is left.
    Drained,
    /// The thread has dropped its context, and so no longer keeps the rank in its group.
    Released,
    /// NCCL is sending the data that graph replays have left behind. No rank can tell whether there is any.
    Flushing,
    Ended,
}

/// The [`Stage`] of the watchdog thread, and the means for it and the program's threads to wake each other.
pub(super) struct Lifecycle {
    /// The stage, and whether the thread has been woken to run its checks.
    stage: Mutex<(Stage, bool)>,
    changed: Condvar,
    timeout: Duration,
    owner_process: OwnerProcess,
}

impl Lifecycle {
    pub fn new(context: &Context) -> Self {
        let stage = Mutex::new((Stage::Open, false));
        Self { stage, changed: Condvar::new(), timeout: context.timeout(), owner_process: OwnerProcess::current() }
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

    /// Puts the watchdog thread to sleep until it is woken or `limit` has passed. Returns whether it is time to close.
    pub fn sleep(&self, limit: Duration) -> bool {
        let woken = self.changed.wait_timeout_while(lock(&self.stage), limit, |state| *state == (Stage::Open, false));
        let mut state = woken.unwrap_or_else(PoisonError::into_inner).0;
        state.1 = false;
        state.0 != Stage::Open
    }

    /// Waits up to `limit` for `stage`, and returns the stage that has been reached.
    fn wait_for(&self, stage: Stage, limit: Duration) -> Stage {
        let waited = self.changed.wait_timeout_while(lock(&self.stage), limit, |state| state.0 < stage);
        waited.unwrap_or_else(PoisonError::into_inner).0.0
    }

    pub fn await_abort(&self) {
        self.wait_for(Stage::Ended, CLEANUP_WITHIN);
    }

    /// Asks the thread to close the communicator, and returns whether it has reached the stage `until` in time. The
    /// thread keeps the deadline itself, and may need a moment more to find which rank is at fault.
    pub fn close(&self, until: Stage) -> bool {
        self.advance(Stage::Closing);
        self.wait_for(until, self.timeout.saturating_add(CLEANUP_WITHIN)) >= until
    }

    fn await_end(&self) {
        if self.wait_for(Stage::Ended, CLEANUP_WITHIN) == Stage::Flushing {
            self.wait_for(Stage::Ended, self.timeout);
        }
    }
}

/// A guard whose drop waits for NCCL to destroy its communicator. It has to be dropped after the rank has left its
/// group, since other ranks may wait for that before they drop their own communicators.
pub(super) struct CleanupGuard(pub Arc<Lifecycle>);

impl Drop for CleanupGuard {
    fn drop(&mut self) {
        self.0.await_end();
    }
}

static OPEN: Mutex<Vec<Weak<Lifecycle>>> = Mutex::new(Vec::new());

/// Arranges for the communicator to be closed if the program exits without dropping it.
pub(super) fn close_at_exit(lifecycle: &Arc<Lifecycle>) {
    extern "C" fn close_all() {
        // In a forked child the lock may be held for ever, by a thread that is not there.
        let Ok(open) = OPEN.try_lock() else { return };
        let own: Vec<_> =
            open.iter().filter_map(Weak::upgrade).filter(|lifecycle| lifecycle.owner_process.is_current()).collect();
        own.iter().for_each(|lifecycle| lifecycle.advance(Stage::Closing));
        own.iter().filter(|lifecycle| lifecycle.close(Stage::Drained)).for_each(|lifecycle| lifecycle.await_end());
    }
    static HOOK: Once = Once::new();
    // Hooks run in reverse order, so this one runs before NCCL's own, and before the goodbye on the control links.
    HOOK.call_once(|| process::at_exit(close_all));
    let mut open = lock(&OPEN);
    open.retain(|other| other.strong_count() > 0);
    open.push(Arc::downgrade(lifecycle));
}

/// Waits up to the timeout for the pending calls, and then for their receivers. Returns whether all data was delivered.
pub(super) fn drain(checker: &mut HealthChecker<'_>) -> Result<bool> {
    let (state, context) = (checker.state, checker.context);
    let (health, rank, timeout) = (&context.control().health, context.rank(), context.timeout());
    let deadline = sync::deadline(Instant::now(), timeout);
    let pause = || {
        state.update_log(|log| log.request_verification() || (log.has_unreported() && log.request_step()));
        std::thread::sleep(POLL_EVERY);
        Instant::now() < deadline
    };
    // A `shrink` has already waited for the pending calls.
    if !health.has_only_withdrawn() {
        let mut are_replays_over = state.await_replays()?;
        while checker.check()? || !are_replays_over()? || state.comparer.log().has_unreported() {
            if !pause() {
                return Err(error!(
                    Aborted by rank,
                    "rank {rank} dropped its communicator, and its device calls were still unfinished after {timeout:?}"
                ));
            }
        }
    }
    let sequence = state.pending().last_collective.and_then(|call| call.sequence());
    loop {
        let log = state.comparer.log();
        let (receivers, late, has_unreported) =
            (Vec::from_iter(log.receivers()), log.late_neighbour(), log.has_unreported());
        drop(log);
        let may_finish = late.is_some_and(|peer| !health.has_left(peer)) && obstacle(context, sequence).is_none();
        if !has_unreported && !may_finish && !receivers.iter().any(|&peer| health.may_receive(peer)) {
            return Ok(receivers.is_empty() && late.is_none() && health.fatal().is_none());
        }
        if !pause() {
            return Err(
                error!(Aborted by rank, "rank {rank} has left, after waiting {timeout:?} for its data to be received"),
            );
        }
    }
}

/// Destroys the NCCL communicator if `outcome` says that all data was delivered, and otherwise aborts it.
pub(super) fn destroy_or_abort(state: &CommState, context: Context, lifecycle: &Lifecycle, outcome: Result<bool>) {
    let spans_hosts = context.spans_hosts() || std::env::var_os("NCCL_HOSTID").is_some();
    if let Err(error) = &outcome {
        context.announce(error);
        // An aborted kernel feeds its peers garbage, so they have to know of the failure before their streams drain.
        context.await_failure_delivery();
    }
    // This has to come before the program's failure handler, which may call `exit`, whose hook waits for this stage.
    lifecycle.advance(Stage::Drained);
    outcome.as_ref().err().inspect(|error| state.report(&context, error));
    // NCCL may block this thread for a long time, which must not keep the rank in the job.
    drop(context);
    lifecycle.advance(Stage::Released);
    let (api, has_graphs) = (&state.handle.library.api, state.pending().has_graphs);
    // SAFETY: the communicator has been taken out of its handle, so no other thread can start a call on it.
    state.handle.take(has_graphs).inspect(|&comm| unsafe {
        if !matches!(outcome, Ok(true)) {
            (api.abort)(comm);
            return;
        }
        // `ncclCommFinalize` returns once the graphs are gone, and without waiting for other ranks.
        if let Some(finalize) = api.finalize.filter(|_| has_graphs && spans_hosts) {
            let mut state = finalize(comm);
            while state == Code::IN_PROGRESS && (api.state)(comm, &mut state) == Code::SUCCESS {
                std::thread::sleep(POLL_EVERY);
            }
            lifecycle.advance(Stage::Flushing);
        }
        (api.destroy)(comm);
    });
    let rest = (lock(&state.child).take(), lock(&state.barrier_buffer).take(), lock(&state.staging).take());
    drop(rest);
}
