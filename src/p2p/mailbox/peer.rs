//! What the mailbox keeps for each other rank.

use std::collections::VecDeque;

use super::Part;
use super::frame::{Frame, kind};
use super::queue::MatchQueue;
use crate::group::context::CallProgress;

/// One eager credit stands for this many bytes.
pub(super) const CREDIT_UNIT: usize = 64;

/// The credits that an eager message costs its sender. They are given back after it has been received.
#[inline]
pub(super) fn credits_for(bytes: usize) -> usize {
    1 + bytes.div_ceil(CREDIT_UNIT)
}

/// A frame that is being written to a peer, or waits to be.
pub(super) struct Outgoing {
    /// The index of the transfer that the frame belongs to.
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

/// How much of a peer's current frame has been read. One frame may arrive over several batches.
#[derive(Clone, Copy, Default)]
pub(super) struct Incoming {
    pub frame: Frame,
    pub head_read: usize,
    pub body_read: usize,
    /// The receive that the body goes to. Without one it goes to [`Peer::unexpected_body`].
    pub recv: Option<usize>,
}

pub(super) struct Peer {
    pub outgoing: VecDeque<Outgoing>,
    pub incoming: Incoming,
    /// Receives from the peer that have no message yet.
    pub posted: MatchQueue,
    /// The number of transfers that wait for a frame from the peer.
    pub expecting: usize,
    /// Whether the peer is in the mailbox's list of active peers.
    pub is_active: bool,
    /// The credits that we have left for eager messages to the peer.
    pub credits: usize,
    /// The credits for the peer's messages that we have received, which go back with our next frame.
    pub credits_to_return: usize,
    /// The body of the arriving message, if no receive had been posted for it.
    pub unexpected_body: Vec<u8>,
}

impl Peer {
    /// Whether a message is unexpected is down to timing, so the room for its body is reserved here. Its pages are
    /// touched only if they are used.
    pub fn new(max_credits: usize) -> Self {
        Self {
            outgoing: VecDeque::with_capacity(4),
            incoming: Incoming::default(),
            posted: MatchQueue::EMPTY,
            expecting: 0,
            is_active: false,
            credits: max_credits,
            credits_to_return: 0,
            unexpected_body: Vec::with_capacity(max_credits * CREDIT_UNIT),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.expecting > 0 || !self.outgoing.is_empty()
    }

    /// The progress of a matched message that is being read from the peer or written to it, if there is one.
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

    /// Makes `frame` ready to be written, and returns the peer's credits in it.
    #[inline]
    pub fn prepare(&mut self, index: usize, mut frame: Frame, body: Part) -> Outgoing {
        frame.credits = std::mem::take(&mut self.credits_to_return) as u16;
        Outgoing { index, frame, body, written: 0 }
    }

    #[inline]
    pub fn queue(&mut self, index: usize, frame: Frame, body: Part) {
        let outgoing = self.prepare(index, frame, body);
        self.outgoing.push_back(outgoing);
    }

    /// Adds the credits that the peer has returned in `frame`.
    #[inline]
    pub fn regain_credits(&mut self, frame: &Frame, max_credits: usize) {
        self.credits = max_credits.min(self.credits + usize::from(frame.credits));
    }
}
