//! Messages whose receive the program dropped after they had matched it. They go to the next receive that matches.

use std::collections::BTreeMap;

use super::frame::{Frame, kind};
use super::{Access, Part};
use crate::platform::memory;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct Requeued {
    pub from: usize,
    pub frame: Frame,
    /// The serial of the first receive that took the message. For one peer and tag, serials follow the order of
    /// sending.
    pub serial: u64,
    pub body: Vec<u8>,
}

impl Requeued {
    /// # Safety
    /// The buffer of `send` must be in memory that `access` reaches.
    pub unsafe fn copy_of(access: &mut impl Access, send: &Transfer<'_>, from: usize, serial: u64) -> Result<Self> {
        let whole = Part::from(send.region);
        let mut body = memory::with_capacity(whole.span.len, "the message of a dropped receive")?;
        while body.len() < whole.span.len {
            // SAFETY: the caller's promise.
            body.extend_from_slice(unsafe { access.readable(whole, body.len()) }?);
        }
        Ok(Self { from, frame: Frame::describing(kind::EAGER, send), serial, body })
    }
}

/// A message's place in the order: its serial, and then a count that tells equal serials apart.
type Order = (u64, u64);
const FIRST: Order = (0, 0);
const LAST: Order = (u64::MAX, u64::MAX);

/// The messages that were put back. They come before any other message of their peer and tag.
#[derive(Default)]
pub(super) struct RequeuedMessages {
    /// The messages, by key and sender.
    messages: BTreeMap<(u64, usize, Order), Requeued>,
    /// The senders of the messages that a receive from any rank may take, by key.
    senders: BTreeMap<(u64, Order), usize>,
    inserted: u64,
}

impl RequeuedMessages {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// `rank` is our own, whose messages no receive from any rank takes.
    pub fn insert(&mut self, message: Requeued, rank: usize) {
        self.inserted += 1;
        let (key, order) = (message.frame.key(), (message.serial, self.inserted));
        if message.from != rank {
            self.senders.insert((key, order), message.from);
        }
        self.messages.insert((key, message.from, order), message);
    }

    pub fn contains(&self, from: usize, key: u64) -> bool {
        self.oldest(Some(from), key).is_some()
    }

    /// Removes the oldest message with `key` from `peer`, or from any other rank if that is `None`.
    pub fn take(&mut self, peer: Option<usize>, key: u64) -> Option<Requeued> {
        let (from, order) = self.oldest(peer, key)?;
        self.senders.remove(&(key, order));
        self.messages.remove(&(key, from, order))
    }

    fn oldest(&self, peer: Option<usize>, key: u64) -> Option<(usize, Order)> {
        match peer {
            Some(from) => self
                .messages
                .range((key, from, FIRST)..=(key, from, LAST))
                .next()
                .map(|(&(.., order), _)| (from, order)),
            None => self.senders.range((key, FIRST)..=(key, LAST)).next().map(|(&(_, order), &from)| (from, order)),
        }
    }
}
