//! The state of a mailbox: its unfinished transfers and its queues, and how to wait on them.

use std::collections::VecDeque;

use super::peer::{CREDIT_UNIT, Peer};
use super::returned::Returned;
use super::wire::{Peers, Wire};
use crate::group::context::{CallProgress, Waiter};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// The most that a rank holds of messages that it has not asked for: from all peers, and from one.
const EARLY_BYTES: usize = 8 << 20;
const EARLY_BYTES_EACH: usize = 1 << 20;

/// Of one unfinished transfer.
#[derive(Clone, Copy, Default)]
pub(super) struct Standing {
    /// Half way through an offer, the rank that has to answer.
    pub answer_due: Option<usize>,
    /// Which of two receives came first.
    pub serial: u64,
}

/// Transfers are known by their index in a list that the caller keeps.
pub(crate) struct Mailbox<W> {
    pub wire: W,
    pub(super) peers: Vec<Peer>,
    /// Each peer's whole allowance, in credit units.
    pub(super) allowance: usize,
    /// The peers that unfinished transfers have business with, and perhaps a few more.
    pub(super) active: Vec<usize>,
    /// Receives from any rank that have no message yet.
    pub(super) posted_any: VecDeque<usize>,
    /// Transfers between this rank and itself that have no partner yet.
    pub(super) posted_on_self: Vec<usize>,
    /// Oldest first. They come before any other message of their peer and tag.
    pub(super) returned: Vec<Returned>,
    pub(super) standings: Vec<Standing>,
    pub(super) serial: u64,
    pub(super) unfinished: usize,
    /// The transfers that have finished, for the caller to take.
    pub done: Vec<usize>,
    pub(super) senders: Vec<usize>,
    /// Where the search for an early message from any rank starts, so that no rank is starved.
    pub(super) next_any: usize,
}

impl<W: Wire> Mailbox<W> {
    pub fn new(wire: W, ranks: usize) -> Self {
        let allowance = (EARLY_BYTES / ranks).min(EARLY_BYTES_EACH) / CREDIT_UNIT;
        Self {
            wire,
            peers: (0..ranks).map(|_| Peer::new(allowance)).collect(),
            allowance,
            active: Vec::with_capacity(ranks),
            posted_any: VecDeque::new(),
            posted_on_self: Vec::new(),
            returned: Vec::new(),
            standings: Vec::new(),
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
        self.wire.monopolise(false);
        let needed = needed(self);
        // A collective counts its own segments.
        if !matches!(waiter.progress, CallProgress::Segments { .. }) {
            waiter.progress = needed.and_then(|peer| self.peers[peer].progress()).unwrap_or_default();
        }
        waiter
            .pause(|| self.wire.awaited(needed), W::POLL_COST)
            .map(|limit| limit.map_or((), |limit| self.sleep(limit)))
    }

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

    /// For a receive that has finished: what [`Courier::put_back`](super::Courier::put_back) needs to give its message the place that it had.
    pub fn serial_of(&self, index: usize) -> u64 {
        self.standings.get(index).map_or(0, |standing| standing.serial)
    }

    pub fn forget_quiet_peers(&mut self) {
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
