//! What the mailbox keeps for each other rank.

use std::collections::VecDeque;

use super::Part;
use super::frame::{Frame, kind};
use crate::group::context::CallProgress;

/// Eager allowance is counted in units of this many bytes.
pub(super) const CREDIT_UNIT: usize = 64;

/// What an eager message takes from its sender's allowance, until it is received.
#[inline]
pub(super) fn credit_for(bytes: usize) -> usize {
    1 + bytes.div_ceil(CREDIT_UNIT)
}

pub(super) struct Outgoing {
    /// The transfer that it is for.
    pub index: usize,
    pub frame: Frame,
    pub body: Part,
    pub written: usize,
}

impl Outgoing {
    #[inline]
    pub fn is_written(&self) -> bool {
        self.written >= self.frame.len() + self.body.span.len
    }
}

/// How far the frame that is arriving has got. It may take several batches.
#[derive(Clone, Copy, Default)]
pub(super) struct Incoming {
    pub frame: Frame,
    pub head_read: usize,
    pub body_read: usize,
    /// The receive that the body goes to. Without one it goes to [`Peer::spill`].
    pub recv: Option<usize>,
}

pub(super) struct Peer {
    pub outgoing: VecDeque<Outgoing>,
    pub incoming: Incoming,
    /// Receives from the peer that have no message yet.
    pub posted: VecDeque<usize>,
    /// Transfers that wait for a frame from the peer.
    pub expecting: usize,
    pub is_active: bool,
    /// What is left of our allowance with the peer, and what we have to give back of its allowance with us.
    pub credit: usize,
    pub owed: usize,
    pub spill: Vec<u8>,
    pub early: Early,
}

impl Peer {
    /// Whether a message comes early is down to timing, so the room for it is reserved now. It is touched only if used.
    pub fn new(allowance: usize) -> Self {
        let bytes = allowance * CREDIT_UNIT;
        Self {
            outgoing: VecDeque::with_capacity(4),
            incoming: Incoming::default(),
            posted: VecDeque::with_capacity(4),
            expecting: 0,
            is_active: false,
            credit: allowance,
            owed: 0,
            spill: Vec::with_capacity(bytes),
            early: Early { frames: VecDeque::with_capacity(allowance + 1), bodies: VecDeque::with_capacity(bytes) },
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.expecting > 0 || !self.outgoing.is_empty()
    }

    /// Of a message that is on its way to a receive.
    pub fn progress(&self) -> Option<CallProgress> {
        let Incoming { frame, body_read, recv, .. } = &self.incoming;
        let arriving = recv.map(|_| CallProgress::Message { is_send: false, done: *body_read, of: frame.body_len() });
        let leaving = self.outgoing.front().filter(|outgoing| outgoing.frame.kind == kind::DATA);
        arriving.or(leaving.map(|Outgoing { frame, body, written, .. }| CallProgress::Message {
            is_send: true,
            done: written.saturating_sub(frame.len()),
            of: body.span.len,
        }))
    }

    /// Gives back, with the frame, the allowance that we owe.
    #[inline]
    pub fn address(&mut self, index: usize, mut frame: Frame, body: Part) -> Outgoing {
        frame.credit = std::mem::take(&mut self.owed) as u16;
        Outgoing { index, frame, body, written: 0 }
    }

    #[inline]
    pub fn queue(&mut self, index: usize, frame: Frame, body: Part) {
        let outgoing = self.address(index, frame, body);
        self.outgoing.push_back(outgoing);
    }

    #[inline]
    pub fn take_credit(&mut self, frame: &Frame, allowance: usize) {
        self.credit = allowance.min(self.credit + usize::from(frame.credit));
    }
}

/// Messages and offers that came before their receive, oldest first, and the bytes of those that have any.
pub(super) struct Early {
    frames: VecDeque<Frame>,
    bodies: VecDeque<u8>,
}

impl Early {
    pub fn push(&mut self, frame: Frame, body: &[u8]) {
        self.frames.push_back(frame);
        self.bodies.extend(body);
    }

    pub fn messages(&self) -> usize {
        self.frames.len()
    }

    pub fn bytes(&self) -> usize {
        self.bodies.len()
    }

    #[inline]
    pub fn find(&self, key: u64) -> Option<(usize, Frame)> {
        self.frames.iter().copied().enumerate().find(|(_, frame)| frame.key() == key)
    }

    /// Removes the message at `position`, and hands its body, if it has one, to `write` in two parts.
    pub fn take<E>(&mut self, position: usize, mut write: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        let start: usize = self.frames.iter().take(position).map(Frame::body_len).sum();
        let len = self.frames.remove(position).map_or(0, |frame| frame.body_len());
        let (front, back) = self.bodies.as_slices();
        let in_front = front.len().saturating_sub(start).min(len);
        write(&front[start.min(front.len())..][..in_front])?;
        write(&back[start.saturating_sub(front.len())..][..len - in_front])?;
        self.bodies.drain(start..start + len);
        Ok(())
    }
}
