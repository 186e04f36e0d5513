//! The executor's transport on `ucx`.
//!
//! A piece is up to three messages. The head has the header and, if the body is short, the body too. A longer body
//! follows by itself. If the sender had to wait for the receiver, it ends with a confirmation. The receiver waits for
//! that, and so is still there to let UCX answer the sender. Sends may end in any order, so a confirmation is tagged
//! with its slot of the window, which is the same on both ranks.

use std::time::Duration;

use super::requester::{LockedRequester, POLL_COST, RENDEZVOUS_FROM, Request, Requester};
use super::tag::MessageKind;
use crate::coll::{Header, Piece, Stepwise, Transport, Window};
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::platform::kernels::{self, Stores};
use crate::types::error::Result;

/// The words of a header that are not padding.
const HEADER_WORDS: usize = 4;
const HEADER: usize = 8 * HEADER_WORDS;
/// The longest body that is sent in its head.
const INLINE: usize = 4096;
/// A sender waits for its receiver after this many bytes, which bounds what UCX holds for it.
const UNMATCHED_BYTES: usize = 1 << 20;
/// What each message counts towards [`UNMATCHED_BYTES`], on top of its own bytes.
const COST_OF_A_MESSAGE: usize = 2048;

/// A slot of the window, and a piece of that slot's round.
type PieceIndex = (usize, usize);
type Head = [u64; (HEADER + INLINE) / 8];

/// The requests for one piece's messages.
#[derive(Clone, Copy, Default)]
struct PieceState {
    head: Request,
    body: Request,
    confirmation: Request,
    /// For a send, whether its confirmation is yet to be sent; for a receive, whether its head is yet to be checked.
    is_due: bool,
}

/// The state of one round's sends, or of its receives.
#[derive(Default)]
struct Posted {
    heads: Vec<Head>,
    pieces: Vec<PieceState>,
}

/// The state of all sends, or of all receives.
struct Direction {
    /// There is one entry for each slot of the window.
    slots: Vec<Posted>,
    /// For each peer, the bytes since a sender last waited. Both ends count the same.
    unmatched: Vec<usize>,
}

impl Direction {
    fn new(ranks: usize) -> Self {
        let first = Posted { heads: vec![[0; _]; ranks], pieces: Vec::with_capacity(ranks) };
        Self { slots: vec![first], unmatched: vec![0; ranks] }
    }

    /// Makes room for a new round of `pieces` in a slot whose last round is done.
    #[inline]
    fn prepare(&mut self, slot: usize, pieces: usize) {
        self.slots.resize_with(self.slots.len().max(slot + 1), Posted::default);
        let posted = &mut self.slots[slot];
        posted.pieces.clear();
        if posted.heads.len() < pieces {
            posted.heads.resize(pieces, [0; _]);
        }
    }

    /// Counts `piece`, and returns the two reasons why its sender may have to wait for its receiver: whether too many
    /// bytes are unmatched, and whether the piece is long enough for UCX's rendezvous protocol.
    fn waits(&mut self, piece: &Piece) -> (bool, bool) {
        let (unmatched, is_long) = (&mut self.unmatched[piece.peer], piece.span.len >= RENDEZVOUS_FROM);
        *unmatched += piece.span.len + COST_OF_A_MESSAGE;
        let is_throttled = !is_long && *unmatched >= UNMATCHED_BYTES;
        *unmatched = if is_long || is_throttled { 0 } else { *unmatched };
        (is_throttled, is_long)
    }

    fn head(&mut self, (slot, index): PieceIndex) -> *mut u8 {
        self.slots[slot].heads.as_mut_ptr().wrapping_add(index).cast()
    }
}

pub(crate) struct Rounds {
    // This field is dropped first, so that UCX stops using the heads before they are freed.
    requester: Requester,
    outgoing: Direction,
    incoming: Direction,
    /// Whether the pieces of the next rounds are in host memory, and not in CUDA memory.
    pub(super) is_host: bool,
    awaited: Option<usize>,
}

