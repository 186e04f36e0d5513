//! Shared memory inside a host, and TCP or UCX between hosts. The executor's schedules have two levels here.
//!
//! [`HybridRounds`] carries collectives, and [`HybridWire`] sends and receives. Each has a local side for the ranks on
//! this host, and a remote side for the others.

mod rounds;
mod wire;

use self::rounds::HybridRounds;
use self::wire::HybridWire;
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

    #[cfg(ucx)]
    fn preload(&self, config: &Config) {
        if config.network == Network::Ucx {
            super::ucx::UcxBackend.preload(config);
        }
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let hosts = Hosts::new(&group.context.control().hosts);
        if hosts.is_none() && config.backend != self.name() && config.network == Network::Tcp {
            return Err(error!(Unavailable, "the ranks are all on one host, or each on its own"));
        }
        let local = [shm::connect_wire(&group, config)?, shm::connect_wire(&group, config)?];
        let executor = Executor::new(config, &group).over_hosts(hosts);
        match config.network {
            Network::Tcp => assemble(executor, local, tcp::links(&group), group, config),
            #[cfg(ucx)]
            Network::Ucx => assemble(executor, local, super::ucx::links(&group, config)?, group, config),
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
    [for_rounds, for_transfers]: [shm::ShmWire; 2],
    (rounds, streams): (impl Stepwise + Send + 'static, impl Wire),
    group: Group,
    config: &Config,
) -> Result<Box<dyn Communicator>> {
    let is_local: Vec<_> =
        group.context.control().hosts.iter().map(|&host| Some(host) == group.host_of(group.rank())).collect();
    let hybrid = Hybrid {
        rounds: HybridRounds::new(for_rounds, rounds, is_local.clone()),
        executor,
        compute: HostCompute::new(&group.context),
    };
    host::communicator(
        hybrid,
        HybridWire { local: for_transfers, remote: streams, is_local, is_local_batch: false },
        group,
        config,
    )
}

struct Hybrid<F> {
    // This field is dropped first, so that the network stops using the other fields' buffers before they are freed.
    rounds: HybridRounds<F>,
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

/// How long to sleep on shared memory while the network is awaited too. A thread cannot sleep on both at once, so it
/// wakes sooner than `limit` to poll the network.
fn shm_sleep_limit(limit: std::time::Duration) -> std::time::Duration {
    limit / 4
}
