//! A worker's communicator, which its own thread and the program's take turns with.

use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::comm::communicator::Communicator;
use crate::platform::sync::lock;

pub(super) struct Turns {
    /// `None` once the worker has stopped.
    communicator: Mutex<Option<Box<dyn Communicator>>>,
    /// The thread whose turn it is, or 0.
    holder: AtomicUsize,
}

fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

struct Held<'a>(&'a AtomicUsize);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.store(0, Ordering::Relaxed);
    }
}

impl Turns {
    pub fn new(communicator: Box<dyn Communicator>) -> Self {
        Self { communicator: Mutex::new(Some(communicator)), holder: AtomicUsize::new(0) }
    }

    pub fn is_mine(&self) -> bool {
        self.holder.load(Ordering::Relaxed) == this_thread()
    }

    pub fn with<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> T) -> Option<T> {
        let mut communicator = lock(&self.communicator);
        self.holder.store(this_thread(), Ordering::Relaxed);
        let _held = Held(&self.holder);
        communicator.as_mut().map(|communicator| calls(&mut **communicator))
    }

    pub fn end(&self) -> Option<Box<dyn Communicator>> {
        lock(&self.communicator).take()
    }
}
