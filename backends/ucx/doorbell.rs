//! Lets several threads sleep on one UCX worker. Whichever thread drives the worker may finish another's request, and
//! so has to wake that thread.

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
    /// One sleeper takes this set and watches the descriptors. The others wait on `poll_is_free` for it to come back.
    poll: Mutex<Option<PollSet>>,
    poll_is_free: Condvar,
    waker: Waker,
}

impl Doorbell {
    pub fn new() -> std::io::Result<Self> {
        let (rings, sleepers, mut poll, poll_is_free) = <(_, _, PollSet, _)>::default();
        poll.reserve(2);
        Ok(Self { rings, sleepers, poll: Mutex::new(Some(poll)), poll_is_free, waker: Waker::new()? })
    }

    #[inline]
    pub fn rings(&self) -> u64 {
        self.rings.load(SeqCst)
    }

    /// Wakes the sleepers. Only the thread that holds the worker may call this. It then needs no fence, which would
    /// stall it until its sends had arrived.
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

    /// Counts this thread as a sleeper. Call this while still holding the worker, and then call [`sleep`](Self::sleep).
    pub fn prepare_to_sleep(&self) {
        self.sleepers.fetch_add(1, SeqCst);
    }

    /// Sleeps, unless the doorbell has rung more than `seen` times. Returns whether the descriptor `events` ended the
    /// sleep.
    pub fn sleep(&self, seen: u64, events: std::ffi::c_int, limit: Duration) -> bool {
        let (mut slot, mut has_events) = (lock(&self.poll), false);
        match (self.rings() == seen).then(|| slot.take()) {
            None => drop(slot),
            Some(None) => drop(self.poll_is_free.wait_timeout(slot, limit).unwrap_or_else(PoisonError::into_inner)),
            Some(Some(mut poll)) => {
                drop(slot);
                poll.clear();
                let (position, waker) = (poll.add(&events, true, false), self.waker.watch(&mut poll));
                poll.wait(Some(limit));
                has_events = poll.is_ready(position);
                if poll.is_ready(waker) {
                    self.waker.reset();
                }
                *lock(&self.poll) = Some(poll);
                self.poll_is_free.notify_all();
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
