//! The state of a mailbox: its unfinished transfers and its queues, and how to wait on them.

use std::collections::VecDeque;

use super::peer::{CREDIT_UNIT, Peer};
use super::requeued::Requeued;
use super::wire::{Peers, Wire};
use crate::group::context::{CallProgress, Waiter};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// The most bytes of unexpected messages that a rank holds from all peers together, and from any one.
const UNEXPECTED_BYTES: usize = 8 << 20;
const UNEXPECTED_BYTES_PER_PEER: usize = 1 << 20;

/// What the mailbox keeps for each unfinished transfer.
#[derive(Clone, Copy, Default)]
pub(super) struct TransferState {
    /// The rank that has to reply, once this transfer's RTS or CTS has been written.
    pub reply_from: Option<usize>,
    /// Grows with each transfer that is posted, and so tells which of two receives came first.
    pub serial: u64,
}

/// The matching state of one rank. Transfers are known by their index in a list that the caller keeps.
pub(crate) struct Mailbox<W> {
    pub wire: W,
    pub(super) peers: Vec<Peer>,
    /// The eager credits that each peer starts with.
    pub(super) max_credits: usize,
    /// The peers that unfinished transfers write to or wait for, and perhaps a few more.
    pub(super) active: Vec<usize>,
    /// Receives from any rank that have no message yet.
    pub(super) posted_any: VecDeque<usize>,
    /// Transfers between this rank and itself that have no partner yet.
    pub(super) posted_on_self: Vec<usize>,
    /// Messages that were put back, oldest first. They come before any other message of their peer and tag.
    pub(super) requeued: Vec<Requeued>,
    pub(super) states: Vec<TransferState>,
    pub(super) serial: u64,
    pub(super) unfinished: usize,
    /// The transfers that have finished, for the caller to take.
    pub done: Vec<usize>,
    /// Room for the result of [`Wire::senders`], so that a poll allocates nothing.
    pub(super) senders: Vec<usize>,
    /// Where a receive from any rank starts to look for an unexpected message, so that no rank is starved.
    pub(super) next_any: usize,
}

impl<W: Wire> Mailbox<W> {
    pub fn new(wire: W, ranks: usize) -> Self {
        let max_credits = (UNEXPECTED_BYTES / ranks).min(UNEXPECTED_BYTES_PER_PEER) / CREDIT_UNIT;
        Self {
            wire,
            peers: (0..ranks).map(|_| Peer::new(max_credits)).collect(),
            max_credits,
            active: Vec::with_capacity(ranks),
            posted_any: VecDeque::new(),
            posted_on_self: Vec::new(),
            requeued: Vec::new(),
            states: Vec::new(),
            serial: 0,
            unfinished: 0,
            done: Vec::new(),
            senders: Vec::with_capacity(ranks),
            next_any: 0,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    /// One step of waiting. `needed` gives the rank that is needed most, or `None` if any will do.
    #[inline]
    pub fn pause(&mut self, waiter: &mut Waiter<'_>, needed: impl FnOnce(&Self) -> Option<usize>) -> Result<()> {
        if waiter.spin(W::POLL_COST) {
            return Ok(());
        }
        self.wire.keep_locked(false);
        let needed = needed(self);
        // A collective reports its progress in segments, which must not be overwritten with that of one message.
        if !matches!(waiter.progress, CallProgress::Segments { .. }) {
            waiter.progress = needed.and_then(|peer| self.peers[peer].progress()).unwrap_or_default();
        }
        waiter
            .pause(|| self.wire.awaited(needed), W::POLL_COST)
            .map(|limit| limit.map_or((), |limit| self.sleep(limit)))
    }

    /// The first peer that an unfinished transfer writes to or waits for.
    pub fn first_needed(&self) -> Option<usize> {
        self.active.iter().copied().find(|&peer| self.peers[peer].is_busy())
    }

    pub fn sleep(&mut self, limit: std::time::Duration) {
        let Self { wire, peers, active, posted_any, .. } = self;
        let writing = active.iter().copied().filter(|&peer| !peers[peer].outgoing.is_empty());
        wire.sleep(reading(peers, active, posted_any), writing, limit);
    }

    /// Takes back a receive that has no message yet. Returns whether it did.
    pub fn cancel(&mut self, index: usize, transfer: &Transfer<'_>) -> bool {
        let remove = |queue: &mut VecDeque<usize>| {
            queue.iter().position(|&other| other == index).and_then(|position| queue.remove(position)).is_some()
        };
        let is_removed = match transfer.peer {
            _ if transfer.is_send => false,
            _ if self.posted_on_self.extract_if(.., |other| *other == index).next().is_some() => true,
            Some(peer) => remove(&mut self.peers[peer].posted).then(|| self.peers[peer].expecting -= 1).is_some(),
            None => remove(&mut self.posted_any),
        };
        self.unfinished -= usize::from(is_removed);
        is_removed
    }

    /// The serial of a finished receive. [`ProgressEngine::put_back`](super::ProgressEngine::put_back) needs it to give
    /// the message its old place in the order.
    pub fn serial_of(&self, index: usize) -> u64 {
        self.states.get(index).map_or(0, |state| state.serial)
    }

    pub fn remove_idle_peers(&mut self) {
        self.active.retain(|&peer| {
            self.peers[peer].is_active = self.peers[peer].is_busy();
            self.peers[peer].is_active
        });
    }

    #[inline]
    pub(super) fn activate(&mut self, peer: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peers[peer].is_active, true) {
            self.active.push(peer);
        }
        &mut self.peers[peer]
    }

    #[inline]
    pub(super) fn finish(&mut self, index: usize) {
        self.unfinished -= 1;
        self.done.push(index);
    }
}

/// The peers that something is expected from.
#[inline]
pub(super) fn reading(peers: &[Peer], active: &[usize], posted_any: &VecDeque<usize>) -> impl Peers {
    let (anyone, named) = if posted_any.is_empty() { (0..0, active) } else { (0..peers.len(), &[][..]) };
    anyone.chain(named.iter().copied().filter(|&peer| peers[peer].expecting > 0))
}
