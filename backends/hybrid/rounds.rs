//! The executor's transport on `hybrid`. Pieces for other hosts go over the network, and pieces for this host go
//! through a mailbox in shared memory. Both kinds progress together. The network works on the whole window, and the
//! mailbox, which has no latency to hide, only on the oldest round.

use super::shm_sleep_limit;
use crate::backends::shm::ShmWire;
use crate::coll::{Header, Piece, Round, Stepwise, Transport, Window};
use crate::comm::blocks::Span;
use crate::group::context::Waiter;
use crate::p2p::mailbox::{HostAccess, Mailbox, ProgressEngine, Wire};
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct HybridRounds<F> {
    remote: F,
    local: Mailbox<ShmWire>,
    is_local: Vec<bool>,
    /// For each slot of the window, the pieces of its round that go to or come from other hosts.
    remote_rounds: Vec<Round>,
    /// Two transfers for each local piece, its header and its body, with the receives first. They are stale between
    /// rounds.
    transfers: Vec<Transfer<'static>>,
    /// The round's receives from this host, and where their headers arrive.
    local_recvs: Vec<Piece>,
    headers: Vec<Header>,
}

impl<F: Stepwise> HybridRounds<F> {
    pub fn new(local: ShmWire, remote: F, is_local: Vec<bool>) -> Self {
        let (remote_rounds, transfers, local_recvs, headers) = Default::default();
        Self {
            remote,
            local: Mailbox::new(local, is_local.len()),
            is_local,
            remote_rounds,
            transfers,
            local_recvs,
            headers,
        }
    }

    pub fn abandon(&mut self) {
        self.local.wire.abandon();
        self.remote.abandon();
    }

    /// Copies the new rounds' pieces for other hosts to `remote_rounds`.
    fn list_remote_pieces(&mut self, window: &Window<'_>) {
        self.remote_rounds.resize_with(self.remote_rounds.len().max(window.rounds.len()), Round::default);
        let is_remote = |piece: &&Piece| !self.is_local[piece.peer];
        for slot in window.new.clone() {
            let (remote, all) = (&mut self.remote_rounds[slot], &window.rounds[slot]);
            remote.sends.extend(all.sends.iter().filter(is_remote));
            remote.recvs.extend(all.recvs.iter().filter(is_remote));
        }
    }

    /// Turns a round's pieces for this host into `transfers`.
    ///
    /// # Safety
    /// As for [`Transport::exchange`].
    unsafe fn list_local_transfers(&mut self, Round { sends, recvs }: &Round) {
        let is_local = |piece: &&Piece| self.is_local[piece.peer];
        self.local_recvs.clear();
        self.local_recvs.extend(recvs.iter().filter(is_local));
        self.headers.clear();
        self.headers.resize(self.local_recvs.len(), Header::default());
        self.transfers.clear();
        let destinations = (0..).map(|at| self.headers.as_mut_ptr().wrapping_add(at));
        let incoming = self.local_recvs.iter().zip(destinations).map(|(piece, header)| (piece, header, false));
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
    fn check_headers(&mut self, waiter: &Waiter<'_>) -> Result<()> {
        for index in self.local.done.drain(..).filter(|&index| index % 2 == 0 && !self.transfers[index].is_send) {
            let piece = self.local_recvs[index / 2];
            // SAFETY: this header's receive has finished. Other headers are still being written, so no reference to the
            // list is made.
            let header = unsafe { self.headers.as_ptr().add(index / 2).read() };
            piece.header.check(&header, piece.peer, waiter.context())?;
        }
        Ok(())
    }
}

impl<F: Stepwise> Transport for HybridRounds<F> {
    const SEGMENT: usize = 256 << 10;
    const ROUND_TRIPS: u32 = F::ROUND_TRIPS;

    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, window: Window<'_>) -> Result<()> {
        let (context, oldest, mut unposted) = (waiter.context(), &window.rounds[window.oldest], true);
        self.list_remote_pieces(&window);
        // SAFETY: the caller's promise, for all of this. After an error the backend abandons both sides at once.
        unsafe {
            self.list_local_transfers(oldest);
            let remote = Window { rounds: &self.remote_rounds[..window.rounds.len()], ..window.clone() };
            self.remote.start(context, &remote)?;
            self.local.wire.begin(&self.transfers);
            loop {
                let remote = Window { rounds: &self.remote_rounds[..window.rounds.len()], ..window.clone() };
                let remote_progress = self.remote.advance(context, &remote)?;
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
                self.check_headers(waiter)?;
                let progressed = local_progress? || remote_progress;
                if self.local.is_idle() {
                    // The wire's tuner stops its clock here, so that it does not time the wait for the network.
                    self.local.wire.finish(context)?;
                }
                match (progressed, self.local.is_idle(), self.remote.awaited()) {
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
        self.remote_rounds[window.oldest].clear();
        self.local.remove_idle_peers();
        Ok(())
    }
}
