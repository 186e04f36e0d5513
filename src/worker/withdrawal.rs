//! Receives that the program has dropped when a message had matched them already.
//!
//! Such a message is received to its end and then put back. Until then, new receives that could match it are held, or
//! they would take a later message first.

use std::mem;

use crate::types::buffer::Buf;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// Of a transfer that has succeeded.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub peer: usize,
    pub tag: u32,
    /// See [`Channel::arrival`](crate::Channel::arrival).
    pub arrival: u64,
}

pub(super) type PutBack<'a> = dyn FnMut(Buf<'_>, Receipt) -> Result<()> + 'a;

/// Shows the message of a receive that has ended, if it got one, and then frees the buffer.
pub(super) type Unread = Box<dyn FnOnce(&mut PutBack<'_>) -> Result<()> + Send>;

/// The messages that a receive can match.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub peer: Option<usize>,
    pub key: u64,
}

impl Source {
    pub fn of(transfer: &Transfer<'_>) -> Self {
        Self { peer: transfer.peer, key: transfer.key }
    }

    fn overlaps(self, other: Self) -> bool {
        self.key == other.key && self.peer.zip(other.peer).is_none_or(|(one, another)| one == another)
    }
}

/// Transfers are known by the channel's id.
#[derive(Default)]
pub(super) struct Withdrawals {
    arriving: Vec<(usize, Source, Unread)>,
    /// With their arrival.
    ended: Vec<(u64, Unread)>,
    held: Vec<(usize, Transfer<'static>)>,
}

impl Withdrawals {
    pub fn add(&mut self, id: usize, source: Source, unread: Unread) {
        self.arriving.push((id, source, unread));
    }

    /// Gives the transfer back if it may go to the channel now.
    pub fn hold(&mut self, id: usize, transfer: Transfer<'static>) -> Option<Transfer<'static>> {
        let held = self.held.iter().map(|(_, other)| Source::of(other));
        let mut ahead = self.arriving.iter().map(|&(_, source, _)| source).chain(held);
        if transfer.is_send || !ahead.any(|other| other.overlaps(Source::of(&transfer))) {
            return Some(transfer);
        }
        self.held.push((id, transfer));
        None
    }

    pub fn is_held(&self, id: usize) -> bool {
        self.held.iter().any(|&(other, _)| other == id)
    }

    pub fn note_end(&mut self, id: usize, arrival: u64) {
        self.held.retain(|&(other, _)| other != id);
        let ended = self.arriving.extract_if(.., |&mut (other, ..)| other == id);
        self.ended.extend(ended.map(|(_, _, unread)| (arrival, unread)));
    }

    /// The receives that have ended since the last time, in the order of their messages.
    pub fn take_ended(&mut self) -> Vec<Unread> {
        self.ended.sort_by_key(|&(arrival, _)| arrival);
        self.ended.drain(..).map(|(_, unread)| unread).collect()
    }

    pub fn take_held(&mut self) -> Vec<(usize, Transfer<'static>)> {
        mem::take(&mut self.held)
    }
}
