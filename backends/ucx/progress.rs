//! Drives a worker now and then while the program is busy elsewhere.
//!
//! UCX takes in messages and answers them only when it is driven. Without this, a rank that closes would have to wait
//! for its slowest receiver's next call, or leave its last messages in queues that go with it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use super::hub::Hub;
use super::probe;
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result};

/// Waiting for UCX's events instead would cost the first sender after every pause a system call.
const INTERVAL: Duration = Duration::from_millis(50);

/// The groups on a hub share one. Dropping it ends the thread.
pub(super) struct ProgressThread(Option<(Sender<()>, JoinHandle<()>)>);

impl ProgressThread {
    pub fn of(hub: &Arc<Hub>) -> Result<Arc<Self>> {
        let mut known = lock(&hub.progress_thread);
        if let Some(running) = known.upgrade() {
            return Ok(running);
        }
        let ((stop, stopped), hub) = (mpsc::channel(), Arc::clone(hub));
        let thread = process::spawn_quiet("anyccl-ucx", move || {
            let mut rings = 0;
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                while step(&hub, &mut rings) {}
            }
        });
        let running = Arc::new(Self(Some((stop, thread.or_fail("start a thread")?))));
        *known = Arc::downgrade(&running);
        Ok(running)
    }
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

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
