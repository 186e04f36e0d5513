//! Moves a large collective by reading the other ranks' own buffers through the kernel.
//!
//! The kernel may refuse a read at any time. The reader then notes the round and goes on. Every rank looks for such a
//! note once all have finished reading, so all of them move the rest through the slots.

use super::large::Exchange;
use super::lending::Lending;
use super::slots::Lanes;
use crate::comm::blocks::Span;
use crate::comm::tuning::Choice;
use crate::platform::kernels::Reduction;
use crate::types::error::Result;

impl Exchange<'_> {
    /// One round. `overwrites` is for an all-to-all in place, which would change what others are reading. If any rank
    /// has one, or is refused a read, all of them return false, and every input is as it was.
    pub unsafe fn copy_lent(&mut self, lending: &Lending, overwrites: bool) -> Result<bool> {
        if self.pattern.sends {
            self.give_words(|block| block.ptr.expose_provenance() as u64, overwrites.into())?;
        }
        let (mut possible, mut kept) = (!overwrites, 0);
        for peer in self.others(self.pattern.sources.clone()) {
            // SAFETY: passed on from `run`. In place this copies nothing.
            unsafe { self.keep_own_until(peer, &mut kept) };
            possible &= self.take_words(peer)?.1 == 0;
        }
        for peer in self.others(if possible { self.pattern.sources.clone() } else { 0..0 }) {
            // SAFETY: a block of the validated output.
            unsafe { self.fetch(lending, peer, self.output.get(peer)) }?;
        }
        // The lenders are waiting for this, and nobody for our own block.
        self.rounds.finish();
        if possible {
            // SAFETY: as above.
            unsafe { self.keep_own(kept, usize::MAX) };
            possible = self.await_readers()?.is_none();
        }
        Ok(possible)
    }

    /// A round for each stretch. One peer's is read into the output if that is free, and the rest into our next slot.
    /// If a read is refused, all ranks return the offset from which the inputs are as they were and have yet to be folded.
    pub unsafe fn fold_lent(
        &mut self,
        lending: &Lending,
        reduction: Reduction,
        longest: usize,
        choice: Choice,
        in_place: bool,
    ) -> Result<Option<usize>> {
        let (rank, ranks, lanes) = (self.rank, self.ranks, Lanes::new(self.ranks - 1, longest, choice));
        let (first_round, terms) = (self.rounds.round(), self.pattern.terms);
        for offset in (0..longest).step_by(lanes.width) {
            if self.pattern.sends {
                self.give_words(|block| block.window(offset, lanes.width).ptr.expose_provenance() as u64, 0)?;
            }
            if self.pattern.sources.is_empty() {
                self.rounds.finish();
                continue;
            }
            let (slot, own) = (self.rounds.claim(1)?, self.input.get(rank).window(offset, lanes.width));
            self.sources.list(ranks)[rank] = own.ptr;
            let to = self.output.get(rank).window(offset, lanes.width).ptr;
            for (turn, peer) in self.others(0..terms).enumerate() {
                let ptr = if turn == 0 && !in_place { to } else { lanes.locate(slot, rank, peer) };
                // SAFETY: the slot is ours until we publish it. The window fits its lane, and is as long in the output.
                unsafe { self.fetch(lending, peer, Span { ptr, len: own.len }) }?;
                self.sources.list(ranks)[peer] = ptr;
            }
            self.rounds.finish();
            if in_place && self.await_readers()?.is_some() {
                continue;
            }
            // SAFETY: passed on from `run`. No rank still reads what this overwrites.
            unsafe { reduction.fold(to, self.sources.list(terms), own.len, terms, self.result_stores) };
        }
        Ok(self.await_readers()?.map(|round| round.saturating_sub(first_round) as usize * lanes.width))
    }

    /// # Safety
    /// `into` must be ours to write.
    unsafe fn fetch(&mut self, lending: &Lending, peer: usize, into: Span) -> Result<()> {
        let (address, _) = self.take_words(peer)?;
        let map = self.rounds.map();
        // SAFETY: the caller's promise.
        if !lending.fetch(map, self.rounds.context(), peer, address, unsafe { &mut *into.raw_bytes() })? {
            map.denials().note_round(self.rounds.round());
        }
        Ok(())
    }

    /// Returns the first round so far in which some rank was refused a read.
    fn await_readers(&mut self) -> Result<Option<u64>> {
        self.rounds.settle()?;
        let first = self.rounds.map().denials().first_before(self.rounds.round());
        self.was_denied = first.is_some();
        Ok(first)
    }
}
