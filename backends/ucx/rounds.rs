//! The executor's transport. A piece is a head, which has a short body in it; a long body; and, if its sender had to
//! wait for the receiver, a confirmation. The receiver is then still there to let UCX answer.

use std::time::Duration;

use super::net::{Held, Net, POLL_COST, RENDEZVOUS_FROM, Request};
use super::tag::Kind;
use crate::coll::{Header, Piece, Stepwise, Transport};
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::platform::kernels::{self, Stores};
use crate::types::error::Result;

/// The words of a header that are not padding.
const HEADER_WORDS: usize = 4;
const HEADER: usize = 8 * HEADER_WORDS;
const INLINE: usize = 4096;
/// A sender waits for its receiver after this many bytes, which bounds what UCX holds for it.
const UNMATCHED_BYTES: usize = 1 << 20;
const COST_OF_A_MESSAGE: usize = 2048;

type Head = [u64; (HEADER + INLINE) / 8];

#[derive(Clone, Copy, Default)]
struct Progress {
    head: Request,
    body: Request,
    confirmation: Request,
    /// For a send, whether its confirmation is yet to be sent; for a receive, whether its head is yet to be checked.
    is_due: bool,
}

/// One direction's state.
struct Side {
    heads: Vec<Head>,
    progress: Vec<Progress>,
    /// For each peer, the bytes since a sender last waited. Both ends count the same.
    unmatched: Vec<usize>,
}

impl Side {
    fn new(ranks: usize) -> Self {
        Self { heads: vec![[0; _]; ranks], progress: Vec::with_capacity(ranks), unmatched: vec![0; ranks] }
    }

    fn prepare(&mut self, pieces: usize) {
        self.progress.clear();
        self.heads.resize(self.heads.len().max(pieces), [0; _]);
    }

    /// Whether the piece's sender has to wait for its receiver: as a pause, or anyway because of its size.
    fn waits(&mut self, piece: &Piece) -> (bool, bool) {
        let (unmatched, is_long) = (&mut self.unmatched[piece.peer], piece.span.len >= RENDEZVOUS_FROM);
        *unmatched += piece.span.len + COST_OF_A_MESSAGE;
        let pauses = !is_long && *unmatched >= UNMATCHED_BYTES;
        *unmatched = if is_long || pauses { 0 } else { *unmatched };
        (pauses, is_long)
    }

    fn head(&mut self, index: usize) -> *mut u8 {
        self.heads.as_mut_ptr().wrapping_add(index).cast()
    }
}

pub(crate) struct Rounds {
    // First, so that UCX lets go of the heads before they are freed.
    net: Net,
    outgoing: Side,
    incoming: Side,
    /// Where the pieces of the next rounds are.
    pub(super) is_host: bool,
    awaited: Option<usize>,
}

impl Rounds {
    pub(super) fn new(net: Net, ranks: usize) -> Self {
        Self { net, outgoing: Side::new(ranks), incoming: Side::new(ranks), is_host: true, awaited: None }
    }

    #[inline(always)]
    fn hold(&mut self) -> Result<Exchange<'_>> {
        Ok(Exchange {
            outgoing: &mut self.outgoing,
            incoming: &mut self.incoming,
            net: self.net.hold()?,
            is_host: self.is_host,
        })
    }
}

impl Transport for Rounds {
    const SEGMENT: usize = 512 << 10;

    // After an error UCX may still have the spans, until the backend abandons the round, which it does at once.
    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        let (mut exchange, context) = (self.hold()?, waiter.context());
        // SAFETY: the caller's promise.
        unsafe {
            exchange.start(context, sends, recvs)?;
            while let Some(peer) = exchange.first_missing(context, sends, recvs)? {
                exchange.net.pause(waiter, peer)?;
            }
        }
        waiter.progressed();
        Ok(())
    }
}

impl Stepwise for Rounds {
    const POLL_COST: u32 = POLL_COST;

    unsafe fn start(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.hold()?.start(context, sends, recvs) }
    }

    unsafe fn advance(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<bool> {
        let mut exchange = self.hold()?;
        exchange.net.progress();
        // SAFETY: the caller's promise.
        let awaited = unsafe { exchange.first_missing(context, sends, recvs) }?;
        drop(exchange);
        // What UCX did may have nothing to do with this call, so it does not count as progress.
        Ok(std::mem::replace(&mut self.awaited, awaited) != awaited)
    }

    fn awaited(&self) -> Option<Awaited> {
        self.awaited.map(Awaited::Rank)
    }

    fn sleep(&mut self, limit: Duration) -> Result<()> {
        self.net.hold()?.sleep(limit)
    }

    fn abandon(&mut self) {
        self.net.shut_down();
    }
}

