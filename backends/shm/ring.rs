//! The protocol of collectives. All ranks go through the same numbered rounds. In each, a rank may publish its slot
//! for that round and read any others', and then finishes the round. A slot is written again only when every rank has
//! finished the round that last used it, so data is never torn, even when the ranks disagree on the call.

use super::atomic::{AtomicU64, Ordering};

/// The words in shared memory that the protocol uses. They all start at 0.
pub trait RingWords {
    const SLOTS: u64;
    /// The most rounds that a rank may publish ahead of the one that it is in.
    const MAX_AHEAD: u64;

    /// One more than the round that this slot was last published for.
    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64;

    /// The number of rounds that a rank has finished.
    fn finished(&self, rank: usize) -> &AtomicU64;
}

/// One rank's position in the rounds, and what it knows of the other ranks' positions.
pub struct SlotRing {
    rank: usize,
    round: u64,
    /// The number of rounds that each rank is known to have finished. This saves most reads of shared cache lines.
    known: Vec<u64>,
    /// The number of rounds that all ranks are known to have finished.
    known_of_all: u64,
}

impl SlotRing {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, round: 0, known: vec![0; ranks], known_of_all: 0 }
    }

    #[inline]
    pub fn round(&self) -> u64 {
        self.round
    }

    /// The slot for the round `ahead` after the current one.
    #[inline]
    pub fn slot<W: RingWords>(&self, ahead: u64) -> usize {
        ((self.round + ahead) % W::SLOTS) as usize
    }

    /// A rank that may still be reading our slot for the round `ahead`. If there is none, that slot may be written.
    #[inline]
    pub fn blocking_reader<W: RingWords>(&mut self, words: &W, ahead: u64) -> Option<usize> {
        self.behind(words, (self.round + ahead + 1).saturating_sub(W::SLOTS))
    }

    /// A rank that has not finished all the rounds that we have.
    #[inline]
    pub fn straggler<W: RingWords>(&mut self, words: &W) -> Option<usize> {
        self.behind(words, self.round)
    }

    /// A rank that has finished fewer than `rounds` rounds, if there is one.
    #[inline]
    fn behind<W: RingWords>(&mut self, words: &W, rounds: u64) -> Option<usize> {
        if self.known_of_all >= rounds {
            return None;
        }
        self.known[self.rank] = self.round;
        let mut least = u64::MAX;
        for rank in 0..self.known.len() {
            if !self.has_finished(words, rank, rounds) {
                return Some(rank);
            }
            least = least.min(self.known[rank]);
        }
        self.known_of_all = least;
        None
    }

    #[inline]
    pub fn has_finished<W: RingWords>(&mut self, words: &W, rank: usize, rounds: u64) -> bool {
        let known = &mut self.known[rank];
        if *known < rounds {
            *known = words.finished(rank).load(Ordering::Acquire);
        }
        *known >= rounds
    }

    #[inline]
    pub fn publish<W: RingWords>(&self, words: &W, ahead: u64) {
        debug_assert!(ahead <= W::MAX_AHEAD);
        words.stamp(self.rank, self.slot::<W>(ahead)).store(self.round + ahead + 1, Ordering::Release);
    }

    /// Whether `peer` has published this round's slot, which may then be read until we finish the round.
    #[inline]
    pub fn has_arrived<W: RingWords>(&mut self, words: &W, peer: usize) -> bool {
        let arrived = words.stamp(peer, self.slot::<W>(0)).load(Ordering::Acquire) == self.round + 1;
        if arrived {
            self.known[peer] = self.known[peer].max(self.round.saturating_sub(W::MAX_AHEAD));
        }
        arrived
    }

    /// Notes that every rank has entered this round, and so has finished the earlier ones. The caller must have learnt
    /// that through a chain of published slots. It saves reading each rank's count before a slot is written again.
    #[inline]
    pub fn note_all_entered(&mut self) {
        self.known_of_all = self.known_of_all.max(self.round);
    }

    #[inline]
    pub fn finish<W: RingWords>(&mut self, words: &W) {
        self.round += 1;
        words.finished(self.rank).store(self.round, Ordering::Release);
    }
}
