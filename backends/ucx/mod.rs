//! UCX, which is how InfiniBand and RoCE are reached. Its tag matching is a transport under the common executor.
//!
//! Two things that UCX does would break our promises, and are guarded against. It reads a large message from the
//! sender's own buffer, perhaps after the sender has given up, so a sender confirms each such message afterwards. And
//! it holds any number of small messages for a receiver that is busy, so now and then a sender waits for its receiver.

mod doorbell;
mod endpoints;
#[cfg(feature = "cuda")]
mod gpu;
mod hub;
mod library;
mod net;
mod rounds;
mod streams;

use self::endpoints::Endpoints;
use self::hub::Hub;
use self::net::Net;
use self::rounds::Rounds;
use self::streams::Streams;
use crate::backend::Backend;
use crate::call::Call;
use crate::communicator::Communicator;
use crate::config::{Config, Device};
use crate::engine::Executor;
use crate::engine::compute::HostCompute;
use crate::engine::host::{self, HostBackend};
use crate::error::Result;
use crate::group::Group;

pub(crate) struct UcxBackend;

impl Backend for UcxBackend {
    fn name(&self) -> &str {
        "ucx"
    }

    fn probe(&self, config: &Config) -> Result<String> {
        let hub = Hub::open(config)?;
        Ok(format!("{}, {} CUDA memory", hub.description, if hub.moves_cuda { "with" } else { "without" }))
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let ranks = group.size();
        let (hub, number) = group.agree_on(Hub::take(config, &group))?;
        let peers = group.agree(Ok(((hub.address.clone(), number), hub.moves_cuda)))?;
        let moves_cuda = matches!(config.device, Device::Cuda(_)) && peers.iter().all(|peer| peer.1);
        let net = Endpoints::connect(hub, &group, peers.into_iter().map(|peer| peer.0).collect())?;
        // A lent message has to be taken whole, which staging cannot do.
        let streams = Streams::new(net.twin(), ranks, !config.has_device() || moves_cuda);
        let ucx = Ucx {
            #[cfg(feature = "cuda")]
            gpu: if moves_cuda { gpu::Gpu::agree(&group, config)? } else { None },
            net,
            executor: Executor::new(config, ranks),
            compute: HostCompute::new(ranks),
            rounds: Rounds::new(ranks),
        };
        host::communicator(ucx, streams, group, config)
    }
}

struct Ucx {
    // First, so that UCX lets go of the others' buffers before they are freed.
    net: Net,
    executor: Executor,
    compute: HostCompute,
    rounds: Rounds,
    #[cfg(feature = "cuda")]
    gpu: Option<gpu::Gpu>,
}

impl HostBackend for Ucx {
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise. After an error, `abandon` ends all use of the buffers.
        unsafe { self.executor.run(&mut self.rounds.over(&mut self.net, true), &mut self.compute, group, call) }
    }

    #[cfg(feature = "cuda")]
    unsafe fn device_collective(
        &mut self,
        on: &crate::engine::staging::DeviceCall<'_>,
        call: &Call<'_, '_>,
    ) -> Option<Result<()>> {
        let mut compute = self.gpu.as_ref()?.on(on);
        // SAFETY: as above.
        Some(unsafe { self.executor.run(&mut self.rounds.over(&mut self.net, false), &mut compute, on.group, call) })
    }

    fn abandon(&mut self, _: &Group) {
        self.net.shut_down();
    }
}
