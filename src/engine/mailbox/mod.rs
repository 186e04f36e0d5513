//! Sends and receives with tags, over any [`Wire`].
//!
//! A small message is sent at once, within an allowance that bounds what a receiver may have to hold. Any other stays
//! with its sender until it is asked for. So whatever arrives can always be taken in, and no tag blocks another.

mod access;
mod batch;
mod peer;
mod wire;

use std::collections::VecDeque;

pub(crate) use self::access::{Access, HostAccess};
use self::batch::Batch;
use self::peer::{CREDIT_UNIT, Peer};
pub(crate) use self::wire::Wire;
use crate::error::Result;
use crate::group::Group;
use crate::transfer::Transfer;

/// The most that a rank holds of messages that it has not asked for: from all peers, and from one.
const EARLY_BYTES: usize = 8 << 20;
const EARLY_BYTES_EACH: usize = 1 << 20;

pub(crate) struct Mailbox {
    peers: Vec<Peer>,
    /// Each peer's whole allowance, in credit units.
    allowance: usize,
    /// The peers that this batch has business with.
    active: Vec<usize>,
    /// This batch's receives from any rank that have no message yet.
    posted_any: VecDeque<usize>,
    /// For each transfer that is half way through an offer, the rank that has to answer.
    answer_due: Vec<Option<usize>>,
    unfinished: usize,
    senders: Vec<usize>,
    /// Where the search for an early message from any rank starts, so that no rank is starved.
    next_any: usize,
}

impl Mailbox {
    pub fn new(ranks: usize) -> Self {
        let allowance = (EARLY_BYTES / ranks).min(EARLY_BYTES_EACH) / CREDIT_UNIT;
        Self {
            peers: (0..ranks).map(|_| Peer::new(allowance)).collect(),
            allowance,
            active: Vec::with_capacity(ranks),
            posted_any: VecDeque::new(),
            answer_due: Vec::new(),
            unfinished: 0,
            senders: Vec::with_capacity(ranks),
            next_any: 0,
        }
    }

    /// Completes all of `transfers`.
    ///
    /// # Safety
    /// They must have been validated, and be in the memory that `access` is for. After an error the mailbox must not be used again.
    pub unsafe fn run(
        &mut self,
        wire: &mut impl Wire,
        access: &mut impl Access,
        group: &Group,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        self.unfinished = transfers.len();
        self.answer_due.clear();
        self.answer_due.resize(transfers.len(), None);
        Batch { mailbox: self, wire, access, group, waiter: group.waiter(), transfers }.run()?;
        self.active.drain(..).for_each(|peer| self.peers[peer].is_active = false);
        Ok(())
    }

    #[inline]
    fn activate(&mut self, peer: usize) -> &mut Peer {
        if !std::mem::replace(&mut self.peers[peer].is_active, true) {
            self.active.push(peer);
        }
        &mut self.peers[peer]
    }

    fn reading(&self) -> impl Iterator<Item = usize> {
        let (anyone, named) =
            if self.posted_any.is_empty() { (0..0, &*self.active) } else { (0..self.peers.len(), &[][..]) };
        anyone.chain(named.iter().copied().filter(|&peer| self.peers[peer].expecting > 0))
    }

    fn writing(&self) -> impl Iterator<Item = usize> {
        self.active.iter().copied().filter(|&peer| !self.peers[peer].outgoing.is_empty())
    }
}
