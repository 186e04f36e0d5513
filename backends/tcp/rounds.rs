//! The executor's transport on `tcp`. Both sides know every length, so pieces go straight between socket and buffer.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::time::Duration;

use super::POLL_COST;
use super::lane::Lane;
use crate::coll::{Header, Piece, Stepwise, Transport};
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::types::error::Result;

const HEADER: usize = size_of::<Header>();
/// The most pieces in one system call.
const GATHER: usize = 16;
/// Up to this many bytes, copying into one buffer is cheaper than a vectored system call.
const SMALL: usize = 2048;

/// The pieces of a round that go to, or come from, one peer.
struct Flow {
    peer: usize,
    pieces: Range<usize>,
    /// How many bytes of the first of `pieces` are done, its header included.
    done: usize,
}

impl Flow {
    /// Fills `flows` with one flow for each peer of `pieces`.
    fn list(pieces: &[Piece], flows: &mut Vec<Self>) {
        flows.clear();
        let mut start = 0;
        for run in pieces.chunk_by(|a, b| a.peer == b.peer) {
            flows.push(Self { peer: run[0].peer, pieces: start..start + run.len(), done: 0 });
            start += run.len();
        }
    }

    fn advance(&mut self, pieces: &[Piece], bytes: usize) {
        self.done += bytes;
        while !self.pieces.is_empty() && self.done >= HEADER + pieces[self.pieces.start].span.len {
            self.done -= HEADER + pieces[self.pieces.start].span.len;
            self.pieces.start += 1;
        }
    }

    /// The pieces for the next system call.
    fn next(&self) -> Range<usize> {
        self.pieces.start..self.pieces.end.min(self.pieces.start + GATHER)
    }
}

pub(crate) struct Rounds {
    lane: Lane,
    outgoing: Vec<Flow>,
    incoming: Vec<Flow>,
    headers: Vec<Header>,
    small: Box<[u8; SMALL]>,
}

impl Rounds {
    pub(super) fn new(lane: Lane) -> Self {
        let ranks = lane.ranks();
        let (outgoing, incoming) = (Vec::with_capacity(ranks), Vec::with_capacity(ranks));
        Self { lane, outgoing, incoming, headers: vec![Header::default(); ranks], small: Box::new([0; SMALL]) }
    }

    /// # Safety
    /// The spans of `pieces` must be readable.
    unsafe fn send(&mut self, context: &Context, flow: usize, pieces: &[Piece]) -> Result<bool> {
        let flow = &mut self.outgoing[flow];
        let mut slices = [IoSlice::new(&[]); 2 * GATHER];
        for (pair, piece) in slices.chunks_exact_mut(2).zip(&pieces[flow.next()]) {
            pair[0] = IoSlice::new(bytemuck::bytes_of(&piece.header.0));
            // SAFETY: the caller's promise.
            pair[1] = IoSlice::new(unsafe { &*piece.span.raw_bytes() });
        }
        let mut slices = &mut slices[..2 * flow.next().len()];
        IoSlice::advance_slices(&mut slices, flow.done);
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        let written = if total <= SMALL {
            let _ = std::io::Write::write_vectored(&mut &mut self.small[..], slices);
            self.lane.write(context, flow.peer, &[IoSlice::new(&self.small[..total])])
        } else {
            self.lane.write(context, flow.peer, slices)
        }?;
        flow.advance(pieces, written);
        Ok(written > 0)
    }

    /// # Safety
    /// The spans of `pieces` must be writable, and overlap nothing in use.
    unsafe fn receive(&mut self, context: &Context, flow: usize, pieces: &[Piece]) -> Result<bool> {
        let flow = &mut self.incoming[flow];
        let next = flow.next();
        let mut slices: [_; 2 * GATHER] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let destinations = pieces[next.clone()].iter().zip(&mut self.headers[next.clone()]);
        for (pair, (piece, header)) in slices.chunks_exact_mut(2).zip(destinations) {
            pair[0] = IoSliceMut::new(bytemuck::bytes_of_mut(&mut header.0));
            // SAFETY: the caller's promise.
            pair[1] = IoSliceMut::new(unsafe { &mut *piece.span.raw_bytes() });
        }
        let mut slices = &mut slices[..2 * next.len()];
        IoSliceMut::advance_slices(&mut slices, flow.done);
        let total: usize = slices.iter().map(|slice| slice.len()).sum();
        let read = if total <= SMALL {
            let read = self.lane.read(flow.peer, &mut [IoSliceMut::new(&mut self.small[..total])]);
            read.and_then(|read| std::io::Read::read_vectored(&mut &self.small[..read], slices))
        } else {
            self.lane.read(flow.peer, slices)
        };
        let read = read.map_err(|cause| context.blame_link(flow.peer, cause))?;
        flow.advance(pieces, read);
        // Each header is checked as soon as it has arrived, since after a wrong header the rest may never come.
        let arrived = next.start..flow.pieces.start + usize::from(flow.done >= HEADER);
        for (piece, header) in pieces[arrived.clone()].iter().zip(&self.headers[arrived]) {
            piece.header.check(header, flow.peer, context)?;
        }
        Ok(read > 0)
    }
}

impl Stepwise for Rounds {
    const POLL_COST: u32 = POLL_COST;

    #[inline]
    unsafe fn start(&mut self, _: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        Flow::list(sends, &mut self.outgoing);
        Flow::list(recvs, &mut self.incoming);
        self.headers.resize(self.headers.len().max(recvs.len()), Header::default());
        Ok(())
    }

    #[inline]
    unsafe fn advance(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<bool> {
        self.lane.refresh(context);
        let mut progressed = false;
        for flow in 0..self.outgoing.len() {
            // SAFETY: the caller's promise.
            progressed |= unsafe { self.send(context, flow, sends) }?;
        }
        for flow in 0..self.incoming.len() {
            // SAFETY: the caller's promise.
            progressed |= unsafe { self.receive(context, flow, recvs) }?;
        }
        if progressed {
            self.outgoing.retain(|flow| !flow.pieces.is_empty());
            self.incoming.retain(|flow| !flow.pieces.is_empty());
        }
        Ok(progressed)
    }

    #[inline]
    fn awaited(&self) -> Option<Awaited> {
        self.incoming.first().or(self.outgoing.first()).map(|first| self.lane.awaited(first.peer))
    }

    fn sleep(&mut self, limit: Duration) -> Result<()> {
        let peer = |flow: &Flow| flow.peer;
        self.lane.sleep(self.incoming.iter().map(peer), self.outgoing.iter().map(peer), limit);
        Ok(())
    }
}

impl Transport for Rounds {
    const SEGMENT: usize = 512 << 10;
    const LONGEST_SEGMENT: usize = 4 << 20;

    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(waiter.context(), sends, recvs) }?;
        loop {
            // SAFETY: the caller's promise, and these are the pieces that were started.
            let progressed = unsafe { self.advance(waiter.context(), sends, recvs) }?;
            if progressed {
                waiter.progressed();
            }
            let Some(awaited) = self.awaited() else { return Ok(()) };
            if !progressed && let Some(limit) = waiter.pause(|| awaited, POLL_COST)? {
                self.sleep(limit)?;
            }
        }
    }
}
