//! Drives a worker now and then while the program is busy elsewhere.
//!
//! UCX takes in messages and answers them only when it is driven. Without this, a rank that closes would have to wait
//! for its slowest receiver's next call, or leave its last messages in queues that go with it.

use std::sync::Arc;
use std::time::Duration;

use super::hub::Hub;
use super::periodic::PeriodicThread;
use super::probe;
use crate::platform::sync::lock;
use crate::types::error::Result;

/// Waiting for UCX's events instead would cost the first sender after every pause a system call.
const INTERVAL: Duration = Duration::from_millis(50);

/// The thread that drives `hub`, which is started if none is running. The groups on a worker share one.
pub(super) fn thread_for(hub: &Arc<Hub>) -> Result<Arc<PeriodicThread>> {
    let mut known = lock(&hub.progress_thread);
    if let Some(running) = known.upgrade() {
        return Ok(running);
    }
    let (hub, mut rings) = (Arc::clone(hub), 0);
    let running = Arc::new(PeriodicThread::spawn("anyccl-ucx", INTERVAL, move || while step(&hub, &mut rings) {})?);
    *known = Arc::downgrade(&running);
    Ok(running)
}

/// `rings` is the doorbell's count after the last step. Returns whether there may be more to do.
fn step(hub: &Hub, rings: &mut u64) -> bool {
    let core = hub.lock();
    if !core.is_usable() || core.is_exiting {
        return false;
    }
    let (_current, is_driven) = (hub.enter(), hub.doorbell.rings() != *rings);
    // SAFETY: the worker is live, and the lock keeps other threads out.
    let was_busy = unsafe {
        let was_busy = !is_driven && (hub.api.progress)(core.worker) != 0;
        probe::answer_all(&hub.api, core.worker);
        was_busy
    };
    if was_busy {
        hub.doorbell.ring();
    }
    *rings = hub.doorbell.rings();
    was_busy
}
