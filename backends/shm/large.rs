//! The state of a large or irregular collective, and the steps that its paths have in common.

use std::ops::Range;

use super::pair_buffers::PairBuffers;
use super::rounds::Rounds;
use crate::comm::blocks::{Blocks, Span};
use crate::comm::call::Call;
use crate::comm::pattern::Pattern;
use crate::platform::kernels::{self, Reduction, Sources, Stores};
use crate::types::error::Result;

/// The bytes of its own block that a rank copies before it polls again for the peer that it waits for.
const COPY_WHILE_WAITING: usize = 32 << 10;

/// One rank's part in one large or irregular collective. `dispatch`, `slots`, `single_copy` and `direct` add methods to
/// it.
///
/// All its unsafe methods require that it was made from a validated call on host memory.
pub(super) struct LargeCall<'a> {
    pub rounds: Rounds<'a>,
    pub pair_buffers: &'a mut PairBuffers,
    pub sources: &'a mut Sources,
    pub rank: usize,
    pub ranks: usize,
    pub pattern: Pattern,
    pub input: Blocks<'a>,
    pub output: Blocks<'a>,
    pub reduction: Option<Reduction>,
    /// How to write to the call's output.
    pub result_stores: Stores,
    /// Whether the kernel refused some rank a read. It is the same on all ranks by the end of the call.
    pub was_read_refused: bool,
}

impl<'a> LargeCall<'a> {
    pub fn new(
        rounds: Rounds<'a>,
        pair_buffers: &'a mut PairBuffers,
        sources: &'a mut Sources,
        call: &Call<'_, '_>,
        pattern: Pattern,
        (input, output): (Blocks<'a>, Blocks<'a>),
    ) -> Self {
        let reduction = call.op.map(|op| Reduction::new(call.input.dtype, op));
        let (Pattern { rank, ranks, .. }, result_stores) = (&pattern, Stores::for_result(output.bytes()));
        let (rank, ranks, was_read_refused) = (*rank, *ranks, false);
        Self {
            rounds,
            pair_buffers,
            sources,
            rank,
            ranks,
            pattern,
            input,
            output,
            reduction,
            result_stores,
            was_read_refused,
        }
    }

    /// The other ranks of a range, starting after this one, so that the ranks do not all turn to the same peer first.
    #[inline]
    pub fn others(&self, range: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        (range.start.max(self.rank + 1)..range.end).chain(range.start..range.end.min(self.rank))
    }

    /// Copies at most `limit` bytes from `offset` of the block that this rank sends to itself, if it has one.
    #[inline]
    pub unsafe fn copy_own_block(&self, offset: usize, limit: usize) {
        if self.pattern.sources.contains(&self.rank) {
            let Span { ptr, len } = self.output.get(self.rank).window(offset, limit);
            // SAFETY: validation found our two blocks equally long, and either the same or disjoint.
            unsafe { kernels::copy(ptr, self.input.get(self.rank).window(offset, limit).ptr, len, self.result_stores) };
        }
    }

    /// Goes on copying our own block from the offset `copied`, for as long as we would otherwise wait for `peer`.
    #[inline]
    pub unsafe fn copy_own_block_until(&mut self, peer: usize, copied: &mut usize) {
        while *copied < self.input.get(self.rank).len && !self.rounds.has_arrived(peer) {
            // SAFETY: the caller promises a validated call on host memory.
            unsafe { self.copy_own_block(*copied, COPY_WHILE_WAITING) };
            *copied += COPY_WHILE_WAITING;
        }
    }

    /// Publishes `common` for all ranks, and for each rank a word that describes the block of our input that it
    /// receives.
    pub fn send_words(&mut self, word: impl Fn(Span) -> u64, common: u64) -> Result<()> {
        let input = self.input;
        self.rounds.publish_words([common].into_iter().chain((0..self.ranks).map(|reader| word(input.get(reader)))))
    }

    /// The two words that `peer` passed to [`send_words`](Self::send_words): the one about our block, and the common
    /// one.
    pub fn receive_words(&mut self, peer: usize) -> Result<(u64, u64)> {
        Ok((self.rounds.receive_word(peer, 1 + self.rank)?, self.rounds.receive_word(peer, 0)?))
    }
}
