//! Receives that the program has dropped when a message had matched them already.
//!
//! Such a message is received to its end and then put back. Until then, new receives that could match it are held, or
//! they would take a later message first.

use std::collections::{BTreeMap, BTreeSet, HashMap};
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
    /// The number of elements, if the channel tells.
    pub count: Option<usize>,
}

pub(super) type PutBack<'a> = dyn FnMut(Buf<'_>, Completion) -> Result<()> + 'a;

/// Passes the message of a dropped receive that has ended, if it got one, to a [`PutBack`], and then frees the buffer.
pub(super) type TakeMessage = Box<dyn FnOnce(&mut PutBack<'_>) -> Result<()> + Send>;

/// The key and peer by which a receive matches messages. A peer of `None` is any rank.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Envelope {
    pub key: u64,
    pub peer: Option<usize>,
}

impl Envelope {
    /// All envelopes that have `key`, in their sorted order.
    fn all_with(key: u64) -> std::ops::RangeInclusive<Self> {
        Self { key, peer: None }..=Self { key, peer: Some(usize::MAX) }
    }
}

/// The receives with one envelope that later ones have to wait for.
#[derive(Default)]
struct Backlog {
    /// How many dropped receives are still receiving.
    arriving: usize,
    /// The held receives and their ids, by serial.
    held: BTreeMap<u64, (usize, Transfer<'static>)>,
}

impl Backlog {
    fn is_ahead_of(&self, serial: u64) -> bool {
        self.arriving > 0 || self.held.first_key_value().is_some_and(|(&first, _)| first < serial)
    }
}

/// The dropped receives whose messages have yet to be put back, and the new receives that are held for them. Transfers
/// are known by their id in the channel.
#[derive(Default)]
pub(super) struct DroppedRecvs {
    /// The dropped receives that are still receiving, by id.
    arriving: HashMap<usize, (Envelope, TakeMessage)>,
    /// The dropped receives that have ended, each with the [`arrival`](Completion::arrival) of its message.
    ended: Vec<(u64, TakeMessage)>,
    /// The keys of the dropped receives that have ended since held ones were last released.
    ended_keys: BTreeSet<u64>,
    /// The envelope and serial of each held receive, by id.
    held: HashMap<usize, (Envelope, u64)>,
    /// None of these is empty.
    backlogs: BTreeMap<Envelope, Backlog>,
    last_serial: u64,
}

impl DroppedRecvs {
    pub fn add(&mut self, id: usize, envelope: Envelope, take_message: TakeMessage) {
        self.arriving.insert(id, (envelope, take_message));
        self.backlogs.entry(envelope).or_default().arriving += 1;
    }

