//! The executor's transport. The network's pieces and the host's progress together; the latter go through a mailbox.

use super::nap;
use crate::backends::shm::Inboxes;
use crate::coll::{Header, Piece, Stepwise, Transport};
use crate::comm::blocks::Span;
use crate::group::context::Waiter;
use crate::p2p::mailbox::{Courier, HostAccess, Mailbox, Wire};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct Both<F> {
    far: F,
    near: Mailbox<Inboxes>,
    is_near: Vec<bool>,
    far_pieces: [Vec<Piece>; 2],
    /// A header and a body for each near piece, those of the receives first. Stale between rounds.
    transfers: Vec<Transfer<'static>>,
    headers: Vec<Header>,
}

impl<F: Stepwise> Both<F> {
    pub fn new(near: Inboxes, far: F, is_near: Vec<bool>) -> Self {
        let (far_pieces, transfers, headers) = Default::default();
        Self { far, near: Mailbox::new(near, is_near.len()), is_near, far_pieces, transfers, headers }
    }

    pub fn abandon(&mut self) {
        self.near.wire.abandon();
        self.far.abandon();
    }

    /// # Safety
    /// As for [`Transport::exchange`].
    unsafe fn list(&mut self, sends: &[Piece], recvs: &[Piece]) {
        let is_near = |piece: &&Piece| self.is_near[piece.peer];
        for (far, all) in self.far_pieces.iter_mut().zip([sends, recvs]) {
            far.clear();
            far.extend(all.iter().filter(|piece| !is_near(piece)));
        }
        self.headers.clear();
        self.headers.resize(recvs.len(), Header::default());
        self.transfers.clear();
        let landings = (0..).map(|at| self.headers.as_mut_ptr().wrapping_add(at));
        let incoming = recvs.iter().filter(is_near).zip(landings).map(|(piece, header)| (piece, header, false));
        let outgoing = sends.iter().filter(is_near).map(|piece| (piece, (&raw const piece.header).cast_mut(), true));
        for (piece, header, is_send) in incoming.chain(outgoing) {
            let header = Span { ptr: header.cast(), len: size_of::<Header>() };
            // SAFETY: the caller's promise. The headers stay where they are for the round, and those of sends are only read.
            self.transfers.extend(
                [header, piece.span].map(|span| unsafe { Transfer::of_piece(span.ptr, span.len, is_send, piece.peer) }),
            );
        }
    }

    /// Checks the headers that have arrived since the last time.
    fn check_headers(&mut self, waiter: &Waiter<'_>, recvs: &[Piece]) -> Result<()> {
        for index in self.near.done.drain(..).filter(|&index| index % 2 == 0 && !self.transfers[index].is_send) {
            let piece = recvs.iter().filter(|piece| self.is_near[piece.peer]).nth(index / 2);
            // SAFETY: that header is complete. Others are still being written, so no reference to the list is made.
            let header = unsafe { self.headers.as_ptr().add(index / 2).read() };
            piece.map_or(Ok(()), |piece| piece.header.check(&header, piece.peer, waiter.context()))?;
        }
        Ok(())
    }
}

impl<F: Stepwise> Transport for Both<F> {
    const SEGMENT: usize = 256 << 10;

    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        let (context, mut unposted) = (waiter.context(), true);
        // SAFETY: the caller's promise, for all of this. After an error the backend abandons both sides at once.
        unsafe {
            self.list(sends, recvs);
            self.far.start(context, &self.far_pieces[0], &self.far_pieces[1])?;
            self.near.wire.begin(&self.transfers);
            loop {
                let far_progress = self.far.advance(context, &self.far_pieces[0], &self.far_pieces[1])?;
                let mut posts = 0..if std::mem::take(&mut unposted) { self.transfers.len() } else { 0 };
                let mut courier = Courier {
                    mailbox: &mut self.near,
                    access: &mut HostAccess,
                    waiter,
                    transfers: &mut self.transfers,
                };
                let near_progress = posts.try_for_each(|index| courier.post(index)).and_then(|()| courier.advance());
                // First, since a header says more about a mismatch than a body's length does.
                self.check_headers(waiter, recvs)?;
                match (near_progress? || far_progress, self.near.is_idle(), self.far.awaited()) {
                    (_, true, None) => break,
                    (true, ..) => waiter.progressed(),
                    (_, false, None) => self.near.pause(waiter, Mailbox::first_needed)?,
                    (_, true, Some(awaited)) => {
                        waiter.pause(|| awaited, F::POLL_COST)?.map_or(Ok(()), |limit| self.far.sleep(limit))?
                    }
                    (_, false, Some(_)) => {
                        let awaited = || self.near.wire.awaited(self.near.first_needed());
                        waiter.pause(awaited, F::POLL_COST)?.into_iter().for_each(|limit| self.near.sleep(nap(limit)));
                    }
                }
            }
        }
        waiter.progressed();
        self.near.forget_quiet_peers();
        Ok(())
    }
}
