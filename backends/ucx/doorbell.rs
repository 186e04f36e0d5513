//! Lets several threads sleep on one worker. Whichever drives it may finish another's request, and so has to wake it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Wake;
use std::time::Duration;

use crate::platform::os::poll::{PollSet, Waker};
use crate::platform::sync::lock;

pub(super) struct Doorbell {
    rings: AtomicU64,
    sleepers: AtomicUsize,
    /// One sleeper takes this and watches the descriptors. The others wait for it to come back.
    poll: Mutex<Option<PollSet>>,
    returned: Condvar,
    waker: Waker,
}

impl Doorbell {
    pub fn new() -> std::io::Result<Self> {
        let (rings, sleepers, mut poll, returned) = <(_, _, PollSet, _)>::default();
        poll.reserve(2);
        Ok(Self { rings, sleepers, poll: Mutex::new(Some(poll)), returned, waker: Waker::new()? })
    }

    #[inline]
    pub fn rings(&self) -> u64 {
        self.rings.load(SeqCst)
    }

    /// For the thread that holds the worker. It needs no fence, which would stall it until its sends had arrived.
    #[inline]
    pub fn ring(&self) {
        self.rings.store(self.rings.load(Relaxed) + 1, Relaxed);
        self.wake_sleepers();
    }

    #[inline]
    fn wake_sleepers(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            self.waker.wake();
        }
    }

    /// To be called while still holding the worker, and followed by [`sleep`](Self::sleep).
    pub fn lie_down(&self) {
        self.sleepers.fetch_add(1, SeqCst);
    }

    /// Sleeps unless it has rung more than `heard` times. Returns whether it was `events` that ended the sleep.
    pub fn sleep(&self, heard: u64, events: std::ffi::c_int, limit: Duration) -> bool {
        let (mut shelf, mut has_events) = (lock(&self.poll), false);
        match (self.rings() == heard).then(|| shelf.take()) {
            None => drop(shelf),
            Some(None) => drop(self.returned.wait_timeout(shelf, limit).unwrap_or_else(PoisonError::into_inner)),
            Some(Some(mut poll)) => {
                drop(shelf);
                poll.clear();
                let (position, alarm) = (poll.add(&events, true, false), self.waker.watch(&mut poll));
                poll.wait(Some(limit));
                has_events = poll.is_ready(position);
                if poll.is_ready(alarm) {
                    self.waker.reset();
                }
                *lock(&self.poll) = Some(poll);
                self.returned.notify_all();
            }
        }
        self.sleepers.fetch_sub(1, SeqCst);
        has_events
    }
}

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.rings.fetch_add(1, SeqCst);
        self.wake_sleepers();
    }
}
