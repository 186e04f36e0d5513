//! One connection to each peer, opened by the control thread when either side first has something to send.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::bootstrap::net::Connection;
use crate::group::context::Context;
use crate::group::control::Awaited;
use crate::platform::os::poll::{self, PollSet};
use crate::platform::os::socket;
use crate::types::error::Result;

/// The shortest sleep when every awaited socket can end it. Waking sooner would only take the core from the program.
/// This is past the kernel's next tick, so the kernel need not even set a timer.
const WATCHED_SLEEP: Duration = Duration::from_millis(5);

enum Link {
    Unopened,
    /// The control thread is dialling. The peer may have accepted the link, written and left, all before we hear so.
    Opening,
    Open(Connection),
    Closed(ErrorKind),
}

pub(super) struct Lane {
    id: u8,
    links: Vec<Link>,
    /// The control thread's count of links when we last took them over.
    seen: usize,
    poll: PollSet,
    /// Ends a sleep from another thread. It is made only on request, as it costs a descriptor.
    waker: Option<Arc<poll::Waker>>,
}

fn zero_if_not_ready(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        other => other,
    }
}

impl Lane {
    pub fn new(context: &Context) -> Self {
        let (id, ranks, mut poll) = (context.control().new_lane(), context.size(), PollSet::default());
        poll.reserve(2 * ranks + 1);
        Self { id, links: (0..ranks).map(|_| Link::Unopened).collect(), seen: 0, poll, waker: None }
    }

    pub fn ranks(&self) -> usize {
        self.links.len()
    }

    /// Takes over the links that have opened.
    #[inline]
    pub fn refresh(&mut self, context: &Context) {
        let settled = context.control().lanes_settled();
        if std::mem::replace(&mut self.seen, settled) != settled {
            context.control().take_lanes(self.id, |peer, stream| {
                let stream = stream.inspect(|stream| socket::tune_for_data(stream.socket()));
                self.links[peer] = stream.map_or(Link::Closed(ErrorKind::ConnectionRefused), Link::Open);
            });
        }
    }

    /// Returns the bytes written, which may be none.
    #[inline]
    pub fn write(&mut self, context: &Context, peer: usize, pieces: &[IoSlice<'_>]) -> Result<usize> {
        let written = match &mut self.links[peer] {
            Link::Open(stream) => zero_if_not_ready(stream.write(pieces)),
            Link::Closed(kind) => Err((*kind).into()),
            Link::Unopened => {
                context.control().open_lane(peer, self.id);
                self.links[peer] = Link::Opening;
                Ok(0)
            }
            Link::Opening => Ok(0),
        };
        written.map_err(|cause| context.blame_link(peer, cause))
    }

    /// Returns the bytes read, which may be none. `pieces` must have room for some.
    #[inline]
    pub fn read(&mut self, peer: usize, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let read = match &mut self.links[peer] {
            Link::Open(stream) => stream.read(pieces),
            Link::Closed(kind) => return Err((*kind).into()),
            Link::Unopened | Link::Opening => return Ok(0),
        };
        let read = if matches!(read, Ok(0)) { Err(ErrorKind::UnexpectedEof.into()) } else { zero_if_not_ready(read) };
        read.inspect_err(|error| self.links[peer] = Link::Closed(error.kind()))
    }

    pub fn may_bring_more(&self, peer: usize) -> bool {
        matches!(self.links[peer], Link::Open(_) | Link::Opening)
    }

    pub fn awaited(&self, peer: usize) -> Awaited {
        if self.may_bring_more(peer) { Awaited::Link(peer) } else { Awaited::Rank(peer) }
    }

    pub fn sleep(
        &mut self,
        reading: impl Iterator<Item = usize>,
        writing: impl Iterator<Item = usize>,
        limit: Duration,
    ) {
        self.poll.clear();
        let mut is_watched = true;
        for (peer, writes) in reading.map(|peer| (peer, false)).chain(writing.map(|peer| (peer, true))) {
            match &self.links[peer] {
                Link::Open(stream) => _ = stream.watch(&mut self.poll, !writes, writes),
                _ => is_watched = false,
            }
        }
        let waker = self.waker.as_ref().map(|waker| (waker, waker.watch(&mut self.poll)));
        self.poll.wait(Some(if is_watched { limit.max(WATCHED_SLEEP) } else { limit }));
        waker.filter(|(_, position)| self.poll.is_ready(*position)).inspect(|(waker, _)| waker.reset());
    }

    /// A waker that ends a sleep. With no descriptor to spare it does nothing, and the sleep, which is always short,
    /// runs to its end.
    pub fn waker(&mut self) -> Waker {
        self.waker = self.waker.take().or_else(|| poll::Waker::new().ok().map(Arc::new));
        self.waker.clone().map_or_else(|| Waker::noop().clone(), Waker::from)
    }
}
