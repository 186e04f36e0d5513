//! UCX, which is how InfiniBand and RoCE are reached. Its tag matching is a transport under the common executor.
//!
//! A rank's groups use one [`SharedWorker`], on which each has its [`Endpoints`]. [`Rounds`] carries collectives, and
//! [`Streams`] sends and receives. Each makes its UCX calls through a [`Requester`](requester::Requester).
//!
//! Two things that UCX does would break our promises, and are guarded against. It reads a large message from the
//! sender's own buffer, perhaps after the sender has given up, so a sender confirms each such message afterwards. And
//! it holds any number of small messages for a receiver that is busy, so now and then a sender waits for its receiver.

mod closing;
mod connect;
mod delivery;
mod doorbell;
mod endpoints;
#[cfg(feature = "cuda")]
mod gpu;
mod library;
mod log;
mod periodic;
mod probe;
mod progress;
mod requester;
mod rounds;
mod settings;
mod shared_worker;
mod streams;
mod tag;

use self::endpoints::Endpoints;
use self::rounds::Rounds;
use self::shared_worker::SharedWorker;
use self::streams::Streams;
use crate::backends::host::{self, HostBackend};
use crate::bootstrap::config::Config;
use crate::coll::compute::HostCompute;
use crate::coll::{Executor, Stepwise};
use crate::comm::backend::Backend;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::platform::os::resources;
use crate::types::device_kind::DeviceKind;
use crate::types::error::Result;

pub(crate) struct UcxBackend;

impl Backend for UcxBackend {
    fn name(&self) -> &str {
        "ucx"
    }

    fn probe(&self, config: &Config) -> Result<String> {
        let shared = SharedWorker::open(config, &[0], 0)?;
        Ok(format!("{}, {} CUDA memory", shared.description, if shared.moves_cuda { "with" } else { "without" }))
    }

    fn preload(&self, config: &Config) {
        // UCX 1.22 takes 0.4 s to load, since it patches the C library's memory functions.
        let _ = library::load(config);
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
        let (rounds, streams, moves_cuda) = connect(&group, config)?;
        let ucx = Ucx {
            #[cfg(feature = "cuda")]
            gpu: if moves_cuda { gpu::Gpu::agree(&group.context, config)? } else { None },
            rounds,
            executor: Executor::new(config, &group),
            compute: HostCompute::new(&group.context),
        };
        host::communicator(ucx, streams, group, config)
    }
}

/// Makes the transport for collectives and the wire for transfers. Also returns whether all ranks move CUDA memory.
fn connect(group: &Group, config: &Config) -> Result<(Rounds, Streams, bool)> {
    let prepared = SharedWorker::reserve(config, group).and_then(|(shared, group_id)| {
        let progress = progress::thread_for(&shared)?;
        resources::require_address_space().map(|()| (shared, progress, group_id))
    });
    let (shared, progress, group_id) = group.context.agree_on(prepared)?;
    let peers = group.context.agree(Ok(((shared.address.clone(), group_id), shared.moves_cuda)))?;
    let moves_cuda = config.device.kind == Some(DeviceKind::Cuda) && peers.iter().all(|peer| peer.1);
    let requester =
        Endpoints::connect(shared, progress, &group.context, peers.into_iter().map(|peer| peer.0).collect())?;
    // A zero-copy message has to be received whole, which staging cannot do.
    let streams = Streams::new(requester.for_another_thread(), group.size(), !config.has_device() || moves_cuda);
    Ok((Rounds::new(requester, group.size()), streams, moves_cuda))
}

/// Makes the transport for collectives on host memory, and the wire for transfers.
pub(super) fn links(group: &Group, config: &Config) -> Result<(Rounds, Streams)> {
    connect(group, config).map(|(rounds, streams, _)| (rounds, streams))
}

struct Ucx {
    // This field is dropped first, so that UCX stops using the other fields' buffers before they are freed.
    rounds: Rounds,
    executor: Executor,
    compute: HostCompute,
    #[cfg(feature = "cuda")]
    gpu: Option<gpu::Gpu>,
}

impl HostBackend for Ucx {
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        self.rounds.is_host = true;
        // SAFETY: the caller's promise. After an error, `abandon` ends all use of the buffers.
        unsafe { self.executor.run(&mut self.rounds, &mut self.compute, &group.context, call) }
    }

    #[cfg(feature = "cuda")]
    unsafe fn device_collective(
        &mut self,
        on: &crate::device::staging::DeviceCall<'_>,
        call: &Call<'_, '_>,
    ) -> Option<Result<()>> {
        // Only the host compresses, so a call that is to be compressed is staged.
        let mut compute = self.gpu.as_ref().filter(|_| self.executor.codec(on.context, call).is_none())?.on(on);
        self.rounds.is_host = false;
        // SAFETY: the caller's promise. After an error, `abandon` ends all use of the buffers.
        Some(unsafe { self.executor.run(&mut self.rounds, &mut compute, on.context, call) })
    }

    fn abandon(&mut self, _: &Group) {
        self.rounds.abandon();
    }
}
