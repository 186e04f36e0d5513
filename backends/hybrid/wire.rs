//! The mailbox's wire: to each peer, that of shared memory or that of the network.

use std::io;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use super::nap;
use crate::backends::shm::Inboxes;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Part, Peers, Wire};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct Fork<W> {
    pub near: Inboxes,
    pub far: W,
    pub is_near: Vec<bool>,
}

/// Calls the same method on whichever side has the peer.
macro_rules! towards {
    ($fork:expr, $peer:expr, $method:ident($($argument:expr),*)) => {
        if $fork.is_near[$peer] { $fork.near.$method($($argument),*) } else { $fork.far.$method($($argument),*) }
    };
}

struct Alarms([Waker; 2]);

impl Wake for Alarms {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}

impl<W: Wire> Wire for Fork<W> {
    const EAGER_LIMIT: usize = W::EAGER_LIMIT;
    const POLL_COST: u32 = W::POLL_COST;

    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize> {
        towards!(self, peer, write(context, peer, head, body, whole))
    }

    fn senders(&mut self, context: &Context, expected: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        self.near.senders(context, std::iter::empty(), found)?;
        self.far.senders(context, expected.filter(|&peer| !self.is_near[peer]), found)
    }

    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize> {
        towards!(self, peer, read(peer, into, whole))
    }

    fn peek(&self, peer: usize) -> &[u8] {
        towards!(self, peer, peek(peer))
    }

    fn skip(&mut self, peer: usize, count: usize) {
        towards!(self, peer, skip(peer, count));
    }

    fn awaited(&self, peer: Option<usize>) -> Awaited {
        match (peer, self.near.awaited(peer)) {
            (Some(peer), near) if self.is_near[peer] => near,
            (None, unfinished @ Awaited::Link(_)) => unfinished,
            _ => self.far.awaited(peer),
        }
    }

    fn sleep(&mut self, reading: impl Peers, writing: impl Peers, limit: Duration) {
        let (peers, is_near) = (reading.clone().chain(writing.clone()), |peer: &usize| self.is_near[*peer]);
        match (peers.clone().any(|peer| is_near(&peer)), peers.clone().all(|peer| is_near(&peer))) {
            (false, _) => self.far.sleep(reading, writing, limit),
            (true, all) => self.near.sleep(reading, writing.filter(is_near), if all { limit } else { nap(limit) }),
        }
    }

    fn waker(&mut self) -> Waker {
        Arc::new(Alarms([self.near.waker(), self.far.waker()])).into()
    }

    fn begin(&mut self, transfers: &[Transfer<'_>]) {
        self.near.begin(transfers);
    }

    // The near side's search for a method is not told: its timings would be the network's.
    fn finish(&mut self, context: &Context) -> Result<()> {
        self.far.finish(context)
    }

    fn has_sent(&mut self, context: &Context, peer: usize) -> Result<bool> {
        towards!(self, peer, has_sent(context, peer))
    }

    fn abandon(&mut self) {
        self.near.abandon();
        self.far.abandon();
    }

    fn lends(&self, peer: usize, body: Part) -> bool {
        towards!(self, peer, lends(peer, body))
    }

    unsafe fn lend(&mut self, context: &Context, peer: usize, body: Part) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { towards!(self, peer, lend(context, peer, body)) }
    }

    unsafe fn fetch(&mut self, waiter: &mut Waiter<'_>, peer: usize, ticket: u64, into: Part) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { towards!(self, peer, fetch(waiter, peer, ticket, into)) }
    }
}
