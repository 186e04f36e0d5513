//! The watchdog thread, which times the calls on the device and aborts the NCCL communicator when the job fails.
//! Otherwise NCCL's kernels would wait for a dead rank for ever, and the program with them.

use std::sync::Arc;
use std::time::Duration;

use super::closing::{self, CleanupGuard, Lifecycle, Stage};
use super::compare::CallLog;
use super::health_check::{CHECK_EVERY, HealthChecker};
use super::state::CommState;
use crate::group::context::Context;
use crate::platform::os::process;
use crate::types::error::{Error, OrFail, Result};

/// The time between two rounds of checks while the communicator is not being used.
const CHECK_IDLE_EVERY: Duration = Duration::from_secs(1);

/// Runs the checks until one fails, the communicator is dropped, or a `shrink` has withdrawn it without a failure.
fn watch_until_closed(checker: &mut HealthChecker<'_>, lifecycle: &Lifecycle) -> Result<()> {
    let (mut pause, mut made) = (CHECK_EVERY, 0);
    while !lifecycle.sleep(pause) && !checker.context.control().health.has_only_withdrawn() {
        let is_busy = checker.check()? || CallLog::has_unreported(&checker.state.comparer.log());
        let mut pending = checker.state.pending();
        let was_used = std::mem::replace(&mut made, pending.made) != made;
        pending.is_idle = !is_busy && !was_used && !pending.has_graphs;
        pause = if pending.is_idle { CHECK_IDLE_EVERY } else { CHECK_EVERY };
    }
    Ok(())
}

fn run(state: &CommState, context: Context, lifecycle: &Lifecycle) {
    // The device stays current for as long as this thread calls NCCL.
    let _current = state.device.enter();
    let outcome = state.device.enter().and_then(|current| {
        current.ignore_captures_on_this_thread()?;
        let mut checker = HealthChecker::new(state, &context, current);
        let watched = watch_until_closed(&mut checker, lifecycle);
        // A `shrink` may begin between the loop's test for one and its checks, which then see it as a failure.
        watched.or_else(|error| if context.control().health.has_only_withdrawn() { Ok(()) } else { Err(error) })?;
        closing::drain(&mut checker)
    });
    closing::destroy_or_abort(state, context, lifecycle, outcome);
}

/// The caller's handle on the watchdog thread. Dropping it closes the communicator.
pub(super) struct Watchdog {
    pub state: Arc<CommState>,
    lifecycle: Arc<Lifecycle>,
}

impl Watchdog {
    pub fn start(state: Arc<CommState>, context: &Context) -> Result<Self> {
        let lifecycle = Arc::new(Lifecycle::new(context));
        let (shared, stages, own) = (Arc::clone(&state), Arc::clone(&lifecycle), context.clone_view());
        let body = move || {
            run(&shared, own, &stages);
            drop(shared);
            stages.advance(Stage::Ended);
        };
        process::spawn_without_signals("anyccl-watchdog", body).or_fail("start the watchdog")?;
        Ok(Self { state, lifecycle })
    }

    /// Registers the exit hook, and returns the guard that waits for NCCL's cleanup. Call it once the NCCL communicator
    /// exists.
    pub fn cleanup_guard(&self) -> CleanupGuard {
        closing::close_at_exit(&self.lifecycle);
        CleanupGuard(Arc::clone(&self.lifecycle))
    }

    pub fn wake(&self) {
        self.lifecycle.wake();
    }

    /// Reports a failure that the caller has found, and has the thread abort the NCCL communicator.
    #[cold]
    pub fn fail(&self, context: &Context, error: &Error) {
        self.state.report(context, error);
        self.wake();
        // Otherwise NCCL's own thread could still launch the call, on buffers that the program has freed.
        if self.state.handle.library.is_non_blocking() {
            self.lifecycle.await_abort();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if !self.lifecycle.close(Stage::Released) {
            self.state.control.leave();
        }
    }
}
