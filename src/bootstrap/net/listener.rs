use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{FramedStream, Guard};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, ListeningSocket};

/// Callers that have said nothing, and those that are proving themselves. Past either number the oldest of that kind is
/// dropped; a rank would call again.
const MAX_WAITING: usize = 64;
const MAX_PROVING: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);

/// A listener that lets a connection in once its first frame has arrived. Junk and silence hold up nobody else.
pub(crate) struct Listener {
    listening: ListeningSocket,
    address: SocketAddr,
    pub guard: Guard,
    waiting: VecDeque<(FramedStream, Instant)>,
}

impl Listener {
    pub fn open(address: SocketAddr, guard: Guard) -> io::Result<Self> {
        let listening = socket::listen(address)?;
        Ok(Self { address: listening.local_addr()?, listening, guard, waiting: VecDeque::new() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Adds the listener's sockets, and returns how soon [`admit`](Self::admit) is due even if none becomes ready.
    pub fn watch(&self, poll: &mut PollSet) -> Option<Duration> {
        poll.add(&*self.listening, true, false);
        for (channel, _) in &self.waiting {
            channel.watch(poll);
        }
        self.waiting.front().map(|(_, since)| PATIENCE.saturating_sub(since.elapsed()))
    }

    /// The callers whose first frame is complete. Fails only when this process cannot take another connection.
    pub fn admit<T: DeserializeOwned>(&mut self) -> io::Result<Vec<(T, FramedStream)>> {
        let mut admitted = Vec::new();
        for (channel, since) in std::mem::take(&mut self.waiting) {
            self.listen_to(channel, since, &mut admitted);
        }
        // Bounded, so that a flood of callers cannot starve the owner's other work.
        for _ in 0..MAX_WAITING {
            match socket::accept(&self.listening) {
                Ok(stream) => {
                    let prepared = stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true));
                    if let Ok(channel) = prepared.and_then(|()| FramedStream::new(stream, &self.guard, None)) {
                        self.listen_to(channel, Instant::now(), &mut admitted);
                    }
                }
                // The kernel reports this before it looks whether anyone is calling.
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

    fn listen_to<T: DeserializeOwned>(
        &mut self,
        mut channel: FramedStream,
        since: Instant,
        to: &mut Vec<(T, FramedStream)>,
    ) {
        match channel.receive(FramedStream::STRANGER_LIMIT) {
            Ok(Some(greeting)) => to.push((greeting, channel)),
            Ok(None) if since.elapsed() < PATIENCE => {
                let mut alike =
                    (0..self.waiting.len()).filter(|&at| self.waiting[at].0.has_spoken() == channel.has_spoken());
                let (oldest, limit) = (alike.next(), if channel.has_spoken() { MAX_PROVING } else { MAX_WAITING });
                if let Some(oldest) = oldest.filter(|_| 1 + alike.count() >= limit) {
                    self.waiting.remove(oldest);
                }
                self.waiting.push_back((channel, since));
            }
            _ => tracing::debug!(listener = %self.address, "dropped a connection that did not introduce itself"),
        }
    }
}
