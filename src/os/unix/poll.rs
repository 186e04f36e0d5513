//! Sleeping until a socket is ready.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

/// A reusable list of sockets to sleep on.
#[derive(Default)]
pub(crate) struct PollSet(Vec<libc::pollfd>);

impl PollSet {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn reserve(&mut self, sockets: usize) {
        self.0.reserve(sockets);
    }

    /// Adds a socket, and returns its position for [`is_ready`](Self::is_ready).
    pub fn add(&mut self, socket: &impl AsFd, read: bool, write: bool) -> usize {
        let events = if read { libc::POLLIN } else { 0 } | if write { libc::POLLOUT } else { 0 };
        self.0.push(libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 });
        self.0.len() - 1
    }

    /// Sleeps until a socket is ready or closed, a signal arrives, or `limit` passes.
    pub fn wait(&mut self, limit: Option<Duration>) {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: limit.subsec_nanos() as _,
        });
        let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the pointer and length describe the vector. A descriptor that was closed is reported, not used.
        unsafe { libc::ppoll(self.0.as_mut_ptr(), self.0.len() as _, limit, std::ptr::null()) };
    }

    pub fn is_ready(&self, position: usize) -> bool {
        self.0.get(position).is_some_and(|entry| entry.revents != 0)
    }
}

/// Ends another thread's [`PollSet::wait`].
pub(crate) struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        // The write fails only when the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn watch(&self, poll: &mut PollSet) -> usize {
        poll.add(&self.0, true, false)
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl std::task::Wake for Waker {
    fn wake(self: std::sync::Arc<Self>) {
        Waker::wake(&self);
    }
}