impl Rounds {
    pub(super) fn new(requester: Requester, ranks: usize) -> Self {
        Self {
            requester,
            outgoing: Direction::new(ranks),
            incoming: Direction::new(ranks),
            is_host: true,
            awaited: None,
        }
    }

    #[inline(always)]
    fn lock(&mut self) -> Result<Exchange<'_>> {
        Ok(Exchange {
            outgoing: &mut self.outgoing,
            incoming: &mut self.incoming,
            locked: self.requester.lock()?,
            is_host: self.is_host,
        })
    }
}

impl Transport for Rounds {
    const SEGMENT: usize = 512 << 10;
    /// A long piece needs two and a half round trips, for its rendezvous and its confirmation.
    const ROUND_TRIPS: u32 = 8;

    // After an error UCX may still have the spans, until the backend abandons the round, which it does at once.
    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, window: Window<'_>) -> Result<()> {
        let (mut exchange, context, window) = (self.lock()?, waiter.context(), &window);
        // SAFETY: the caller's promise.
        unsafe {
            exchange.start(context, window)?;
            while let Some(peer) = exchange.first_missing(context, window)? {
                exchange.locked.pause(waiter, peer)?;
            }
        }
        waiter.progressed();
        Ok(())
    }
}

impl Stepwise for Rounds {
    const POLL_COST: u32 = POLL_COST;

    unsafe fn start(&mut self, context: &Context, window: &Window<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.lock()?.start(context, window) }
    }

    unsafe fn advance(&mut self, context: &Context, window: &Window<'_>) -> Result<bool> {
        let mut exchange = self.lock()?;
        exchange.locked.progress();
        // SAFETY: the caller's promise.
        let awaited = unsafe { exchange.first_missing(context, window) }?;
        drop(exchange);
        // What UCX did may have nothing to do with this call, so it does not count as progress.
        Ok(std::mem::replace(&mut self.awaited, awaited) != awaited)
    }

    fn awaited(&self) -> Option<Awaited> {
        self.awaited.map(Awaited::Rank)
    }

    fn sleep(&mut self, limit: Duration) -> Result<()> {
        self.requester.lock()?.sleep(limit)
    }

    fn abandon(&mut self) {
        self.requester.shut_down();
    }
}

/// The rounds in progress, with the worker locked. Its unsafe methods need each piece's span to be valid until the piece's
/// requests are done or the requester is shut down.
struct Exchange<'a> {
    outgoing: &'a mut Direction,
    incoming: &'a mut Direction,
    locked: LockedRequester<'a>,
    is_host: bool,
}