/// Its unsafe methods need the piece's span to be valid until its requests are done or the net is shut down.
struct Exchange<'a> {
    outgoing: &'a mut Side,
    incoming: &'a mut Side,
    net: Held<'a>,
    is_host: bool,
}

impl Exchange<'_> {
    fn inline_len(&self, piece: &Piece) -> usize {
        if self.is_host && piece.span.len <= INLINE { piece.span.len } else { 0 }
    }

    unsafe fn post_send(&mut self, context: &Context, index: usize, piece: &Piece) -> Result<()> {
        let (inline, (pauses, is_long), head) =
            (self.inline_len(piece), self.outgoing.waits(piece), self.outgoing.head(index));
        let mut progress = Progress { is_due: pauses || is_long, ..Progress::default() };
        // SAFETY: the head has room for both parts, and is not moved or reused during the round.
        unsafe {
            head.copy_from_nonoverlapping(piece.header.0.as_ptr().cast(), HEADER);
            kernels::copy(head.add(HEADER), piece.span.ptr, inline, Stores::Cached);
            progress.head = self.net.send(
                context,
                (piece.peer, Kind::Head, 0),
                (Span { ptr: head, len: HEADER + inline }, true),
                pauses,
            )?;
            if piece.span.len > inline {
                progress.body =
                    self.net.send(context, (piece.peer, Kind::Body, 0), (piece.span, self.is_host), false)?;
            }
        }
        self.outgoing.progress.push(progress);
        Ok(())
    }

    unsafe fn post_recv(&mut self, index: usize, piece: &Piece) -> Result<()> {
        let (from, (pauses, is_long)) = (|kind| (Some(piece.peer), kind, 0), self.incoming.waits(piece));
        let mut progress = Progress { is_due: true, ..Progress::default() };
        // SAFETY: as above. Any head fits, even that of another call.
        unsafe {
            progress.head = self
                .net
                .recv(from(Kind::Head), (Span { ptr: self.incoming.head(index), len: size_of::<Head>() }, true))?;
            if piece.span.len > self.inline_len(piece) {
                progress.body = self.net.recv(from(Kind::Body), (piece.span, self.is_host))?;
            }
            if pauses || is_long {
                progress.confirmation = self.net.recv(from(Kind::Confirmation), (Span::EMPTY, true))?;
            }
        }
        self.incoming.progress.push(progress);
        Ok(())
    }

    fn is_sent(&mut self, context: &Context, index: usize, peer: usize) -> Result<bool> {
        let progress = &mut self.outgoing.progress[index];
        if !(self.net.is_done(context, peer, &mut progress.head)?
            && self.net.is_done(context, peer, &mut progress.body)?)
        {
            return Ok(false);
        }
        if std::mem::take(&mut progress.is_due) {
            progress.confirmation = self.net.signal(context, (peer, Kind::Confirmation, 0))?;
        }
        self.net.is_done(context, peer, &mut progress.confirmation)
    }

    unsafe fn is_received(&mut self, context: &Context, index: usize, piece: &Piece) -> Result<bool> {
        let (inline, head) = (self.inline_len(piece), self.incoming.head(index));
        let progress = &mut self.incoming.progress[index];
        if !self.net.is_done(context, piece.peer, &mut progress.head)? {
            return Ok(false);
        }
        if std::mem::take(&mut progress.is_due) {
            let mut header = Header::default();
            // SAFETY: the head has arrived, and once it is checked, has this piece's body after it.
            unsafe {
                header.0[..HEADER_WORDS].copy_from_slice(&*head.cast::<[u64; HEADER_WORDS]>());
                piece.header.check(&header, piece.peer, context)?;
                kernels::copy(piece.span.ptr, head.add(HEADER), inline, Stores::Cached);
            }
        }
        Ok(self.net.is_done(context, piece.peer, &mut progress.body)?
            && self.net.is_done(context, piece.peer, &mut progress.confirmation)?)
    }

    #[inline]
    unsafe fn start(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        self.outgoing.prepare(sends.len());
        self.incoming.prepare(recvs.len());
        // SAFETY: the caller's promise.
        unsafe {
            sends.iter().enumerate().try_for_each(|(index, piece)| self.post_send(context, index, piece))?;
            recvs.iter().enumerate().try_for_each(|(index, piece)| self.post_recv(index, piece))
        }
    }

    /// Looks at every piece, and returns the peer of the first that is not done.
    #[inline]
    unsafe fn first_missing(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<Option<usize>> {
        let mut awaited = None;
        for (index, piece) in recvs.iter().enumerate() {
            // SAFETY: the caller's promise.
            if !unsafe { self.is_received(context, index, piece) }? {
                awaited = awaited.or(Some(piece.peer));
            }
        }
        for (index, piece) in sends.iter().enumerate() {
            if !self.is_sent(context, index, piece.peer)? {
                awaited = awaited.or(Some(piece.peer));
            }
        }
        Ok(awaited)
    }
}
