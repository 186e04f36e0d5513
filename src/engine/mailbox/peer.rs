//! What the mailbox keeps for each other rank.

use std::collections::VecDeque;

use super::wire::Frame;
use crate::blocks::Span;

/// Eager allowance is counted in units of this many bytes.
pub(super) const CREDIT_UNIT: usize = 64;

/// What an eager message takes from its sender's allowance, until it is received.
#[inline]
pub(super) fn credit_for(bytes: usize) -> usize {
    1 + bytes.div_ceil(CREDIT_UNIT)
}

pub(super) struct Outgoing {
    pub frame: Frame,
    pub body: Span,
    pub written: usize,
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

#[derive(Default)]
pub(super) struct Peer {
    pub outgoing: VecDeque<Outgoing>,
    pub incoming: Incoming,
    /// This batch's receives from the peer that have no message yet.
    pub posted: VecDeque<usize>,
    /// This batch's transfers that wait for a frame from the peer.
    pub expecting: usize,
    pub is_active: bool,
    /// What is left of our allowance with the peer, and what we have to give back of its allowance with us.
    pub credit: usize,
    pub owed: usize,
    pub spill: Vec<u8>,
    pub early: Early,
}

impl Peer {
    #[inline]
    pub fn queue(&mut self, frame: Frame, body: Span) {
        let mut outgoing = Outgoing { frame, body, written: 0 };
        outgoing.frame.credit = std::mem::take(&mut self.owed) as u16;
        self.outgoing.push_back(outgoing);
    }
}

/// Messages and offers that came before their receive, oldest first, and the bytes of those that have any.
#[derive(Default)]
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

    /// Removes the message at `position`, and copies its body, if it has one, to the start of `into`.
    pub fn take(&mut self, position: usize, into: &mut [u8]) {
        let start: usize = self.frames.iter().take(position).map(Frame::body_len).sum();
        let len = self.frames.remove(position).map_or(0, |frame| frame.body_len());
        let (front, back) = self.bodies.as_slices();
        let in_front = front.len().saturating_sub(start).min(len);
        into[..in_front].copy_from_slice(&front[start.min(front.len())..][..in_front]);
        into[in_front..len].copy_from_slice(&back[start.saturating_sub(front.len())..][..len - in_front]);
        self.bodies.drain(start..start + len);
    }
}
