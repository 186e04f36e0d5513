//! The entry point of collectives. They need no schedule here: a rank writes its data once, and each rank that needs
//! the data copies or folds it from there.

use super::direct::PeerBuffers;
use super::large::LargeCall;
use super::nodes::Nodes;
use super::pair_buffers::PairBuffers;
use super::ring::SlotRing;
use super::rounds::Rounds;
use super::small::{self, Limits};
use super::state::ShmState;
use crate::comm::blocks::OffsetTables;
use crate::comm::call::Call;
use crate::comm::group::Group;
use crate::comm::pattern::Pattern;
use crate::platform::kernels::Sources;
use crate::types::error::Result;

/// What a rank keeps between collectives.
pub(super) struct Collectives {
    ring: SlotRing,
    small_limits: Limits,
    pair_buffers: PairBuffers,
    offsets: OffsetTables,
    sources: Sources,
    peers: PeerBuffers,
    nodes: Nodes,
    /// The bytes at the start of each slot whose pages have been faulted in.
    faulted: usize,
}

impl Collectives {
    pub fn new(rank: usize, ranks: usize, nodes: Nodes) -> Self {
        Self {
            ring: SlotRing::new(rank, ranks),
            small_limits: Limits::new(ranks),
            pair_buffers: PairBuffers::new(rank, ranks),
            offsets: OffsetTables::new(ranks),
            sources: Sources::new(ranks),
            peers: PeerBuffers::new(ranks),
            nodes,
            faulted: 0,
        }
    }

    /// # Safety
    /// `call` must be a validated collective on host memory.
    #[inline]
    pub unsafe fn run(&mut self, state: &mut ShmState, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        let context = &group.context;
        let pattern = Pattern::of(call, context.rank(), context.size());
        let mut rounds = Rounds::new(&mut self.ring, &state.map, context);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(block) = small::block_bytes(call, &pattern, &self.small_limits) {
                return small::run(&mut rounds, &mut self.sources, call, &pattern, block);
            }
            let blocks = self.offsets.cut(call, pattern.ranks);
            let mut large_call =
                LargeCall::new(rounds, &mut self.pair_buffers, &mut self.sources, call, pattern, blocks);
            large_call.run(
                call,
                (state.methods, &mut state.tuner),
                (&state.cma, group.allocations(), &self.nodes),
                (&mut self.peers, &mut self.faulted),
            )?;
            if large_call.was_read_refused {
                state.disable_single_copy();
            }
        }
        Ok(())
    }
}
