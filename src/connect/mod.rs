//! Joins a job and connects a backend for it. This is the only layer that knows the built-in backends.
//!
//! [`connect`] is where a program starts, and the [`registry`] finds the backend that its settings name. [`job`] holds what
//! the groups of one job share, and [`grow`] admits newcomers.

mod grow;
mod job;
mod registry;

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use self::job::Job;
pub use self::registry::{backends, register};
use crate::bootstrap::config::{Config, MAX_RANKS, StoreKind};
use crate::bootstrap::join::{self, Roster};
use crate::bootstrap::store::MemoryStore;
use crate::comm::communicator::Communicator;
use crate::group::control::Membership;
use crate::group::status::Notice;
use crate::types::error::{Error, OrFail, Result, error, require};

/// Joins the job that `config` describes. Returns once all its ranks have, or fails at the timeout.
///
/// With the setting `join`, it waits instead until a running job admits it by [`grow`](Communicator::grow).
pub fn connect(config: &Config) -> Result<Box<dyn Communicator>> {
    let (start, candidates) = (Instant::now(), registry::candidates(config).inspect_err(|_| join::abandon(config))?);
    let formed = match config.world_size {
        _ if config.join => return grow::join_running(config, &candidates, start),
        1 => (Roster::alone()?, None),
        _ => {
            let _notice = Notice::of_waiting_process(config).publish();
            join::join(config, start).map(|(roster, listener)| (roster, Some(listener)))?
        }
    };
    let job = Job::new(config.clone(), candidates, None);
    job.connect_whole(&job.start(formed, Membership::whole_job(config.world_size), start)?, config.timeout)
}

/// Makes a whole job inside this process: one communicator for each of `ranks` threads, in rank order.
///
/// The rank, size, address, interface, store and `join` in `config` are ignored.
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
    let job =
        Config { world_size: ranks, store_kind, is_one_host: true, interface: None, join: false, ..config.clone() };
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
