//! Sleeping until a socket is ready.

use std::io;
use std::time::Duration;

use super::system::poll::{self, Entry, Source};

/// A reusable list of sockets to sleep on.
#[derive(Default)]
pub(crate) struct PollSet(Vec<Entry>);

impl PollSet {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn reserve(&mut self, sockets: usize) {
        self.0.reserve(sockets);
    }

    /// Adds a socket, and returns its position for [`is_ready`](Self::is_ready).
    pub fn add(&mut self, socket: &impl Source, read: bool, write: bool) -> usize {
        self.0.push(poll::entry(socket, read, write));
        self.0.len() - 1
    }

    /// Sleeps until a socket is ready or closed, a signal arrives, or `limit` passes.
    pub fn wait(&mut self, limit: Option<Duration>) {
        poll::wait(&mut self.0, limit);
    }

    pub fn is_ready(&self, position: usize) -> bool {
        self.0.get(position).is_some_and(|entry| entry.revents != 0)
    }
}

/// Converts a limit to milliseconds. It rounds up, since a wait that ended early would be repeated with a limit of
/// zero.
#[cfg(not(target_os = "linux"))]
pub(super) fn milliseconds(limit: Duration) -> i32 {
    limit.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32
}

/// Ends another thread's [`PollSet::wait`].
#[cfg(target_os = "linux")]
pub(crate) struct Waker(std::os::fd::OwnedFd);
#[cfg(not(target_os = "linux"))]
pub(crate) struct Waker(std::net::UdpSocket);

#[cfg(target_os = "linux")]
impl Waker {
    pub fn new() -> io::Result<Self> {
        use rustix::event::{EventfdFlags, eventfd};
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        // The write fails only when the counter is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

#[cfg(not(target_os = "linux"))]
impl Waker {
    /// Opens a UDP socket that is connected to itself, and so receives from nobody else.
    pub fn new() -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind((std::net::Ipv4Addr::LOCALHOST, 0))?;
        socket.connect(socket.local_addr()?)?;
        socket.set_nonblocking(true).map(|()| Self(socket))
    }

    pub fn wake(&self) {
        // The datagram is lost only when the queue is full, and then the thread wakes anyway.
        let _ = self.0.send(&[0]);
    }

    pub fn reset(&self) {
        while self.0.recv(&mut [0]).is_ok() {}
    }
}

impl Waker {
    pub fn watch(&self, poll: &mut PollSet) -> usize {
        poll.add(&self.0, true, false)
    }
}

impl std::task::Wake for Waker {
    fn wake(self: std::sync::Arc<Self>) {
        Waker::wake(&self);
    }
}