impl Exchange<'_> {
    fn inline_len(&self, piece: &Piece) -> usize {
        if self.is_host && piece.span.len <= INLINE { piece.span.len } else { 0 }
    }

    unsafe fn post_send(&mut self, context: &Context, index: PieceIndex, piece: &Piece) -> Result<()> {
        let (inline, (is_throttled, is_long), head) =
            (self.inline_len(piece), self.outgoing.waits(piece), self.outgoing.head(index));
        let mut state = PieceState { is_due: is_throttled || is_long, ..PieceState::default() };
        // SAFETY: the head has room for both parts, and is not moved or reused during the round.
        unsafe {
            head.copy_from_nonoverlapping(piece.header.0.as_ptr().cast(), HEADER);
            kernels::copy(head.add(HEADER), piece.span.ptr, inline, Stores::Cached);
            state.head = self.locked.send(
                context,
                (piece.peer, MessageKind::Head, 0),
                (Span { ptr: head, len: HEADER + inline }, true),
                is_throttled,
            )?;
            if piece.span.len > inline {
                state.body =
                    self.locked.send(context, (piece.peer, MessageKind::Body, 0), (piece.span, self.is_host), false)?;
            }
        }
        self.outgoing.slots[index.0].pieces.push(state);
        Ok(())
    }

    unsafe fn post_recv(&mut self, index: PieceIndex, piece: &Piece) -> Result<()> {
        let (from, (is_throttled, is_long)) = (|kind| (Some(piece.peer), kind, 0), self.incoming.waits(piece));
        let mut state = PieceState { is_due: true, ..PieceState::default() };
        // SAFETY: the span is the caller's promise, and the head is not moved or reused during the round. Any sender's
        // head fits in it, even that of another call.
        unsafe {
            state.head = self.locked.recv(
                from(MessageKind::Head),
                (Span { ptr: self.incoming.head(index), len: size_of::<Head>() }, true),
            )?;
            if piece.span.len > self.inline_len(piece) {
                state.body = self.locked.recv(from(MessageKind::Body), (piece.span, self.is_host))?;
            }
            if is_throttled || is_long {
                state.confirmation = self
                    .locked
                    .recv((Some(piece.peer), MessageKind::Confirmation, index.0 as u64), (Span::EMPTY, true))?;
            }
        }
        self.incoming.slots[index.0].pieces.push(state);
        Ok(())
    }

    fn is_sent(&mut self, context: &Context, index: PieceIndex, peer: usize) -> Result<bool> {
        let state = &mut self.outgoing.slots[index.0].pieces[index.1];
        if !(self.locked.is_done(context, peer, &mut state.head)?
            && self.locked.is_done(context, peer, &mut state.body)?)
        {
            return Ok(false);
        }
        if std::mem::take(&mut state.is_due) {
            state.confirmation = self.locked.send_empty(context, (peer, MessageKind::Confirmation, index.0 as u64))?;
        }
        self.locked.is_done(context, peer, &mut state.confirmation)
    }

    unsafe fn is_received(&mut self, context: &Context, index: PieceIndex, piece: &Piece) -> Result<bool> {
        let (inline, head) = (self.inline_len(piece), self.incoming.head(index));
        let state = &mut self.incoming.slots[index.0].pieces[index.1];
        if !self.locked.is_done(context, piece.peer, &mut state.head)? {
            return Ok(false);
        }
        if std::mem::take(&mut state.is_due) {
            let mut header = Header::default();
            // SAFETY: the head has arrived, and once it is checked, has this piece's body after it.
            unsafe {
                header.0[..HEADER_WORDS].copy_from_slice(&*head.cast::<[u64; HEADER_WORDS]>());
                piece.header.check(&header, piece.peer, context)?;
                kernels::copy(piece.span.ptr, head.add(HEADER), inline, Stores::Cached);
            }
        }
        Ok(self.locked.is_done(context, piece.peer, &mut state.body)?
            && self.locked.is_done(context, piece.peer, &mut state.confirmation)?)
    }

    #[inline]
    unsafe fn start(&mut self, context: &Context, window: &Window<'_>) -> Result<()> {
        for slot in window.new.clone() {
            let round = &window.rounds[slot];
            self.outgoing.prepare(slot, round.sends.len());
            self.incoming.prepare(slot, round.recvs.len());
            // SAFETY: the caller's promise.
            unsafe {
                (0..).zip(&round.sends).try_for_each(|(index, piece)| self.post_send(context, (slot, index), piece))?;
                (0..).zip(&round.recvs).try_for_each(|(index, piece)| self.post_recv((slot, index), piece))?;
            }
        }
        Ok(())
    }

    /// Looks at every piece of every round, and returns the peer of the first in the oldest round that is not done.
    #[inline]
    unsafe fn first_missing(&mut self, context: &Context, window: &Window<'_>) -> Result<Option<usize>> {
        let mut awaited = None;
        for slot in (window.oldest..window.rounds.len()).chain(0..window.oldest) {
            let (round, is_oldest) = (&window.rounds[slot], slot == window.oldest);
            for (index, piece) in round.recvs.iter().enumerate() {
                // SAFETY: the caller's promise.
                if !unsafe { self.is_received(context, (slot, index), piece) }? && is_oldest {
                    awaited = awaited.or(Some(piece.peer));
                }
            }
            for (index, piece) in round.sends.iter().enumerate() {
                if !self.is_sent(context, (slot, index), piece.peer)? && is_oldest {
                    awaited = awaited.or(Some(piece.peer));
                }
            }
        }
        Ok(awaited)
    }
}
