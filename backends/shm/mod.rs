//! Shared memory, for ranks on one host. Collectives go through each rank's slots and trays, and transfers through
//! each rank's inbox, so the memory grows with the number of ranks and not with its square.

mod abandon;
mod atomic;
mod bell;
mod collective;
mod direct;
mod dispatch;
mod inbox;
mod large;
mod lending;
mod lent;
mod map;
mod method;
mod refusals;
mod ring;
mod rounds;
mod slots;
mod small;
mod state;
mod trays;
mod wire;

use self::collective::Collectives;
use self::state::Host;
pub(super) use self::wire::Inboxes;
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
            return Err(
                error!(Unavailable by far, "shm needs all ranks on one host, but rank {far} is not on rank 0's; use auto"),
            );
        }
        let host = Host::connect(&group, config)?;
        let wire = Inboxes::new(host.clone(), rank, ranks);
        host::communicator(Shm { host, collectives: Collectives::new(rank, ranks) }, wire, group, config)
    }
}

/// A wire to the ranks on this host. All ranks of the group call it together.
pub(super) fn inboxes(group: &Group, config: &Config) -> Result<Inboxes> {
    Ok(Inboxes::new(Host::connect(group, config)?, group.rank(), group.size()))
}

struct Shm {
    host: Host,
    collectives: Collectives,
}

impl HostBackend for Shm {
    #[inline]
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.collectives.run(&mut self.host, group, call) }
    }

    fn abandon(&mut self, group: &Group) {
        abandon::withdraw(&self.host.map, group.rank());
    }
}
