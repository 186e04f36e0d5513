//! Starts this rank's part in a job that has formed, and connects a backend for each of the job's groups.

use std::sync::{Arc, Mutex, Once, OnceLock};
use std::time::{Duration, Instant};

use crate::bootstrap::config::{Config, Network, StoreKind};
use crate::bootstrap::join::{Roster, WaitList};
use crate::bootstrap::net::Listener;
use crate::comm::backend::{self, Backend};
use crate::comm::communicator::Communicator;
use crate::comm::group::{Connector, Group};
use crate::comm::regroup;
use crate::group::context::Context;
use crate::group::control::{GroupGuard, Membership, NodeGuard};
use crate::platform::os::fork::NotInherited;
use crate::platform::sync::lock;
use crate::types::device_kind::DeviceKind;
use crate::types::error::{Error, Result, error};

/// The wait list, while this rank keeps it. A grown job takes it over.
pub(super) type KeptList = Arc<NotInherited<Mutex<Option<Arc<WaitList>>>>>;

/// What all of this rank's groups in one job share.
pub(super) struct Job {
    pub config: Config,
    /// The backends that the settings allow on this rank, best first.
    pub candidates: Vec<Arc<dyn Backend>>,
    /// Those of the candidates that all ranks have.
    common: OnceLock<Vec<Arc<dyn Backend>>>,
    pub wait_list: KeptList,
}

impl Job {
    pub fn new(mut config: Config, candidates: Vec<Arc<dyn Backend>>, wait_list: Option<&KeptList>) -> Arc<Self> {
        // A broadcast is for `connect` alone, and the program's closure may hold much.
        if let StoreKind::Broadcast(broadcast) = &mut config.store_kind {
            *broadcast = Arc::new(|_| Err(error!(Unsupported, "the job has formed")));
        }
        let wait_list = wait_list.cloned().unwrap_or_else(|| Arc::new(NotInherited::new(Mutex::default())));
        Arc::new(Self { config, candidates, common: OnceLock::new(), wait_list })
    }

    /// Starts the control thread, and returns the group of the whole job.
    pub fn start(
        self: &Arc<Self>,
        (roster, listener): (Roster, Option<Listener>),
        membership: Membership,
        since: Instant,
    ) -> Result<Group> {
        let guard = GroupGuard::new(NodeGuard::start(&self.config, roster, listener)?, membership, self.config.rank);
        Ok(Group::new(Context::new(guard, self.config.timeout, since), Arc::clone(self) as _))
    }

    /// Connects the group that [`start`](Self::start) has made. The ranks get `link_within` to reach each other.
    pub fn connect_whole(&self, group: &Group, link_within: Duration) -> Result<Box<dyn Communicator>> {
        let (context, call) = (&group.context, group.context.snapshot());
        context.restore(call.with_timeout(link_within));
        // Ranks may have been built with different features, so they try only what all of them have.
        let names: Vec<_> = self.candidates.iter().map(|backend| backend.name().to_owned()).collect();
        let linked = context.agree(Ok(names)).and_then(|all| context.await_links().map(|()| all));
        let everyones = linked.map_err(|error| context.fail(error))?;
        context.restore(call);
        let is_common = |name: &str| everyones.iter().all(|names| names.iter().any(|theirs| theirs == name));
        self.common.get_or_init(|| self.candidates.iter().filter(|one| is_common(one.name())).cloned().collect());
        let communicator = regroup::connect(group).map_err(|error| context.fail(error))?;
        let (backend, network) = (communicator.group().backend(), self.config.network);
        if self.config.has_tls() && !matches!((backend, network), ("shm" | "tcp", _) | ("hybrid", Network::Tcp)) {
            tracing::warn!("TLS covers anyccl's own connections only, and {backend} sends data over others");
        }
        Ok(communicator)
    }
}

impl Connector for Job {
    fn connect(&self, group: &Group) -> Result<Box<dyn Communicator>> {
        let (candidates, mut reason) = (self.common.get().map_or(&[][..], Vec::as_slice), None);
        let passed_over = |error: &Error| reason = Some(error.to_string());
        let connected = backend::connect_first(candidates, &self.config, |name| group.for_backend(name), passed_over)?;
        let reason = reason.filter(|_| DeviceKind::of_backend(candidates[0].name()).is_some());
        warn_of_staging(connected.group(), &self.config, reason);
        Ok(connected)
    }

    fn grow(&self, group: &Group, wait: Duration) -> Result<Option<Box<dyn Communicator>>> {
        self.admit_newcomers(group, wait)
    }

    fn close_wait_list(&self) {
        // Dropping the list waits for its thread, so the lock is released first.
        let list = lock(&self.wait_list).take();
        drop(list);
    }
}

/// A job that `auto` has left without its vendor's library is many times slower, and nothing else would show why.
fn warn_of_staging(group: &Group, config: &Config, reason: Option<String>) {
    // A framework connects a job for each of its groups.
    static ONCE: Once = Once::new();
    let Some(vendor) = config.device.kind.map(|kind| kind.properties().backend) else { return };
    let is_staged = config.backend == "auto" && group.device_monitor().is_none();
    if is_staged && group.rank() == 0 && group.size() > 1 && group.context.control().membership.is_whole_job() {
        let reason = reason.unwrap_or_else(|| match config.exact_order {
            true => format!("{vendor} cannot reduce in exact_order"),
            false => format!("some rank was built without the Cargo feature `{vendor}`"),
        });
        let backend = group.backend();
        ONCE.call_once(|| {
            tracing::warn!("device buffers are staged through the host, over {backend}, which is slow: {reason}")
        });
    }
}
