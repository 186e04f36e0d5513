//! The state of a mailbox: its unfinished transfers and its queues, and how to wait on them.

use super::peer::{CREDIT_UNIT, Peer};
use super::queue::{Entry, MatchQueue};
use super::requeued::RequeuedMessages;
use super::unexpected::Unexpected;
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
    pub(super) posted_any: MatchQueue,
    /// Receives from this rank itself, and sends to it, that have no partner yet.
    pub(super) recvs_from_self: MatchQueue,
    pub(super) sends_to_self: MatchQueue,
    pub(super) unexpected: Unexpected,
    pub(super) requeued: RequeuedMessages,
    pub(super) states: Vec<TransferState>,
    /// Each transfer's entry in the queue that it waits in.
    pub(super) entries: Vec<Entry>,
    pub(super) serial: u64,
    pub(super) unfinished: usize,
    /// The transfers that have finished, for the caller to take.
    pub done: Vec<usize>,
    /// Room for the result of [`Wire::senders`], so that a poll allocates nothing.
    pub(super) senders: Vec<usize>,
}

impl<W: Wire> Mailbox<W> {
    pub fn new(wire: W, ranks: usize) -> Self {
        let max_credits = (UNEXPECTED_BYTES / ranks).min(UNEXPECTED_BYTES_PER_PEER) / CREDIT_UNIT;
        Self {
            wire,
            peers: (0..ranks).map(|_| Peer::new(max_credits)).collect(),
            max_credits,
            active: Vec::with_capacity(ranks),
            posted_any: MatchQueue::EMPTY,
            recvs_from_self: MatchQueue::EMPTY,
            sends_to_self: MatchQueue::EMPTY,
            unexpected: Unexpected::new(ranks, max_credits),
            requeued: RequeuedMessages::default(),
            states: Vec::new(),
            entries: Vec::new(),
            serial: 0,
            unfinished: 0,
            done: Vec::new(),
            senders: Vec::with_capacity(ranks),
        }
    }

    /// Makes room for a list of `transfers` transfers.
    #[inline]
    pub(super) fn reserve(&mut self, transfers: usize) {
        if self.states.len() < transfers {
            self.states.resize(transfers, TransferState::default());
            self.entries.resize(transfers, Entry::default());
            self.done.reserve(transfers);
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

    /// Takes back a receive that has no message yet. Returns whether it did. `rank` is our own.
    pub fn cancel(&mut self, index: usize, transfer: &Transfer<'_>, rank: usize) -> bool {
        if transfer.is_send || !self.entries.get(index).is_some_and(Entry::is_queued) {
            return false;
        }
        let queue = match transfer.peer {
            Some(peer) if peer == rank => &mut self.recvs_from_self,
            Some(peer) => {
                self.peers[peer].expecting -= 1;
                &mut self.peers[peer].posted
            }
            None => &mut self.posted_any,
        };
        queue.remove(&mut self.entries, index);
        self.unfinished -= 1;
        true
    }

    /// Removes the earliest receive that a message with `key` from `peer` matches, and returns it.
    #[inline(always)]
    pub(super) fn take_recv(&mut self, peer: usize, key: u64) -> Option<usize> {
        let Self { peers, posted_any, entries, states, .. } = self;
        let state = &mut peers[peer];
        match (state.posted.find(entries, key), posted_any.find(entries, key)) {
            (Some(named), any) if any.is_none_or(|any| states[named].serial < states[any].serial) => {
                state.posted.remove(entries, named);
                state.expecting -= 1;
                Some(named)
            }
            (_, any) => any.inspect(|&any| posted_any.remove(entries, any)),
        }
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
pub(super) fn reading(peers: &[Peer], active: &[usize], posted_any: &MatchQueue) -> impl Peers {
    let (anyone, named) = if posted_any.is_empty() { (0..0, active) } else { (0..peers.len(), &[][..]) };
    anyone.chain(named.iter().copied().filter(|&peer| peers[peer].expecting > 0))
}
