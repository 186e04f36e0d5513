//! Receives that the program has dropped when a message had matched them already.
//!
//! Such a message is received to its end and then put back. Until then, new receives that could match it are held, or
//! they would take a later message first.

use std::mem;

use crate::types::buffer::Buf;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// The peer, tag and order of a transfer that has succeeded.
#[derive(Clone, Copy)]
pub(super) struct Completion {
    pub peer: usize,
    pub tag: u32,
    /// See [`Channel::arrival`](crate::Channel::arrival).
    pub arrival: u64,
}

pub(super) type PutBack<'a> = dyn FnMut(Buf<'_>, Completion) -> Result<()> + 'a;

/// Passes the message of a dropped receive that has ended, if it got one, to a [`PutBack`], and then frees the buffer.
pub(super) type TakeMessage = Box<dyn FnOnce(&mut PutBack<'_>) -> Result<()> + Send>;

/// The peer and key by which a receive matches messages. A peer of `None` is any rank.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub peer: Option<usize>,
    pub key: u64,
}

impl Envelope {
    pub fn of(transfer: &Transfer<'_>) -> Self {
        Self { peer: transfer.peer, key: transfer.key }
    }

    /// Whether one message could match both.
    fn overlaps(self, other: Self) -> bool {
        self.key == other.key && self.peer.zip(other.peer).is_none_or(|(one, another)| one == another)
    }
}

/// The dropped receives whose messages have yet to be put back, and the new receives that are held for them. Transfers
/// are known by their id in the channel.
#[derive(Default)]
pub(super) struct DroppedRecvs {
    /// The dropped receives that are still receiving.
    arriving: Vec<(usize, Envelope, TakeMessage)>,
    /// The dropped receives that have ended, each with the [`arrival`](Completion::arrival) of its message.
    ended: Vec<(u64, TakeMessage)>,
    held: Vec<(usize, Transfer<'static>)>,
}

impl DroppedRecvs {
    pub fn add(&mut self, id: usize, envelope: Envelope, take_message: TakeMessage) {
        self.arriving.push((id, envelope, take_message));
    }

    /// Holds a receive that could match the same message as a dropped or held one. Returns any other transfer, which
    /// may go to the channel at once.
    pub fn hold(&mut self, id: usize, transfer: Transfer<'static>) -> Option<Transfer<'static>> {
        let held = self.held.iter().map(|(_, other)| Envelope::of(other));
        let mut ahead = self.arriving.iter().map(|&(_, envelope, _)| envelope).chain(held);
        if transfer.is_send || !ahead.any(|other| other.overlaps(Envelope::of(&transfer))) {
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
        self.ended.extend(ended.map(|(_, _, take_message)| (arrival, take_message)));
    }

    /// Takes the dropped receives that have ended, in the order of their messages.
    pub fn take_ended(&mut self) -> Vec<TakeMessage> {
        self.ended.sort_by_key(|&(arrival, _)| arrival);
        self.ended.drain(..).map(|(_, take_message)| take_message).collect()
    }

    pub fn take_held(&mut self) -> Vec<(usize, Transfer<'static>)> {
        mem::take(&mut self.held)
    }
}
