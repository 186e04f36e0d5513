//! Sends and receives with tags, over any [`Wire`].
//!
//! A small message is sent at once, within an allowance that bounds what a receiver may have to hold. Any other stays
//! with its sender until it is asked for. So whatever arrives can always be taken in, and no tag blocks another.

mod access;
mod courier;
#[cfg(all(test, feature = "tcp"))]
mod fuzz;
mod peer;
mod returned;
mod wire;

use std::collections::VecDeque;

pub(crate) use self::access::{Access, HostAccess, Part};
pub(crate) use self::courier::Courier;
use self::peer::{CREDIT_UNIT, Peer};
use self::returned::Returned;
pub(crate) use self::wire::{Peers, Wire};
use crate::group::context::Context;
use crate::group::context::{CallProgress, Waiter};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// The most that a rank holds of messages that it has not asked for: from all peers, and from one.
const EARLY_BYTES: usize = 8 << 20;
const EARLY_BYTES_EACH: usize = 1 << 20;

/// Of one unfinished transfer.
#[derive(Clone, Copy, Default)]
struct Standing {
    /// Half way through an offer, the rank that has to answer.
    answer_due: Option<usize>,
    /// Which of two receives came first.
    serial: u64,
}

/// Transfers are known by their index in a list that the caller keeps.
pub(crate) struct Mailbox<W> {
    pub wire: W,
    peers: Vec<Peer>,
    /// Each peer's whole allowance, in credit units.
    allowance: usize,
    /// The peers that unfinished transfers have business with, and perhaps a few more.
    active: Vec<usize>,
    /// Receives from any rank that have no message yet.
    posted_any: VecDeque<usize>,
    /// Transfers between this rank and itself that have no partner yet.
    posted_on_self: Vec<usize>,
    /// Oldest first. They come before any other message of their peer and tag.
    returned: Vec<Returned>,
    standings: Vec<Standing>,
    serial: u64,
    unfinished: usize,
    /// The transfers that have finished, for the caller to take.
    pub done: Vec<usize>,
    senders: Vec<usize>,
    /// Where the search for an early message from any rank starts, so that no rank is starved.
    next_any: usize,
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

    /// Completes all of `transfers`.
    ///
    /// # Safety
    /// As for [`Courier::post`], with no other transfer unfinished.
    pub unsafe fn run(
        &mut self,
        access: &mut impl Access,
        context: &Context,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        self.wire.begin(transfers);
        self.wire.monopolise(transfers.first().is_some_and(|first| first.region.place.is_host()));
        // SAFETY: the caller's promise.
        let result = unsafe { self.complete(access, context, transfers) };
        self.wire.monopolise(false);
        result
    }

    #[inline(always)]
    unsafe fn complete(
        &mut self,
        access: &mut impl Access,
        context: &Context,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        let (count, waiter) = (transfers.len(), &mut context.waiter());
        let mut courier = Courier { mailbox: self, access, waiter, transfers };
        // Sends first, so that they are on their way while early messages are copied.
        for sends in [true, false] {
            for index in 0..count {
                if courier.transfers[index].is_send == sends {
                    // SAFETY: the caller's promise.
                    unsafe { courier.post(index) }?;
                }
            }
        }
        while !courier.mailbox.is_idle() {
            if courier.advance()? {
                courier.waiter.progressed();
            } else {
                courier.mailbox.pause(courier.waiter, Self::first_needed)?;
            }
        }
        self.done.clear();
        self.active.drain(..).for_each(|peer| self.peers[peer].is_active = false);
        self.wire.finish(context)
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

    /// For a receive that has finished: what [`Courier::put_back`] needs to give its message the place that it had.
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
    fn activate(&mut self, peer: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peers[peer].is_active, true) {
            self.active.push(peer);
        }
        &mut self.peers[peer]
    }

    #[inline]
    fn finish(&mut self, index: usize) {
        self.unfinished -= 1;
        self.done.push(index);
    }
}

/// The peers that something is expected from.
#[inline]
fn reading(peers: &[Peer], active: &[usize], posted_any: &VecDeque<usize>) -> impl Peers {
    let (anyone, named) = if posted_any.is_empty() { (0..0, active) } else { (0..peers.len(), &[][..]) };
    anyone.chain(named.iter().copied().filter(|&peer| peers[peer].expecting > 0))
}
