//! The exchange of block lengths that comes before a staged irregular collective.

use crate::comm::blocks::Blocks;
use crate::comm::call::Call;
use crate::comm::pattern::Pattern;
use crate::group::context::Context;
use crate::types::buffer::Io;
use crate::types::error::Result;

/// Compares the ranks' block lengths in `gather_v`, `scatter_v` and `all_to_all_v`. Staging cuts blocks into chunks, so
/// the host backend never sees their whole lengths, and all ranks have to run the same number of chunks.
pub(super) struct LengthExchange {
    /// For each peer, the bytes in the block for that peer and in this rank's longest block. After the exchange, the
    /// same two numbers from that peer.
    words: Vec<[u64; 2]>,
}

impl LengthExchange {
    pub fn new(ranks: usize) -> Self {
        Self { words: vec![[0; 2]; ranks] }
    }

    /// Exchanges the lengths, and fails if a peer sends another length than this rank expects. Returns the bytes in the
    /// longest block of any rank. `run` carries out a collective on the host.
    pub fn agree(
        &mut self,
        context: &Context,
        call: &Call<'_, '_>,
        (input, output): (Blocks<'_>, Blocks<'_>),
        run: impl FnOnce(Call<'_, '_>) -> Result<()>,
    ) -> Result<usize> {
        let (longest, element) = (input.longest() as u64, call.input.dtype.size());
        self.words.iter_mut().enumerate().for_each(|(peer, words)| *words = [input.get(peer).len as u64, longest]);
        run(Call::all_to_all(Io::in_place(self.words.as_flattened_mut())))?;
        for peer in Pattern::of(call, context.rank(), context.size()).sources {
            let (sent, expected) = (self.words[peer][0], output.get(peer).len);
            if sent != expected as u64 {
                return Err(context.blame_length(peer, sent / element as u64, expected / element));
            }
        }
        Ok(self.words.iter().map(|words| words[1] as usize).max().unwrap_or(0))
    }
}
