//! A stream to each peer, opened by the control thread when either side first has something to send.

use std::io::{self, IoSlice, IoSliceMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::peer::Peer;
use crate::group::context::Context;
use crate::group::control::{Awaited, LinkId};
use crate::platform::os::poll::{self, PollSet};
use crate::types::error::Result;

/// The shortest sleep when every awaited socket can end it. Waking sooner would only take the core from the program.
/// This is past the kernel's next tick, so the kernel need not even set a timer.
const WATCHED_SLEEP: Duration = Duration::from_millis(5);

pub(super) struct Lane {
    id: u8,
    peers: Vec<Peer>,
    /// The control thread's count of links when we last took them over.
    seen: usize,
    poll: PollSet,
    /// Ends a sleep from another thread. It is made only on request, as it costs a descriptor.
    waker: Option<Arc<poll::Waker>>,
}

impl Lane {
    pub fn new(context: &Context) -> Self {
        let (id, ranks, mut poll) = (context.control().new_lane(), context.size(), PollSet::default());
        poll.reserve(2 * ranks + 1);
        Self { id, peers: (0..ranks).map(|_| Peer::new()).collect(), seen: 0, poll, waker: None }
    }

    pub fn ranks(&self) -> usize {
        self.peers.len()
    }

    /// Takes over the links that have opened.
    #[inline]
    pub fn refresh(&mut self, context: &Context) {
        let settled = context.control().lanes_settled();
        if std::mem::replace(&mut self.seen, settled) != settled {
            context.control().take_lanes(self.id, |peer, index, link| self.peers[peer].adopt(index, link));
        }
    }

    /// Returns the bytes written, which may be none.
    #[inline]
    pub fn write(&mut self, context: &Context, peer: usize, pieces: &[IoSlice<'_>]) -> Result<usize> {
        let dial = |index| context.control().open_lane(peer, LinkId { lane: self.id, index });
        self.peers[peer].write(pieces, &mut self.poll, dial).map_err(|cause| context.blame_link(peer, cause))
    }

    /// Returns the bytes read, which may be none. `pieces` must have room for some.
    #[inline]
    pub fn read(&mut self, peer: usize, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.peers[peer].read(pieces)
    }

    pub fn may_bring_more(&self, peer: usize) -> bool {
        self.peers[peer].may_bring_more()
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
            is_watched &= self.peers[peer].watch(&mut self.poll, writes);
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
