//! The direct paths. A rank writes its data once, and whoever needs it copies or folds it from there.

use super::direct::Peers;
use super::ring::Ring;
use super::rounds::Rounds;
use super::state::Host;
use super::trays::Trays;
use super::{large, small};
use crate::comm::blocks::OffsetTables;
use crate::comm::call::Call;
use crate::comm::group::Group;
use crate::comm::pattern::Pattern;
use crate::platform::kernels::Sources;
use crate::types::error::Result;

/// What a rank keeps between collectives.
pub(super) struct Collectives {
    ring: Ring,
    trays: Trays,
    offsets: OffsetTables,
    sources: Sources,
    peers: Peers,
    /// How much of each slot has had its page faults.
    faulted: usize,
}

impl Collectives {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self {
            ring: Ring::new(rank, ranks),
            trays: Trays::new(rank, ranks),
            offsets: OffsetTables::new(ranks),
            sources: Sources::new(ranks),
            peers: Peers::new(ranks),
            faulted: 0,
        }
    }

    /// # Safety
    /// `call` must be a validated collective on host memory.
    #[inline]
    pub unsafe fn run(&mut self, host: &mut Host, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        let context = &group.context;
        let pattern = Pattern::of(call, context.rank(), context.size());
        let mut rounds = Rounds::new(&mut self.ring, &host.map, context);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(block) = small::block_bytes(call, &pattern) {
                return small::run(&mut rounds, &mut self.sources, call, &pattern, block);
            }
            let blocks = self.offsets.cut(call, pattern.ranks);
            let mut exchange = large::Exchange::new(rounds, &mut self.trays, &mut self.sources, call, pattern, blocks);
            exchange.run(
                call,
                (host.methods, &mut host.tuner),
                (&host.lending, group.allocations()),
                (&mut self.peers, &mut self.faulted),
            )?;
            if exchange.was_denied {
                host.stop_lending();
            }
        }
        Ok(())
    }
}
