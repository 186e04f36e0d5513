//! The executor's transport on `tcp`. Both sides know every length, so pieces go straight between socket and buffer.

use std::io::{IoSlice, IoSliceMut};
use std::ops::Range;
use std::time::Duration;

use super::POLL_COST;
use super::lane::Lane;
use crate::coll::{Header, Piece, Stepwise, Transport, Window};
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
    /// The round's slot in the window.
    slot: usize,
    peer: usize,
    /// How many flows with this peer, and in this direction, have come before.
    number: u32,
    pieces: Range<usize>,
    /// How many bytes of the first of `pieces` are done, its header included.
    done: usize,
}

impl Flow {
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

/// The unfinished flows in one direction. A peer's flows share a stream, so each waits for the one before.
struct Flows {
    /// The oldest comes first.
    queue: Vec<Flow>,
    /// For each peer, how many flows have been added, and how many have finished.
    counts: Vec<(u32, u32)>,
}

impl Flows {
    fn new(ranks: usize) -> Self {
        Self { queue: Vec::with_capacity(ranks), counts: vec![(0, 0); ranks] }
    }

    /// Adds one flow for each peer of `pieces`.
    #[inline]
    fn add(&mut self, slot: usize, pieces: &[Piece]) {
        let mut start = 0;
        for run in pieces.chunk_by(|a, b| a.peer == b.peer) {
            let (peer, added) = (run[0].peer, &mut self.counts[run[0].peer].0);
            self.queue.push(Flow { slot, peer, number: *added, pieces: start..start + run.len(), done: 0 });
            (*added, start) = (added.wrapping_add(1), start + run.len());
        }
    }

    /// Calls `step` on each flow that waits for no other, and returns whether any call has moved bytes.
    #[inline]
    fn advance(&mut self, mut step: impl FnMut(&mut Flow) -> Result<bool>) -> Result<bool> {
        let mut progressed = false;
        for flow in &mut self.queue {
            let finished = &mut self.counts[flow.peer].1;
            if flow.number == *finished {
                progressed |= step(flow)?;
                *finished = finished.wrapping_add(flow.pieces.is_empty().into());
            }
        }
        if progressed {
            self.queue.retain(|flow| !flow.pieces.is_empty());
        }
        Ok(progressed)
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        self.queue.iter().filter(|flow| flow.number == self.counts[flow.peer].1).map(|flow| flow.peer)
    }

    /// A peer with which the oldest round, which is in `slot`, has yet to finish.
    #[inline]
    fn unfinished_peer(&self, slot: usize) -> Option<usize> {
        self.queue.first().filter(|flow| flow.slot == slot).map(|flow| flow.peer)
    }
}

/// The lane, with the buffers that reading and writing it need.
struct Sockets {
    lane: Lane,
    /// For each slot of the window, where the headers of its receives arrive.
    headers: Vec<Vec<Header>>,
    small: Box<[u8; SMALL]>,
}

impl Sockets {
    /// # Safety
    /// The spans of `pieces` must be readable.
    unsafe fn send(&mut self, context: &Context, flow: &mut Flow, pieces: &[Piece]) -> Result<bool> {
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
    unsafe fn receive(&mut self, context: &Context, flow: &mut Flow, pieces: &[Piece]) -> Result<bool> {
        let (next, headers) = (flow.next(), &mut self.headers[flow.slot]);
        let mut slices: [_; 2 * GATHER] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let destinations = pieces[next.clone()].iter().zip(&mut headers[next.clone()]);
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
        for (piece, header) in pieces[arrived.clone()].iter().zip(&headers[arrived]) {
            piece.header.check(header, flow.peer, context)?;
        }
        Ok(read > 0)
    }
}

pub(crate) struct Rounds {
    sockets: Sockets,
    outgoing: Flows,
    incoming: Flows,
    /// The slot of the oldest round.
    oldest: usize,
}

impl Rounds {
    pub(super) fn new(lane: Lane) -> Self {
        let ranks = lane.ranks();
        let sockets = Sockets { lane, headers: vec![vec![Header::default(); ranks]], small: Box::new([0; SMALL]) };
        Self { sockets, outgoing: Flows::new(ranks), incoming: Flows::new(ranks), oldest: 0 }
    }
}

impl Stepwise for Rounds {
    const POLL_COST: u32 = POLL_COST;

    #[inline]
    unsafe fn start(&mut self, _: &Context, window: &Window<'_>) -> Result<()> {
        let headers = &mut self.sockets.headers;
        headers.resize_with(headers.len().max(window.rounds.len()), Vec::new);
        for slot in window.new.clone() {
            let (round, headers) = (&window.rounds[slot], &mut headers[slot]);
            self.outgoing.add(slot, &round.sends);
            self.incoming.add(slot, &round.recvs);
            headers.resize(headers.len().max(round.recvs.len()), Header::default());
        }
        self.oldest = window.oldest;
        Ok(())
    }

    #[inline]
    unsafe fn advance(&mut self, context: &Context, window: &Window<'_>) -> Result<bool> {
        let (sockets, rounds) = (&mut self.sockets, window.rounds);
        sockets.lane.refresh(context);
        // SAFETY: the caller promises that a round's spans are valid until it is done.
        let sent = self.outgoing.advance(|flow| unsafe { sockets.send(context, flow, &rounds[flow.slot].sends) })?;
        // SAFETY: as above, and the caller promises that the spans that receive overlap no other.
        let read = self.incoming.advance(|flow| unsafe { sockets.receive(context, flow, &rounds[flow.slot].recvs) })?;
        Ok(sent || read)
    }

    #[inline]
    fn awaited(&self) -> Option<Awaited> {
        let peer = self.incoming.unfinished_peer(self.oldest).or(self.outgoing.unfinished_peer(self.oldest));
        peer.map(|peer| self.sockets.lane.awaited(peer))
    }

    fn sleep(&mut self, limit: Duration) -> Result<()> {
        self.sockets.lane.sleep(self.incoming.peers(), self.outgoing.peers(), limit);
        Ok(())
    }
}

impl Transport for Rounds {
    const SEGMENT: usize = 512 << 10;
    const LONGEST_SEGMENT: usize = 4 << 20;
    const ROUND_TRIPS: u32 = 4;

    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, window: Window<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.start(waiter.context(), &window) }?;
        loop {
            // SAFETY: the caller's promise, and this is the window that was started.
            let progressed = unsafe { self.advance(waiter.context(), &window) }?;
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
