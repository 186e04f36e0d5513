//! Times the calls that are on the device, and aborts the vendor's communicator when the job fails. Otherwise its
//! kernels would wait for a dead rank for ever, and the program with them.

use std::sync::Arc;
use std::time::Duration;

use super::closing::{self, Ending, Lifecycle, Stage};
use super::compare::Ledger;
use super::inspector::{Inspector, TICK};
use super::watch::Watch;
use crate::group::context::Context;
use crate::platform::os::process;
use crate::types::error::{Error, OrFail, Result};

const IDLE_TICK: Duration = Duration::from_secs(1);

/// Returns when the communicator is dropped, or has been given up in good order for a `shrink`.
fn watch_until_closed(inspector: &mut Inspector<'_>, lifecycle: &Lifecycle) -> Result<()> {
    let (mut pause, mut made) = (TICK, 0);
    while !lifecycle.sleep(pause) && !inspector.context.control().health.has_only_withdrawn() {
        let is_busy = inspector.inspect()? || Ledger::has_news(&inspector.watch.comparer.ledger());
        let mut pending = inspector.watch.pending();
        let was_used = std::mem::replace(&mut made, pending.made) != made;
        pending.is_idle = !is_busy && !was_used && !pending.has_graphs;
        pause = if pending.is_idle { IDLE_TICK } else { TICK };
    }
    Ok(())
}

fn run(watch: &Watch, context: Context, lifecycle: &Lifecycle) {
    // The device stays current for as long as the vendor is being called.
    let _current = watch.device.enter();
    let outcome = watch.device.enter().and_then(|current| {
        current.ignore_captures_on_this_thread()?;
        let mut inspector = Inspector::new(watch, &context, current);
        let watched = watch_until_closed(&mut inspector, lifecycle);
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
        let (shared, stages, own) = (Arc::clone(&watch), Arc::clone(&lifecycle), context.clone_view());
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
