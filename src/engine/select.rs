//! Picks an algorithm. It looks only at what all ranks share, so all pick the same.

use crate::call::Call;
use crate::config::{Algorithm, Config};
use crate::dtype::ReduceOp;
use crate::signature::Operation;

/// Below about this many bytes, a message costs its latency and little more.
const SMALL_MESSAGE: usize = 32 << 10;

pub(super) struct Selector {
    forced: Algorithm,
    exact_order: bool,
}

impl Selector {
    pub fn new(config: &Config) -> Self {
        Self { forced: config.algorithm, exact_order: config.exact_order }
    }

    /// `block` is the bytes in the longest block; for an operation that has no blocks, in the buffer.
    pub fn pick(&self, call: &Call<'_, '_>, block: usize, ranks: usize) -> Algorithm {
        use Operation::*;
        // An average of 16-bit floats may not round to 16 bits on the way, where it could overflow.
        let dtype = call.input.dtype;
        let narrow_average = call.op == Some(ReduceOp::Avg) && dtype.is_float() && dtype.size() == 2;
        let exact = call.op.is_some() && (self.exact_order || narrow_average);
        if Algorithm::of(call.operation).contains(&self.forced) && (!exact || self.forced.keeps_rank_order()) {
            return self.forced;
        }
        let by_size = |bytes: usize, latency, bandwidth| if bytes <= SMALL_MESSAGE { latency } else { bandwidth };
        let all_blocks = block.saturating_mul(ranks);
        match call.operation {
            // Between two ranks one exchange moves no more bytes than two would.
            AllReduce | Reduce if ranks == 2 => Algorithm::Direct,
            AllReduce | Reduce if exact => by_size(all_blocks, Algorithm::Direct, Algorithm::TwoStep),
            ReduceScatter | ReduceScatterV if exact => Algorithm::Direct,
            AllReduce => by_size(block / ranks, Algorithm::RecursiveDoubling, Algorithm::Ring),
            // A chain has to be fed for as many segments as it has links before it pays.
            Broadcast | Reduce => by_size(block / (8 * ranks), Algorithm::Tree, Algorithm::Chain),
            ReduceScatter | ReduceScatterV | AllGather | AllGatherV => {
                by_size(block, Algorithm::Bruck, Algorithm::Ring)
            }
            // These trees forward blocks, so they pay only while the blocks are tiny.
            Gather | Scatter => by_size(block.saturating_mul(8), Algorithm::Tree, Algorithm::Direct),
            AllToAll if ranks > 3 => by_size(block.saturating_mul(8), Algorithm::Bruck, Algorithm::Pairwise),
            AllToAll | AllToAllV => Algorithm::Pairwise,
            GatherV | ScatterV => Algorithm::Direct,
            Barrier | Batch | Synchronize | Split => Algorithm::Bruck,
        }
    }
}
