//! Shared memory, for ranks on one host. Collectives go through each rank's slots and pair buffers, and transfers
//! through each rank's FIFO, so the memory grows with the number of ranks and not with its square.
//!
//! - `map` and `geometry` lay out the shared segment. `ring`, `pair_buffers` and `fifo` are its lock-free protocols.
//! - [`Collectives`] runs a small collective by the path in `small`. For a large one, `dispatch` picks a path: `slots`,
//!   `single_copy`, or `direct` for shared buffers. With many ranks, it picks between `small` and `tree` for a barrier
//!   or a small all_reduce.
//! - [`ShmWire`] carries transfers for the mailbox.
//! - `method` lists the ways to move data, among which the tuner chooses. `nodes` says which ranks relay a broadcast.

mod abandon;
mod atomic;
mod cell;
mod cma;
mod collective;
mod direct;
mod dispatch;
mod event_count;
mod fifo;
mod geometry;
mod large;
mod map;
mod method;
mod nodes;
mod pair_buffers;
mod refusals;
mod ring;
mod rounds;
mod send_tuner;
mod single_copy;
mod slots;
mod small;
mod state;
mod swap_buffers;
mod tree;
mod wire;

use self::collective::Collectives;
use self::nodes::Nodes;
use self::state::ShmState;
pub(super) use self::wire::ShmWire;
use crate::backends::host::{self, HostBackend};
use crate::bootstrap::config::Config;
use crate::comm::backend::Backend;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::comm::shared::segments;
use crate::platform::os::numa;
use crate::types::error::{Result, error};

pub(crate) struct ShmBackend;

impl Backend for ShmBackend {
    fn name(&self) -> &str {
        "shm"
    }

    fn probe(&self, _: &Config) -> Result<String> {
        segments::probe()
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        if let Some(far) = (0..group.size()).find(|&rank| group.host_of(rank) != Some(0)) {
            return Err(error!(
                Unavailable by far,
                "shm needs all ranks on one host, but rank {far} is not on rank 0's; use auto"
            ));
        }
        communicator(ShmState::connect(&group, config)?, numa::confining_node(), group, config)
    }
}

/// Finishes connecting a rank that runs on the NUMA node `node`. All ranks call this together.
fn communicator(
    mut state: ShmState,
    node: Option<u32>,
    group: Group,
    config: &Config,
) -> Result<Box<dyn Communicator>> {
    let (rank, ranks, nodes) = (group.rank(), group.size(), Nodes::agree(&group.context, node)?);
    state.methods = state.methods.with_relays(nodes.has_relays());
    let wire = ShmWire::new(state.clone(), rank, ranks);
    host::communicator(Shm { state, collectives: Collectives::new(rank, ranks, nodes) }, wire, group, config)
}

/// Makes a wire to the ranks on this host, with a segment of its own. All ranks of the group call this together.
pub(super) fn connect_wire(group: &Group, config: &Config) -> Result<ShmWire> {
    Ok(ShmWire::new(ShmState::connect(group, config)?, group.rank(), group.size()))
}

struct Shm {
    state: ShmState,
    collectives: Collectives,
}

impl HostBackend for Shm {
    #[inline]
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.collectives.run(&mut self.state, group, call) }
    }

    fn abandon(&mut self, group: &Group) {
        abandon::mark(&self.state.map, group.rank());
    }
}

#[cfg(test)]
mod layout_tests;
#[cfg(test)]
mod relay_tests;
#[cfg(test)]
mod tests;
