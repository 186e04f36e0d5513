use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::command::Command;
use super::group_table::GroupTable;
use super::monitor::Monitor;
use crate::bootstrap::config::{Config, Interrupt, Origins};
use crate::bootstrap::join::Roster;
use crate::bootstrap::net::Authenticator;
use crate::group::failure::Machine;
use crate::group::trace::TraceFolder;
use crate::platform::os::fork::OwnerProcess;
use crate::platform::os::poll::Waker;
use crate::platform::sync::lock;

/// What all the groups of one rank share. A node is one rank of the job, and not a host.
///
/// `G` is the rank's state in one group, which the node only stores.
pub(crate) struct Node<G> {
    /// The rank in the job.
    pub rank: usize,
    pub roster: Roster,
    /// The credentials of the job's connections.
    pub auth: Authenticator,
    pub owner_process: OwnerProcess,
    pub interrupt: Interrupt,
    /// How long leaving may wait for what has been sent to arrive.
    pub(super) timeout: Duration,
    pub host_timeout: Duration,
    pub profile_dir: Option<PathBuf>,
    /// Where the settings came from, for errors about their folders.
    pub origins: Origins,
    pub(super) traces: Option<TraceFolder>,
    pub(super) commands: Mutex<Vec<Command<G>>>,
    pub(super) groups: GroupTable<G>,
    pub(super) monitor: Arc<Monitor>,
    /// The control thread, which a job of one rank does not have.
    pub(super) thread: Mutex<Option<JoinHandle<()>>>,
}

impl<G> Node<G> {
    /// `waker` wakes the control thread, if there will be one.
    pub(super) fn new(config: &Config, roster: Roster, auth: Authenticator, waker: Option<Waker>) -> Self {
        let machine = Machine::new(config.rank, roster.hosts.len(), config.host_timeout);
        Self {
            rank: config.rank,
            traces: config.trace_dir.as_deref().map(TraceFolder::new),
            roster,
            auth,
            owner_process: OwnerProcess::current(),
            interrupt: config.interrupt.clone(),
            timeout: config.timeout,
            host_timeout: config.host_timeout,
            profile_dir: config.profile_dir.clone(),
            origins: config.origins.clone(),
            commands: Mutex::new(Vec::with_capacity(64)),
            groups: GroupTable::new(),
            monitor: Arc::new(Monitor::new(machine, waker)),
            thread: Mutex::new(None),
        }
    }

    /// Queues a command and wakes the control thread. In a job of one rank this does nothing.
    pub(super) fn command(&self, command: Command<G>) {
        if let Some(waker) = &self.monitor.waker {
            lock(&self.commands).push(command);
            waker.wake();
        }
    }
}
