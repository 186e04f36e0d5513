//! TCP, polled on the caller's thread. Each pair of ranks has a stream for collectives and one for transfers,
//! opened when first used, so that neither kind of message can stand in the other's way.
//!
//! A [`Lane`] is one such stream to every peer. [`Rounds`] carries collectives over one lane, and [`Streams`] sends
//! and receives over the other. A stream is one connection, or on a long path several; see [`peer`] and [`stripes`].

mod lane;
mod peer;
mod rounds;
mod streams;
mod stripes;

use self::lane::Lane;
use self::rounds::Rounds;
use self::streams::Streams;
use crate::backends::host::{self, HostBackend};
use crate::bootstrap::config::Config;
use crate::coll::Executor;
use crate::coll::compute::HostCompute;
use crate::comm::backend::Backend;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::platform::os::socket;
use crate::types::error::{Result, error};

/// A poll is a system call; see [`Waiter::pause`](crate::group::context::Waiter::pause).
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
        let (compute, (rounds, streams)) = (HostCompute::new(&group.context), links(&group));
        host::communicator(Tcp { compute, executor: Executor::new(config, &group), rounds }, streams, group, config)
    }
}

/// Makes the transport for collectives and the wire for transfers, each on a lane of its own.
pub(super) fn links(group: &Group) -> (Rounds, Streams) {
    (Rounds::new(Lane::new(&group.context)), Streams::new(Lane::new(&group.context)))
}

struct Tcp {
    compute: HostCompute,
    executor: Executor,
    rounds: Rounds,
}

impl HostBackend for Tcp {
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.executor.run(&mut self.rounds, &mut self.compute, &group.context, call) }
    }
}
