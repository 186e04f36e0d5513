//! The ranks of a communicator, and what its calls share.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "shm")]
use super::allocations::Allocations;
use super::communicator::Communicator;
use super::device_calls::{DeviceMonitor, DeviceState};
use super::tuning::{self, TuningCache};
use crate::bootstrap::config::Key;
use crate::group::context::{Context, Waiter};
use crate::types::error::{Result, error};

/// What a group needs from the layer that knows the settings and the backends. Every group of a job has the same one.
pub(crate) trait Connector: Send + Sync {
    /// Connects a backend for a group, whose ranks all call this together.
    fn connect(&self, group: &Group) -> Result<Box<dyn Communicator>>;

    /// See [`Communicator::grow`].
    fn grow(&self, group: &Group, wait: Duration) -> Result<Option<Box<dyn Communicator>>>;

    /// Stops taking the requests of newcomers, if this rank has been doing that.
    fn close_wait_list(&self);
}

/// The ranks of a communicator. A backend gets one at connect, and keeps it for as long as it lives.
pub struct Group {
    pub(crate) context: Context,
    shared: Arc<Shared>,
}

/// The state that all views of one group share, whichever threads and backends hold them.
struct Shared {
    connector: Arc<dyn Connector>,
    tuning_cache: Arc<TuningCache>,
    #[cfg(feature = "shm")]
    allocations: Allocations,
    device: DeviceState,
}

impl Group {
    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.context.rank()
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.context.size()
    }

    /// The name of the backend in use, which is never `auto`.
    pub fn backend(&self) -> &str {
        self.context.backend()
    }

    /// The lowest rank on the same host as `rank`, or `None` if there is no such rank.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        self.context.host_of(rank)
    }

    /// The address at which the other ranks reach the host of `rank`, or `None` if there is no such rank. It is loopback in
    /// a job on one host.
    pub fn address_of(&self, rank: usize) -> Option<IpAddr> {
        let listed = self.context.control().node.roster.addresses.get(self.job_rank(rank)?);
        Some(listed.map_or(Ipv4Addr::LOCALHOST.into(), SocketAddr::ip))
    }

    /// The number that `rank` had in the communicator that this one was split, shrunk or grown from. It is `None` for a
    /// newcomer, or if there is no such rank.
    pub fn former_rank(&self, rank: usize) -> Option<usize> {
        self.context.control().membership.former_ranks.get(rank).copied()
    }

    /// The number that `rank` had at [`connect`](crate::connect) or after the last [`grow`](Communicator::grow), or
    /// `None` if there is no such rank.
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        self.context.job_rank(rank)
    }

    /// Writes this rank's last calls, in all its groups, to the folder that `trace_dir` names. Returns the file's path.
    /// A failure writes the same file without being asked.
    pub fn write_trace(&self) -> Result<PathBuf> {
        self.context.check_process().and_then(|()| self.context.control().node.write_trace())
    }

    /// Saves what the tuner has found so far in the folder that `profile_dir` names, and returns the file's path. Call it
    /// on rank 0. Later groups with the same backend, hardware and layout then start from those choices.
    pub fn write_profile(&self) -> Result<PathBuf> {
        self.context.check_process()?;
        let node = &self.context.control().node;
        let folder = node.profile_dir.as_ref().ok_or_else(|| error!(InvalidArgument, "profile_dir is not set"))?;
        tuning::write(self.tuning_cache(), folder).map_err(|error| node.origins.name_file(&[Key::ProfileDir], error))
    }

    /// For backends: returns the means to wait during the current call. Make one for each call, as it holds the
    /// deadline.
    #[inline]
    pub fn waiter(&self) -> Waiter<'_> {
        self.context.waiter()
    }

    /// For backends, while connecting: gives every rank the `bytes` of every rank, in rank order. The limit is 16 KiB.
    pub fn exchange(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.context.exchange(bytes)
    }

    /// Returns a monitor of this group's device calls, if the backend is `nccl` or `rccl`. Other backends need none,
    /// since they find a call's failure before the call returns.
    pub fn device_monitor(&self) -> Option<DeviceMonitor> {
        self.device().calls().map(|calls| DeviceMonitor::new(calls, self.context.owner_process()))
    }
}

impl Group {
    /// Makes a group that has yet to connect a backend.
    pub(crate) fn new(context: Context, connector: Arc<dyn Connector>) -> Self {
        let shared = Shared {
            connector,
            tuning_cache: Arc::default(),
            #[cfg(feature = "shm")]
            allocations: Allocations::default(),
            device: DeviceState::default(),
        };
        Self { context, shared: Arc::new(shared) }
    }

    fn with_context(&self, context: Context) -> Self {
        Self { context, shared: Arc::clone(&self.shared) }
    }

    /// Returns a second view of the same group, for another thread or backend.
    pub(crate) fn clone_view(&self) -> Self {
        self.with_context(self.context.clone_view())
    }

    /// Returns a view of the same group whose messages give `name` as the backend.
    pub(crate) fn for_backend(&self, name: &str) -> Self {
        self.with_context(self.context.for_backend(name))
    }

    pub(crate) fn connector(&self) -> &Arc<dyn Connector> {
        &self.shared.connector
    }

    pub(crate) fn tuning_cache(&self) -> &Arc<TuningCache> {
        &self.shared.tuning_cache
    }

    #[cfg(feature = "shm")]
    #[inline]
    pub(crate) fn allocations(&self) -> &Allocations {
        &self.shared.allocations
    }

    pub(crate) fn device(&self) -> &DeviceState {
        &self.shared.device
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.context.fmt(f)
    }
}
