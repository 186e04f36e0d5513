//! The state of a large or irregular collective, and the steps that its paths have in common.

use std::ops::Range;

use super::rounds::Rounds;
use super::trays::Trays;
use crate::comm::blocks::{Blocks, Span};
use crate::comm::call::Call;
use crate::comm::pattern::Pattern;
use crate::platform::kernels::{self, Reduction, Sources, Stores};
use crate::types::error::Result;

/// How much of its own block a rank copies before it looks again for the peer that it waits for.
const WHILE_WAITING: usize = 32 << 10;

/// One rank's part in one collective.
///
/// Its unsafe methods all need the same: that it was made from a validated call on host memory.
pub(super) struct Exchange<'a> {
    pub rounds: Rounds<'a>,
    pub trays: &'a mut Trays,
    pub sources: &'a mut Sources,
    pub rank: usize,
    pub ranks: usize,
    pub pattern: Pattern,
    pub input: Blocks<'a>,
    pub output: Blocks<'a>,
    pub reduction: Option<Reduction>,
    pub result_stores: Stores,
    /// Whether the kernel refused some rank a read. It is the same on all ranks by the end of the call.
    pub was_denied: bool,
}

impl<'a> Exchange<'a> {
    pub fn new(
        rounds: Rounds<'a>,
        trays: &'a mut Trays,
        sources: &'a mut Sources,
        call: &Call<'_, '_>,
        pattern: Pattern,
        (input, output): (Blocks<'a>, Blocks<'a>),
    ) -> Self {
        let reduction = call.op.map(|op| Reduction::new(call.input.dtype, op));
        let (Pattern { rank, ranks, .. }, result_stores) = (&pattern, Stores::for_result(output.bytes()));
        let (rank, ranks, was_denied) = (*rank, *ranks, false);
        Self { rounds, trays, sources, rank, ranks, pattern, input, output, reduction, result_stores, was_denied }
    }

    /// The other ranks of a range, starting after this one, so that not all turn to the same peer first.
    #[inline]
    pub fn others(&self, range: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        (range.start.max(self.rank + 1)..range.end).chain(range.start..range.end.min(self.rank))
    }

    #[inline]
    pub unsafe fn keep_own(&self, offset: usize, limit: usize) {
        if self.pattern.sources.contains(&self.rank) {
            let Span { ptr, len } = self.output.get(self.rank).window(offset, limit);
            // SAFETY: validation found our two blocks equally long, and the same or apart.
            unsafe { kernels::copy(ptr, self.input.get(self.rank).window(offset, limit).ptr, len, self.result_stores) };
        }
    }

    /// Goes on copying our own block from `kept`, for as long as we would otherwise wait for `peer`.
    #[inline]
    pub unsafe fn keep_own_until(&mut self, peer: usize, kept: &mut usize) {
        while *kept < self.input.get(self.rank).len && !self.rounds.has_arrived(peer) {
            // SAFETY: passed on from `run`.
            unsafe { self.keep_own(*kept, WHILE_WAITING) };
            *kept += WHILE_WAITING;
        }
    }

    /// Publishes a word for all ranks, and one about each rank's block.
    pub fn give_words(&mut self, word: impl Fn(Span) -> u64, common: u64) -> Result<()> {
        let input = self.input;
        self.rounds.publish_words([common].into_iter().chain((0..self.ranks).map(|reader| word(input.get(reader)))))
    }

    /// The word that `peer` published about our block, and the one for all.
    pub fn take_words(&mut self, peer: usize) -> Result<(u64, u64)> {
        Ok((self.rounds.receive_word(peer, 1 + self.rank)?, self.rounds.receive_word(peer, 0)?))
    }
}
