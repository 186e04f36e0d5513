//! A worker's communicator, behind a lock, since both the worker's thread and the program's make calls on it.

use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::comm::communicator::Communicator;
use crate::platform::sync::lock;

pub(super) struct LockedCommunicator {
    /// `None` once the worker has stopped.
    communicator: Mutex<Option<Box<dyn Communicator>>>,
    /// The thread that holds the lock, or 0.
    holder: AtomicUsize,
}

/// A number that is not 0, and that no other live thread has.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

/// Clears [`LockedCommunicator::holder`] when it is dropped, even by a panic.
struct HolderGuard<'a>(&'a AtomicUsize);

impl Drop for HolderGuard<'_> {
    fn drop(&mut self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

impl LockedCommunicator {
    pub fn new(communicator: Box<dyn Communicator>) -> Self {
        Self { communicator: Mutex::new(Some(communicator)), holder: AtomicUsize::new(0) }
    }

    pub fn is_held_by_this_thread(&self) -> bool {
        self.holder.load(Ordering::Relaxed) == this_thread()
    }

    pub fn with<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> T) -> Option<T> {
        let mut communicator = lock(&self.communicator);
        self.holder.store(this_thread(), Ordering::Relaxed);
        let _guard = HolderGuard(&self.holder);
        communicator.as_mut().map(|communicator| calls(&mut **communicator))
    }

    pub fn take(&self) -> Option<Box<dyn Communicator>> {
        lock(&self.communicator).take()
    }
}
