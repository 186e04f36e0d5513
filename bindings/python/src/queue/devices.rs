//! What a failure on a GPU does to a torch program, which goes on enqueueing work and may never look at a result.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyccl::{DeviceMonitor, Error};
use pyo3::prelude::*;

use super::CallQueue;

/// The open groups whose GPU work is watched. Only a thread with the GIL locks this, so a forked child never finds it
/// held.
static WATCHED: Mutex<Vec<(Py<CallQueue>, DeviceMonitor)>> = Mutex::new(Vec::new());
/// Whether any group has been watched. It lets a program with no GPU make its calls without locking `WATCHED`.
static HAS_WATCHED: AtomicBool = AtomicBool::new(false);

fn watched(_: Python<'_>) -> MutexGuard<'static, Vec<(Py<CallQueue>, DeviceMonitor)>> {
    WATCHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn watch(queue: &Bound<'_, CallQueue>, monitor: &DeviceMonitor) {
    watched(queue.py()).push((queue.clone().unbind(), monitor.clone()));
    HAS_WATCHED.store(true, Relaxed);
}

pub fn forget(py: Python<'_>, queue: &CallQueue) {
    let gone: Vec<_> = watched(py).extract_if(.., |(other, _)| std::ptr::eq(other.get(), queue)).collect();
    drop(gone);
}

/// Raises the failure of any open group whose results on a GPU may be garbage.
#[pyfunction]
pub fn check_devices(py: Python<'_>) -> PyResult<()> {
    let failed =
        |(queue, monitor): &(Py<CallQueue>, DeviceMonitor)| Some((monitor.check().err()?, queue.clone_ref(py)));
    let failure = HAS_WATCHED.load(Relaxed).then(|| watched(py).iter().find_map(failed)).flatten();
    failure.map_or(Ok(()), |(error, queue)| Err(queue.get().exception(py, &error)))
}

/// Reports the failure and exits. It runs no Python and no exit hooks, since the program's threads may hold any lock
/// while they wait for the GPU.
pub fn end_process(error: &Error, rank: usize, global_ranks: &[usize]) {
    unsafe extern "C" {
        safe fn _exit(status: std::ffi::c_int) -> !;
    }
    let global = |rank: usize| global_ranks.get(rank).copied().unwrap_or(rank);
    let fault = error.peer().map_or(String::new(), |peer| format!(", and global rank {} is at fault", global(peer)));
    let message = format!(
        "anyccl: {error}\nanyccl: global rank {} ends, since its tensors may be garbage{fault}. Set \
         TORCH_NCCL_ASYNC_ERROR_HANDLING=0 to get an exception instead.\n",
        global(rank)
    );
    let _ = std::io::stderr().write_all(message.as_bytes());
    _exit(1)
}
