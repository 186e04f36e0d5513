//! Shared memory, for ranks on one host. Collectives go through each rank's slots and pair buffers, and transfers
//! through each rank's FIFO, so the memory grows with the number of ranks and not with its square.
//!
//! - `map` lays out the shared segment. `ring`, `pair_buffers` and `fifo` are the lock-free protocols on it.
//! - [`Collectives`] runs a small collective by the path in `small`. For a large one, `dispatch` picks a path: `slots`,
//!   `single_copy`, or `direct` for shared buffers.
//! - [`ShmWire`] carries transfers for the mailbox.
//! - `method` lists the ways to move data, among which the tuner chooses.

mod abandon;
mod atomic;
mod cell;
mod cma;
mod collective;
mod direct;
mod dispatch;
mod event_count;
mod fifo;
mod large;
mod map;
mod method;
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
mod wire;

use self::collective::Collectives;
use self::state::ShmState;
pub(super) use self::wire::ShmWire;
use crate::backends::host::{self, HostBackend};
use crate::bootstrap::config::Config;
use crate::comm::backend::Backend;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::comm::shared::segments;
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
        let (rank, ranks) = (group.rank(), group.size());
        if let Some(far) = (0..ranks).find(|&rank| group.host_of(rank) != Some(0)) {
            return Err(error!(
                Unavailable by far,
                "shm needs all ranks on one host, but rank {far} is not on rank 0's; use auto"
            ));
        }
        let state = ShmState::connect(&group, config)?;
        let wire = ShmWire::new(state.clone(), rank, ranks);
        host::communicator(Shm { state, collectives: Collectives::new(rank, ranks) }, wire, group, config)
    }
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
