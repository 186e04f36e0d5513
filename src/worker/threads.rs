//! Joins a worker's threads without ever making one of them wait for itself.

use std::thread::{self, JoinHandle};

pub(super) fn is_current<T>(thread: &JoinHandle<T>) -> bool {
    thread.thread().id() == thread::current().id()
}

/// Joins `thread`, unless it is the current one. A worker may be dropped by one of its own threads, from a call or a
/// waker, and that thread then ends by itself.
pub(super) fn join<T>(thread: JoinHandle<T>) -> Option<T> {
    (!is_current(&thread)).then(|| thread.join().ok()).flatten()
}
