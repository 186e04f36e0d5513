//! Accepts connections, with a bound on the time and memory that unauthenticated ones can take.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{Authenticator, FramedStream};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, ListeningSocket};

/// The most connections that have sent nothing yet. Past this number the oldest is dropped; a rank would dial again.
const MAX_WAITING: usize = 64;
/// The most connections in the middle of a handshake. Past this number the oldest of those is dropped.
const MAX_PROVING: usize = 256;
const FIRST_FRAME_WITHIN: Duration = Duration::from_secs(10);

/// A listener that hands over a connection once its first frame has arrived. One that sends junk or nothing holds up no
/// other.
pub(crate) struct Listener {
    listening: ListeningSocket,
    address: SocketAddr,
    pub auth: Authenticator,
    waiting: VecDeque<(FramedStream, Instant)>,
}

impl Listener {
    pub fn open(address: SocketAddr, auth: Authenticator) -> io::Result<Self> {
        let listening = socket::listen(address)?;
        Ok(Self { address: listening.local_addr()?, listening, auth, waiting: VecDeque::new() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Adds the listener's sockets, and returns how soon [`admit`](Self::admit) is due even if none becomes ready.
    pub fn watch(&self, poll: &mut PollSet) -> Option<Duration> {
        poll.add(&*self.listening, true, false);
        for (stream, _) in &self.waiting {
            stream.watch(poll);
        }
        self.waiting.front().map(|(_, since)| FIRST_FRAME_WITHIN.saturating_sub(since.elapsed()))
    }

    /// Returns the connections whose first frame has arrived, each with that frame. Fails only when this process cannot
    /// take another connection.
    pub fn admit<T: DeserializeOwned>(&mut self) -> io::Result<Vec<(T, FramedStream)>> {
        let mut admitted = Vec::new();
        for (stream, since) in std::mem::take(&mut self.waiting) {
            self.read_first_frame(stream, since, &mut admitted);
        }
        // Bounded, so that a flood of callers cannot starve the owner's other work.
        for _ in 0..MAX_WAITING {
            match socket::accept(&self.listening) {
                Ok(socket) => {
                    let prepared = socket.set_nonblocking(true).and_then(|()| socket.set_nodelay(true));
                    if let Ok(stream) = prepared.and_then(|()| FramedStream::new(socket, &self.auth, None)) {
                        self.read_first_frame(stream, Instant::now(), &mut admitted);
                    }
                }
                // The kernel reports a shortage of descriptors even when no connection is pending.
                Err(error) if socket::is_exhaustion(&error) && self.has_caller() => {
                    if self.waiting.pop_front().is_none() && admitted.is_empty() {
                        return Err(error);
                    }
                }
                Err(_) => break,
            }
        }
        Ok(admitted)
    }

    fn has_caller(&self) -> bool {
        let mut poll = PollSet::default();
        let position = poll.add(&*self.listening, true, false);
        poll.wait(Some(Duration::ZERO));
        poll.is_ready(position)
    }

    fn read_first_frame<T: DeserializeOwned>(
        &mut self,
        mut stream: FramedStream,
        since: Instant,
        to: &mut Vec<(T, FramedStream)>,
    ) {
        match stream.receive(FramedStream::UNTRUSTED_LIMIT) {
            Ok(Some(frame)) => to.push((frame, stream)),
            Ok(None) if since.elapsed() < FIRST_FRAME_WITHIN => {
                let mut alike = (0..self.waiting.len())
                    .filter(|&at| self.waiting[at].0.has_begun_handshake() == stream.has_begun_handshake());
                let (oldest, limit) =
                    (alike.next(), if stream.has_begun_handshake() { MAX_PROVING } else { MAX_WAITING });
                if let Some(oldest) = oldest.filter(|_| 1 + alike.count() >= limit) {
                    self.waiting.remove(oldest);
                }
                self.waiting.push_back((stream, since));
            }
            _ => tracing::debug!(listener = %self.address, "dropped a connection that did not introduce itself"),
        }
    }
}
