//! Moves a large collective by single copy: each rank reads the other ranks' own buffers through the kernel.
//!
//! The kernel may refuse a read at any time. The reader then records the round and goes on. Every rank checks that
//! record once all have finished reading, so all of them move the rest through the slots.

use super::cma::Cma;
use super::large::LargeCall;
use super::slots::ChunkLayout;
use crate::comm::blocks::Span;
use crate::comm::tuning::Choice;
use crate::platform::kernels::Reduction;
use crate::types::error::Result;

impl LargeCall<'_> {
    /// Runs a collective that does not reduce, in one round. `overwrites` is true for an all-to-all in place, which
    /// would change what others are reading. If it is true on any rank, or any rank is refused a read, all ranks return
    /// false and every input is unchanged.
    pub unsafe fn single_copy_blocks(&mut self, cma: &Cma, overwrites: bool) -> Result<bool> {
        if self.pattern.sends {
            self.send_words(|block| block.ptr.expose_provenance() as u64, overwrites.into())?;
        }
        let (mut possible, mut copied) = (!overwrites, 0);
        for peer in self.others(self.pattern.sources.clone()) {
            // SAFETY: the caller promises a validated call on host memory. In place this copies nothing.
            unsafe { self.copy_own_block_until(peer, &mut copied) };
            possible &= self.receive_words(peer)?.1 == 0;
        }
        for peer in self.others(if possible { self.pattern.sources.clone() } else { 0..0 }) {
            // SAFETY: the target is a block of the validated output.
            unsafe { self.read_peer(cma, peer, self.output.get(peer)) }?;
        }
        // The senders wait for us to finish the round, so that comes before copying the rest of our own block.
        self.rounds.finish();
        if possible {
            // SAFETY: the caller promises a validated call on host memory.
            unsafe { self.copy_own_block(copied, usize::MAX) };
            possible = self.await_readers()?.is_none();
        }
        Ok(possible)
    }

    /// Runs a reduction, with a round for each chunk. Unless the call is in place, the first peer's chunk is read into
    /// the output. The other chunks are read into our next slot.
    ///
    /// If a read is refused, all ranks return the offset from which the inputs are unchanged and have yet to be folded.
    pub unsafe fn single_copy_reduction(
        &mut self,
        cma: &Cma,
        reduction: Reduction,
        longest: usize,
        choice: Choice,
        in_place: bool,
    ) -> Result<Option<usize>> {
        let (rank, ranks, map) = (self.rank, self.ranks, self.rounds.map());
        let layout = ChunkLayout::new(map, ranks - 1, longest, choice);
        let (first_round, terms) = (self.rounds.round(), self.pattern.terms);
        for offset in (0..longest).step_by(layout.width) {
            if self.pattern.sends {
                self.send_words(|block| block.window(offset, layout.width).ptr.expose_provenance() as u64, 0)?;
            }
            if self.pattern.sources.is_empty() {
                self.rounds.finish();
                continue;
            }
            let (slot, own) = (self.rounds.claim(1)?, self.input.get(rank).window(offset, layout.width));
            self.sources.list(ranks)[rank] = own.ptr;
            let to = self.output.get(rank).window(offset, layout.width).ptr;
            for (turn, peer) in self.others(0..terms).enumerate() {
                let ptr = if turn == 0 && !in_place { to } else { layout.locate(map, slot, rank, peer) };
                // SAFETY: the slot is ours until we publish it. The chunk fits its section, and the output's window is
                // as long.
                unsafe { self.read_peer(cma, peer, Span { ptr, len: own.len }) }?;
                self.sources.list(ranks)[peer] = ptr;
            }
            self.rounds.finish();
            if in_place && self.await_readers()?.is_some() {
                continue;
            }
            // SAFETY: the caller promises a validated call on host memory. No rank still reads what this overwrites.
            unsafe { reduction.fold(to, self.sources.list(terms), own.len, terms, self.result_stores) };
        }
        Ok(self.await_readers()?.map(|round| round.saturating_sub(first_round) as usize * layout.width))
    }

    /// Reads from the address that `peer` publishes for us in this round. A refused read is recorded, and is no error.
    ///
    /// # Safety
    /// `into` must be ours to write.
    unsafe fn read_peer(&mut self, cma: &Cma, peer: usize, into: Span) -> Result<()> {
        let (address, _) = self.receive_words(peer)?;
        let map = self.rounds.map();
        // SAFETY: the caller's promise.
        if !cma.read(map, self.rounds.context(), peer, address, unsafe { &mut *into.raw_bytes() })? {
            map.refused_reads().record_round(self.rounds.round());
        }
        Ok(())
    }

    /// Waits until all ranks have finished reading. Returns the first round so far in which some rank was refused a
    /// read.
    fn await_readers(&mut self) -> Result<Option<u64>> {
        self.rounds.wait_for_all()?;
        let first = self.rounds.map().refused_reads().first_before(self.rounds.round());
        self.was_read_refused = first.is_some();
        Ok(first)
    }
}
