//! The executor's transport on `hybrid`. Pieces for other hosts go over the network, and pieces for this host go
//! through a mailbox in shared memory. Both kinds progress together.

use super::shm_sleep_limit;
use crate::backends::shm::ShmWire;
use crate::coll::{Header, Piece, Stepwise, Transport};
use crate::comm::blocks::Span;
use crate::group::context::Waiter;
use crate::p2p::mailbox::{HostAccess, Mailbox, ProgressEngine, Wire};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct HybridRounds<F> {
    remote: F,
    local: Mailbox<ShmWire>,
    is_local: Vec<bool>,
    /// The round's sends to other hosts, and its receives from them.
    remote_pieces: [Vec<Piece>; 2],
    /// Two transfers for each local piece, its header and its body, with the receives first. They are stale between
    /// rounds.
    transfers: Vec<Transfer<'static>>,
    /// Where the headers of local receives arrive.
    headers: Vec<Header>,
}

impl<F: Stepwise> HybridRounds<F> {
    pub fn new(local: ShmWire, remote: F, is_local: Vec<bool>) -> Self {
        let (remote_pieces, transfers, headers) = Default::default();
        Self { remote, local: Mailbox::new(local, is_local.len()), is_local, remote_pieces, transfers, headers }
    }

    pub fn abandon(&mut self) {
        self.local.wire.abandon();
        self.remote.abandon();
    }

    /// Sorts a round's pieces into `remote_pieces` and local `transfers`.
    ///
    /// # Safety
    /// As for [`Transport::exchange`].
    unsafe fn split_pieces(&mut self, sends: &[Piece], recvs: &[Piece]) {
        let is_local = |piece: &&Piece| self.is_local[piece.peer];
        for (remote, all) in self.remote_pieces.iter_mut().zip([sends, recvs]) {
            remote.clear();
            remote.extend(all.iter().filter(|piece| !is_local(piece)));
        }
        self.headers.clear();
        self.headers.resize(recvs.len(), Header::default());
        self.transfers.clear();
        let destinations = (0..).map(|at| self.headers.as_mut_ptr().wrapping_add(at));
        let incoming = recvs.iter().filter(is_local).zip(destinations).map(|(piece, header)| (piece, header, false));
        let outgoing = sends.iter().filter(is_local).map(|piece| (piece, (&raw const piece.header).cast_mut(), true));
        for (piece, header, is_send) in incoming.chain(outgoing) {
            let header = Span { ptr: header.cast(), len: size_of::<Header>() };
            // SAFETY: the caller's promise. The headers stay where they are for the round, and those of sends are only
            // read.
            self.transfers.extend(
                [header, piece.span].map(|span| unsafe { Transfer::of_piece(span.ptr, span.len, is_send, piece.peer) }),
            );
        }
    }

    /// Checks the headers that have arrived since the last time.
    fn check_headers(&mut self, waiter: &Waiter<'_>, recvs: &[Piece]) -> Result<()> {
        for index in self.local.done.drain(..).filter(|&index| index % 2 == 0 && !self.transfers[index].is_send) {
            let piece = recvs.iter().filter(|piece| self.is_local[piece.peer]).nth(index / 2);
            // SAFETY: this header's receive has finished. Other headers are still being written, so no reference to the
            // list is made.
            let header = unsafe { self.headers.as_ptr().add(index / 2).read() };
            piece.map_or(Ok(()), |piece| piece.header.check(&header, piece.peer, waiter.context()))?;
        }
        Ok(())
    }
}

impl<F: Stepwise> Transport for HybridRounds<F> {
    const SEGMENT: usize = 256 << 10;

    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, sends: &[Piece], recvs: &[Piece]) -> Result<()> {
        let (context, mut unposted) = (waiter.context(), true);
        // SAFETY: the caller's promise, for all of this. After an error the backend abandons both sides at once.
        unsafe {
            self.split_pieces(sends, recvs);
            self.remote.start(context, &self.remote_pieces[0], &self.remote_pieces[1])?;
            self.local.wire.begin(&self.transfers);
            loop {
                let remote_progress = self.remote.advance(context, &self.remote_pieces[0], &self.remote_pieces[1])?;
                let mut posts = 0..if std::mem::take(&mut unposted) { self.transfers.len() } else { 0 };
                let mut engine = ProgressEngine {
                    mailbox: &mut self.local,
                    access: &mut HostAccess,
                    waiter,
                    transfers: &mut self.transfers,
                };
                let local_progress = posts.try_for_each(|index| engine.post(index)).and_then(|()| engine.advance());
                // Headers are checked before the engine's error is returned, since a header says more about a mismatch
                // than a body's length does.
                self.check_headers(waiter, recvs)?;
                match (local_progress? || remote_progress, self.local.is_idle(), self.remote.awaited()) {
                    (_, true, None) => break,
                    (true, ..) => waiter.progressed(),
                    (_, false, None) => self.local.pause(waiter, Mailbox::first_needed)?,
                    (_, true, Some(awaited)) => {
                        waiter.pause(|| awaited, F::POLL_COST)?.map_or(Ok(()), |limit| self.remote.sleep(limit))?
                    }
                    (_, false, Some(_)) => {
                        let awaited = || self.local.wire.awaited(self.local.first_needed());
                        waiter
                            .pause(awaited, F::POLL_COST)?
                            .into_iter()
                            .for_each(|limit| self.local.sleep(shm_sleep_limit(limit)));
                    }
                }
            }
        }
        waiter.progressed();
        self.local.remove_idle_peers();
        Ok(())
    }
}