    /// Holds a receive that could match the same message as a dropped or held one. Returns any other transfer, which
    /// may go to the channel at once.
    pub fn hold(&mut self, id: usize, transfer: Transfer<'static>) -> Option<Transfer<'static>> {
        let (envelope, serial) = (Envelope { key: transfer.key, peer: transfer.peer }, self.last_serial + 1);
        if transfer.is_send || !self.must_wait(envelope, serial) {
            return Some(transfer);
        }
        self.last_serial = serial;
        self.held.insert(id, (envelope, serial));
        self.backlogs.entry(envelope).or_default().held.insert(serial, (id, transfer));
        None
    }

    /// Whether a dropped receive, or a held one before `serial`, could match the same message as `envelope`.
    fn must_wait(&self, envelope: Envelope, serial: u64) -> bool {
        let is_ahead = |envelope| self.backlogs.get(&envelope).is_some_and(|backlog| backlog.is_ahead_of(serial));
        match envelope.peer {
            Some(_) => is_ahead(envelope) || is_ahead(Envelope { peer: None, ..envelope }),
            None => self.backlogs.range(Envelope::all_with(envelope.key)).any(|(_, other)| other.is_ahead_of(serial)),
        }
    }

    pub fn is_held(&self, id: usize) -> bool {
        self.held.contains_key(&id)
    }

    pub fn note_end(&mut self, id: usize, arrival: u64) {
        if self.backlogs.is_empty() {
            return;
        }
        self.remove_held(id);
        if let Some((envelope, take_message)) = self.arriving.remove(&id) {
            self.shorten(envelope, |backlog| backlog.arriving -= 1);
            self.ended.push((arrival, take_message));
            self.ended_keys.insert(envelope.key);
        }
    }

    fn remove_held(&mut self, id: usize) -> Option<(usize, Transfer<'static>)> {
        let (envelope, serial) = self.held.remove(&id)?;
        self.shorten(envelope, |backlog| backlog.held.remove(&serial))
    }

    /// Applies `change` to a backlog, and removes the backlog if that leaves it empty.
    fn shorten<T>(&mut self, envelope: Envelope, change: impl FnOnce(&mut Backlog) -> T) -> T {
        let backlog = self.backlogs.entry(envelope).or_default();
        let result = change(backlog);
        if backlog.arriving == 0 && backlog.held.is_empty() {
            self.backlogs.remove(&envelope);
        }
        result
    }

    /// Takes the dropped receives that have ended, in the order of their messages.
    pub fn take_ended(&mut self) -> Vec<TakeMessage> {
        self.ended.sort_by_key(|&(arrival, _)| arrival);
        self.ended.drain(..).map(|(_, take_message)| take_message).collect()
    }

    /// Takes the held receives that no longer have to wait, in the order in which they must start.
    pub fn take_released(&mut self) -> Vec<(usize, Transfer<'static>)> {
        let mut released = Vec::new();
        for key in mem::take(&mut self.ended_keys) {
            // Only the first of each backlog is looked at, so receives that stay held cost nothing.
            let mut firsts: BTreeMap<_, _> =
                self.backlogs.range(Envelope::all_with(key)).filter_map(|(&other, _)| self.first_held(other)).collect();
            while let Some((serial, (id, envelope))) = firsts.pop_first() {
                if !self.must_wait(envelope, serial) {
                    released.extend(self.remove_held(id));
                    firsts.extend(self.first_held(envelope));
                }
            }
        }
        released
    }

    /// The serial, id and envelope of the first held receive with `envelope`.
    fn first_held(&self, envelope: Envelope) -> Option<(u64, (usize, Envelope))> {
        let (&serial, &(id, _)) = self.backlogs.get(&envelope)?.held.first_key_value()?;
        Some((serial, (id, envelope)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::BufMut;

    /// Whether one message could match both.
    fn overlap(one: Envelope, other: Envelope) -> bool {
        one.key == other.key && one.peer.zip(other.peer).is_none_or(|(one, other)| one == other)
    }

    proptest! {
        /// The model keeps two plain lists, and after each end it holds all its receives afresh.
        #[test]
        fn receives_are_held_and_released_as_in_a_model(
            steps in prop::collection::vec((0..5, prop::option::of(0..3usize), 0..2u32, 0..64usize), 0..80),
        ) {
            let mut dropped = DroppedRecvs::default();
            let [mut arriving, mut held]: [Vec<(usize, Envelope)>; 2] = Default::default();
            let must_wait = |lists: [&Vec<(usize, Envelope)>; 2], envelope| {
                lists.into_iter().flatten().any(|&(_, other)| overlap(other, envelope))
            };
            for (id, (action, peer, tag, pick)) in steps.into_iter().enumerate() {
                let envelope = Envelope { key: tag.into(), peer };
                match action {
                    0 => {
                        dropped.add(id, envelope, Box::new(|_| Ok(())));
                        arriving.push((id, envelope));
                    }
                    1 if !held.is_empty() => dropped.note_end(held.remove(pick % held.len()).0, 0),
                    2 if !arriving.is_empty() => {
                        let (ended, Envelope { key, .. }) = arriving.remove(pick % arriving.len());
                        dropped.note_end(ended, 0);
                        prop_assert_eq!(dropped.take_ended().len(), 1);
                        let mut expected = Vec::new();
                        for (id, envelope) in mem::take(&mut held) {
                            match envelope.key != key || must_wait([&arriving, &held], envelope) {
                                true => held.push((id, envelope)),
                                false => expected.push(id),
                            }
                        }
                        let released: Vec<_> = dropped.take_released().into_iter().map(|(id, _)| id).collect();
                        prop_assert_eq!(released, expected);
                    }
                    _ => {
                        let mut recv = Transfer::recv_any(BufMut::new::<u8>(&mut [])).tag(tag);
                        recv.peer = peer;
                        let is_held = must_wait([&arriving, &held], envelope);
                        prop_assert_eq!(dropped.hold(id, recv).is_none(), is_held);
                        held.extend(is_held.then_some((id, envelope)));
                    }
                }
                prop_assert!(!arriving.is_empty() || dropped.backlogs.is_empty(), "a receive is held for nothing");
            }
        }
    }
}
