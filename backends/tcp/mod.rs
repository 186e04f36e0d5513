//! TCP, polled on the caller's thread. Each pair of ranks has a connection for collectives and one for transfers,
//! opened when first used, so that neither kind of message can stand in the other's way.

mod lane;
mod rounds;
mod streams;

use self::lane::Lane;
use self::rounds::Rounds;
use self::streams::Streams;
use crate::backend::Backend;
use crate::call::Call;
use crate::communicator::Communicator;
use crate::config::Config;
use crate::engine::Executor;
use crate::engine::compute::HostCompute;
use crate::engine::host::{self, HostBackend};
use crate::error::{Result, error};
use crate::group::Group;
use crate::os::socket;

/// A poll is a system call; see [`Waiter::pause`](crate::group::Waiter::pause).
const POLL_COST: u32 = 2;

pub(crate) struct TcpBackend;

impl Backend for TcpBackend {
    fn name(&self) -> &str {
        "tcp"
    }

    fn probe(&self, _: &Config) -> Result<String> {
        match socket::listen(([127, 0, 0, 1], 0).into()) {
            Ok(_) => Ok("can listen on loopback".into()),
            Err(cause) => Err(error!(
                Unavailable,
                "cannot listen on 127.0.0.1: {cause}; allow sockets in this sandbox, or run `ip link set lo up`"
            )),
        }
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let (compute, (rounds, streams)) = (HostCompute::new(group.size()), links(&group));
        host::communicator(Tcp { compute, executor: Executor::new(config, &group), rounds }, streams, group, config)
    }
}

/// For collectives, and for transfers.
pub(super) fn links(group: &Group) -> (Rounds, Streams) {
    (Rounds::new(Lane::new(group)), Streams::new(Lane::new(group)))
}

struct Tcp {
    compute: HostCompute,
    executor: Executor,
    rounds: Rounds,
}

impl HostBackend for Tcp {
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.executor.run(&mut self.rounds, &mut self.compute, group, call) }
    }
}
