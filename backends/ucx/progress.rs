//! The progress thread, which drives a UCX worker now and then while the program is busy elsewhere.
//!
//! UCX takes in messages and answers them only when it is driven. Without this thread, a rank that closes would have to
//! wait for its slowest receiver's next call, or lose the last messages in its own queues.

use std::sync::Arc;
use std::time::Duration;

use super::periodic::PeriodicThread;
use super::probe;
use super::shared_worker::SharedWorker;
use crate::platform::sync::lock;
use crate::types::error::Result;

/// How often the thread polls. Waiting for UCX's events instead would cost the first sender after every pause a system
/// call.
const INTERVAL: Duration = Duration::from_millis(50);

/// The thread that drives `shared`, which is started if none is running. The groups on a worker share one.
pub(super) fn thread_for(shared: &Arc<SharedWorker>) -> Result<Arc<PeriodicThread>> {
    let mut known = lock(&shared.progress_thread);
    if let Some(running) = known.upgrade() {
        return Ok(running);
    }
    let (shared, mut rings) = (Arc::clone(shared), 0);
    let running = Arc::new(PeriodicThread::spawn("anyccl-ucx", INTERVAL, move || while step(&shared, &mut rings) {})?);
    *known = Arc::downgrade(&running);
    Ok(running)
}

/// Drives the worker unless another thread has done so since the last step, and answers probes. `rings` is the
/// doorbell's count after the last step. Returns whether there may be more to do.
fn step(shared: &SharedWorker, rings: &mut u64) -> bool {
    let state = shared.lock();
    if !state.is_usable() || state.is_exiting {
        return false;
    }
    let (_current, is_driven) = (shared.enter(), shared.doorbell.rings() != *rings);
    // SAFETY: the worker is live, and the lock keeps other threads out.
    let was_busy = unsafe {
        let was_busy = !is_driven && (shared.api.progress)(state.worker) != 0;
        probe::answer_all(&shared.api, state.worker);
        was_busy
    };
    if was_busy {
        shared.doorbell.ring();
    }
    *rings = shared.doorbell.rings();
    was_busy
}
