//! Shared memory inside a host, and TCP or UCX between hosts. The executor's schedules have two levels here.

mod rounds;
mod wire;

use self::rounds::Both;
use self::wire::Fork;
use super::{shm, tcp};
use crate::backends::host::{self, HostBackend};
use crate::bootstrap::config::{Config, Network};
use crate::coll::compute::HostCompute;
use crate::coll::schedule::Hosts;
use crate::coll::{Executor, Stepwise};
use crate::comm::backend::Backend;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::p2p::mailbox::Wire;
use crate::types::error::{Result, error};

pub(crate) struct HybridBackend;

impl Backend for HybridBackend {
    fn name(&self) -> &str {
        "hybrid"
    }

    fn probe(&self, config: &Config) -> Result<String> {
        shm::ShmBackend.probe(config).and(tcp::TcpBackend.probe(config)).map(|_| format!("shm and {}", config.network))
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let hosts = Hosts::new(&group.context.control().hosts);
        if hosts.is_none() && config.backend != self.name() && config.network == Network::Tcp {
            return Err(error!(Unavailable, "the ranks are all on one host, or each on its own"));
        }
        let near = [shm::inboxes(&group, config)?, shm::inboxes(&group, config)?];
        let executor = Executor::new(config, &group).over_hosts(hosts);
        match config.network {
            Network::Tcp => assemble(executor, near, tcp::links(&group), group, config),
            #[cfg(ucx)]
            Network::Ucx => assemble(executor, near, super::ucx::links(&group, config)?, group, config),
            #[cfg(not(ucx))]
            Network::Ucx => Err(error!(
                Unavailable,
                "network = ucx is not compiled in; build anyccl for Linux with the Cargo feature `ucx`"
            )),
        }
    }
}

fn assemble(
    executor: Executor,
    [for_rounds, for_transfers]: [shm::Inboxes; 2],
    (rounds, streams): (impl Stepwise + Send + 'static, impl Wire),
    group: Group,
    config: &Config,
) -> Result<Box<dyn Communicator>> {
    let is_near: Vec<_> =
        group.context.control().hosts.iter().map(|&host| Some(host) == group.host_of(group.rank())).collect();
    let hybrid = Hybrid {
        rounds: Both::new(for_rounds, rounds, is_near.clone()),
        executor,
        compute: HostCompute::new(group.size()),
    };
    host::communicator(hybrid, Fork { near: for_transfers, far: streams, is_near }, group, config)
}

struct Hybrid<F> {
    // First, so that the network lets go of the others' buffers before they are freed.
    rounds: Both<F>,
    executor: Executor,
    compute: HostCompute,
}

impl<F: Stepwise + Send + 'static> HostBackend for Hybrid<F> {
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise. After an error, `abandon` ends all use of the buffers.
        unsafe { self.executor.run(&mut self.rounds, &mut self.compute, &group.context, call) }
    }

    fn abandon(&mut self, _: &Group) {
        self.rounds.abandon();
    }
}

/// A thread cannot sleep on shared memory and on the network at once, so it takes short naps on the first.
fn nap(limit: std::time::Duration) -> std::time::Duration {
    limit / 4
}
