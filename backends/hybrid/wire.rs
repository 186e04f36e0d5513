//! The mailbox's wire on `hybrid`: shared memory to the peers on this host, and the network to the others.

use std::io;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use super::shm_sleep_limit;
use crate::backends::shm::ShmWire;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Part, Peers, Wire};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct HybridWire<W> {
    pub local: ShmWire,
    pub remote: W,
    pub is_local: Vec<bool>,
    /// Whether all peers of the current batch are on this host.
    pub is_local_batch: bool,
}

/// Calls the same method on whichever side has the peer.
macro_rules! route {
    ($wire:expr, $peer:expr, $method:ident($($argument:expr),*)) => {
        if $wire.is_local[$peer] { $wire.local.$method($($argument),*) } else { $wire.remote.$method($($argument),*) }
    };
}

struct BothWakers([Waker; 2]);

impl Wake for BothWakers {
    fn wake(self: Arc<Self>) {
        self.0.iter().for_each(Waker::wake_by_ref);
    }
}

impl<W: Wire> Wire for HybridWire<W> {
    const EAGER_LIMIT: usize = W::EAGER_LIMIT;
    const POLL_COST: u32 = W::POLL_COST;

    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize> {
        route!(self, peer, write(context, peer, head, body, whole))
    }

    fn senders(&mut self, context: &Context, expected: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        self.local.senders(context, std::iter::empty(), found)?;
        self.remote.senders(context, expected.filter(|&peer| !self.is_local[peer]), found)
    }

    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize> {
        route!(self, peer, read(peer, into, whole))
    }

    fn peek(&self, peer: usize) -> &[u8] {
        route!(self, peer, peek(peer))
    }

    fn skip(&mut self, peer: usize, count: usize) {
        route!(self, peer, skip(peer, count));
    }

    fn awaited(&self, peer: Option<usize>) -> Awaited {
        match (peer, self.local.awaited(peer)) {
            (Some(peer), local) if self.is_local[peer] => local,
            (None, unfinished @ Awaited::Link(_)) => unfinished,
            _ => self.remote.awaited(peer),
        }
    }

    fn sleep(&mut self, reading: impl Peers, writing: impl Peers, limit: Duration) {
        let (peers, is_local) = (reading.clone().chain(writing.clone()), |peer: &usize| self.is_local[*peer]);
        match (peers.clone().any(|peer| is_local(&peer)), peers.clone().all(|peer| is_local(&peer))) {
            (false, _) => self.remote.sleep(reading, writing, limit),
            (true, all) => {
                self.local.sleep(reading, writing.filter(is_local), if all { limit } else { shm_sleep_limit(limit) })
            }
        }
    }

    fn waker(&mut self) -> Waker {
        Arc::new(BothWakers([self.local.waker(), self.remote.waker()])).into()
    }

    fn begin(&mut self, transfers: &[Transfer<'_>]) {
        self.is_local_batch = transfers.iter().all(|transfer| transfer.peer.is_some_and(|peer| self.is_local[peer]));
        self.local.begin(transfers);
    }

    fn finish(&mut self, context: &Context) -> Result<()> {
        // The local side's tuner would take the network's timings for its own, so it gets only local batches.
        if self.is_local_batch {
            self.local.finish(context)?;
        }
        self.remote.finish(context)
    }

    fn has_sent(&mut self, context: &Context, peer: usize) -> Result<bool> {
        route!(self, peer, has_sent(context, peer))
    }

    fn abandon(&mut self) {
        self.local.abandon();
        self.remote.abandon();
    }

    fn is_zero_copy(&self, peer: usize, body: Part) -> bool {
        route!(self, peer, is_zero_copy(peer, body))
    }

    unsafe fn expose(&mut self, context: &Context, peer: usize, body: Part) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { route!(self, peer, expose(context, peer, body)) }
    }

    unsafe fn fetch(&mut self, waiter: &mut Waiter<'_>, peer: usize, handle: u64, into: Part) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { route!(self, peer, fetch(waiter, peer, handle, into)) }
    }
}
