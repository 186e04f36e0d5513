//! What all the groups of one rank share: the control thread, and a context id for each group.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::monitor::Monitor;
use super::{Control, thread};
use crate::bootstrap::config::{Config, Interrupt};
use crate::bootstrap::join::Roster;
use crate::bootstrap::net::Listener;
use crate::group::failure::{Doing, Machine, Member, Post};
use crate::group::trace::TraceFolder;
use crate::platform::os::fork::Birth;
use crate::platform::os::{poll::Waker, process};
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result};

/// How many failed groups are kept after they are dropped, for their traces and for ranks that ask late.
const REMEMBERED: usize = 16;

pub(super) enum Command {
    Send(Arc<Control>, Member, Post),
    Ask(Arc<Control>, Member),
    OpenLane(Arc<Control>, usize, u8),
    StepProtocol(Arc<Control>),
    Leave(Arc<Control>),
    WriteTrace,
    Stop,
}

#[derive(Default)]
struct Contexts {
    live: HashMap<u64, Arc<Control>>,
    departed: VecDeque<Arc<Control>>,
}

pub(super) enum ContextLookup {
    Live(Arc<Control>),
    Departed(Arc<Control>),
    Empty,
}

pub(crate) struct Node {
    /// The rank in the job.
    pub rank: usize,
    pub roster: Roster,
    pub birth: Birth,
    pub interrupt: Interrupt,
    /// How long leaving may wait for what has been sent to arrive.
    pub(super) timeout: Duration,
    pub host_timeout: Duration,
    pub profile_dir: Option<PathBuf>,
    pub(super) traces: Option<TraceFolder>,
    pub(super) commands: Mutex<Vec<Command>>,
    context_ids: Mutex<Contexts>,
    pub(super) monitor: Arc<Monitor>,
    /// A job of one rank has none.
    thread: Mutex<Option<JoinHandle<()>>>,
}

static RUNNING: Mutex<Vec<Weak<Node>>> = Mutex::new(Vec::new());

/// A program that calls `exit` without dropping its communicators has still left in good order.
extern "C" fn leave_all() {
    // In a forked child the lock may be held for ever, by a thread that is not there.
    let Ok(running) = RUNNING.try_lock() else { return };
    running.iter().filter_map(Weak::upgrade).for_each(|node| node.stop());
}

/// Keeps the control thread running. Dropping it leaves the job.
pub(crate) struct NodeGuard(pub Arc<Node>);

impl NodeGuard {
    /// Returns the first context id, which is number 0 on every rank.
    pub fn start(config: &Config, roster: Roster, listener: Option<Listener>) -> Result<Reservation> {
        let waker = listener.as_ref().map(|_| Waker::new()).transpose().or_fail("start the control thread")?;
        let machine = Machine::new(config.rank, roster.hosts.len(), config.host_timeout);
        let node = Arc::new(Node {
            rank: config.rank,
            traces: config.trace_dir.as_deref().map(|folder| TraceFolder::new(folder, roster.job, config.rank)),
            roster,
            birth: Birth::here(),
            interrupt: config.interrupt.clone(),
            timeout: config.timeout,
            host_timeout: config.host_timeout,
            profile_dir: config.profile_dir.clone(),
            commands: Mutex::new(Vec::with_capacity(64)),
            context_ids: Mutex::default(),
            monitor: Arc::new(Monitor::new(machine, waker)),
            thread: Mutex::new(None),
        });
        let first = Arc::new(Self(Arc::clone(&node))).reserve();
        if let Some(listener) = listener {
            let shared = Arc::clone(&node);
            let thread = process::spawn_quiet("anyccl-control", move || thread::run(&shared, listener));
            *lock(&node.thread) = Some(thread.or_fail("start the control thread")?);

            static HOOK: Once = Once::new();
            HOOK.call_once(|| process::at_exit(leave_all));
            let mut running = lock(&RUNNING);
            running.retain(|node| node.strong_count() > 0);
            running.push(Arc::downgrade(&node));
        }
        Ok(first)
    }

    pub fn reserve(self: &Arc<Self>) -> Reservation {
        Reservation { node_guard: Arc::clone(self), context_id: self.0.monitor.change(Machine::reserve) }
    }
}

impl Drop for NodeGuard {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// A context id whose number the others may be told. What they send to it is kept until the group is there.
pub(crate) struct Reservation {
    pub(super) node_guard: Arc<NodeGuard>,
    pub context_id: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.node_guard.0.monitor.change(|machine| machine.release(self.context_id));
    }
}

impl Node {
    pub(super) fn command(&self, command: Command) {
        if let Some(waker) = &self.monitor.waker {
            lock(&self.commands).push(command);
            waker.wake();
        }
    }

    /// Leaves every group, says goodbye and ends the control thread.
    fn stop(&self) {
        if self.birth.is_here() {
            self.live_groups().iter().for_each(Control::leave);
            self.command(Command::Stop);
            drop(lock(&self.thread).take().map(JoinHandle::join));
            // Each of these holds the node.
            lock(&self.context_ids).departed.clear();
            lock(&self.commands).clear();
        }
    }

    pub(super) fn context_id(&self, context_id: u64) -> ContextLookup {
        let context_ids = lock(&self.context_ids);
        let departed = || context_ids.departed.iter().find(|control| control.context_id() == context_id).cloned();
        match context_ids.live.get(&context_id) {
            Some(control) => ContextLookup::Live(Arc::clone(control)),
            None => departed().map_or(ContextLookup::Empty, ContextLookup::Departed),
        }
    }

    pub(super) fn admit(&self, control: &Arc<Control>) {
        lock(&self.context_ids).live.insert(control.context_id(), Arc::clone(control));
    }

    /// Returns whether the group was still live.
    pub(super) fn retire(&self, control: &Control, is_remembered: bool) -> bool {
        let mut context_ids = lock(&self.context_ids);
        let Some(control) = context_ids.live.remove(&control.context_id()) else { return false };
        context_ids.departed.extend(is_remembered.then_some(control));
        if context_ids.departed.len() > REMEMBERED {
            context_ids.departed.pop_front();
        }
        true
    }

    pub(super) fn live_groups(&self) -> Vec<Arc<Control>> {
        lock(&self.context_ids).live.values().cloned().collect()
    }

    /// Oldest first.
    pub(super) fn known_groups(&self) -> Vec<Arc<Control>> {
        let context_ids = lock(&self.context_ids);
        let mut groups: Vec<_> = context_ids.live.values().chain(&context_ids.departed).cloned().collect();
        groups.sort_by_key(|control| control.context_id());
        groups
    }

    /// The program has recovered, so an earlier failure no longer explains its absence from any group.
    pub fn forget_failure_causes(&self) {
        self.live_groups().iter().for_each(|control| *lock(&control.failure_cause) = None);
    }

    /// What may keep this rank from a group in which it is doing nothing.
    pub(super) fn distraction(&self) -> Doing {
        let precedence = |doing: &Doing| match doing {
            Doing::WaitingFor(_) => Some(0),
            Doing::Expecting(_) => Some(1),
            Doing::WaitingForDevice => Some(2),
            _ => None,
        };
        let waits = self.live_groups().into_iter().map(|control| control.long_wait());
        waits.filter(|doing| precedence(doing).is_some()).min_by_key(precedence).unwrap_or(Doing::Nothing)
    }
}
