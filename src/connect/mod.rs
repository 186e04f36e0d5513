//! Joins a job and connects a backend for it. This is the only layer that knows the built-in backends.
//!
//! [`connect`] is where a program starts, and the [`registry`] finds the backend that its settings name.

mod registry;

use std::sync::{Arc, Once, OnceLock};
use std::thread;
use std::time::Instant;

pub use self::registry::{backends, register};
use crate::bootstrap::config::{Config, MAX_RANKS, Network, StoreKind};
use crate::bootstrap::join::{self, Roster};
use crate::bootstrap::store::MemoryStore;
use crate::comm::backend;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::comm::regroup;
use crate::group::context::Context;
use crate::group::control::{GroupGuard, Membership, NodeGuard};
use crate::types::device_kind::DeviceKind;
use crate::types::error::{Error, OrFail, Result, error, require};

/// Joins the job that `config` describes. Returns once all its ranks have, or fails at the timeout.
pub fn connect(config: &Config) -> Result<Box<dyn Communicator>> {
    let (start, mut candidates) =
        (Instant::now(), registry::candidates(config).inspect_err(|_| join::abandon(config))?);
    let (roster, listener) = match config.world_size {
        1 => (Roster::alone()?, None),
        _ => join::join(config, start).map(|(roster, listener)| (roster, Some(listener)))?,
    };
    let membership = Membership::whole_job(config.world_size);
    let guard = GroupGuard::new(NodeGuard::start(config, roster, listener)?, membership, config.rank);
    // The store has done its work, and a program's own may hold much.
    let (settings, common) =
        (Config { store_kind: StoreKind::Master, ..config.clone() }, Arc::new(OnceLock::<Vec<_>>::new()));
    let backends = Arc::clone(&common);
    let connector = move |group: &Group| {
        let (candidates, mut reason) = (backends.get().map_or(&[][..], Vec::as_slice), None);
        let passed_over = |error: &Error| reason = Some(error.to_string());
        let communicator = backend::connect_first(candidates, &settings, |name| group.for_backend(name), passed_over)?;
        warn_of_staging(
            communicator.group(),
            &settings,
            reason.filter(|_| DeviceKind::of_backend(candidates[0].name()).is_some()),
        );
        Ok(communicator)
    };
    let group = Group::new(Context::new(guard, config.timeout, start), Arc::new(connector));

    // Ranks may have been built with different features, so they try only what all of them have.
    let names: Vec<_> = candidates.iter().map(|backend| backend.name().to_owned()).collect();
    let everyones = group
        .context
        .agree(Ok(names))
        .and_then(|all| group.context.await_links().map(|()| all))
        .map_err(|error| group.context.fail(error))?;
    candidates.retain(|backend| everyones.iter().all(|names| names.iter().any(|name| name == backend.name())));
    common.get_or_init(|| candidates);
    let communicator = regroup::connect(&group).map_err(|error| group.context.fail(error))?;
    let backend = communicator.group().backend();
    if config.has_tls() && !matches!((backend, config.network), ("shm" | "tcp", _) | ("hybrid", Network::Tcp)) {
        tracing::warn!("TLS covers anyccl's own connections only, and {backend} sends data over others");
    }
    Ok(communicator)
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

/// Makes a whole job inside this process: one communicator for each of `ranks` threads, in rank order.
///
/// The rank, size, address, interface and store in `config` are ignored.
///
/// ```
/// let ranks = anyccl::connect_local(&anyccl::Config::default(), 4)?;
/// let threads: Vec<_> = ranks.into_iter().map(|mut comm| std::thread::spawn(move || comm.barrier())).collect();
/// threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
/// # Ok::<(), anyccl::Error>(())
/// ```
pub fn connect_local(config: &Config, ranks: usize) -> Result<Vec<Box<dyn Communicator>>> {
    require!((1..=MAX_RANKS).contains(&ranks), "there are {ranks} ranks; expected 1 to {MAX_RANKS}");
    let store = Arc::new(MemoryStore::default());
    let store_kind = StoreKind::Store(store.clone());
    let job = Config { world_size: ranks, store_kind, is_one_host: true, interface: None, ..config.clone() };
    let record = |error: Error| drop(store.failure.set(error));
    let communicators = thread::scope(|scope| {
        let start = |rank| {
            let config = Config { rank, local_rank: Some(rank), ..job.clone() };
            let thread = thread::Builder::new().spawn_scoped(scope, move || connect(&config).map_err(record).ok());
            thread.or_fail("start a thread").map_err(record).ok()
        };
        let threads: Vec<_> = (0..ranks).map_while(start).collect();
        let joined =
            threads.into_iter().map(|thread| thread.join().map_err(|_| record(error!(Backend, "a backend panicked"))));
        joined.flatten().flatten().collect()
    });
    store.failure.get().cloned().map_or(Ok(communicators), Err)
}
