//! The guards that start and end a rank's part in the job and in each group.

use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::JoinHandle;

use super::command::Command;
use super::group::Control;
use super::membership::Membership;
use super::node::Node;
use super::thread;
use crate::bootstrap::config::Config;
use crate::bootstrap::join::Roster;
use crate::bootstrap::net::{Authenticator, Listener};
use crate::group::failure::Machine;
use crate::group::status::Notice;
use crate::platform::os::{poll::Waker, process};
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result};

/// The nodes of this process that have a control thread.
static RUNNING: Mutex<Vec<Weak<Node<Control>>>> = Mutex::new(Vec::new());

/// Leaves every job when the process exits, so that a program that calls `exit` without dropping its communicators has
/// still left in good order.
extern "C" fn leave_all() {
    // In a forked child the lock may be held for ever, by a thread that is not there.
    let Ok(running) = RUNNING.try_lock() else { return };
    running.iter().filter_map(Weak::upgrade).for_each(|node| leave_job(&node));
}

/// Leaves every group, says goodbye and ends the control thread.
fn leave_job(node: &Node<Control>) {
    if node.owner_process.is_current() {
        node.groups.live().iter().for_each(Control::leave);
        node.command(Command::Stop);
        drop(lock(&node.thread).take().map(JoinHandle::join));
        // Departed groups and queued commands hold references to the node, which would keep it alive for ever.
        node.groups.forget_departed();
        lock(&node.commands).clear();
    }
}

/// Keeps the control thread running. Dropping it leaves the job.
pub(crate) struct NodeGuard(pub Arc<Node<Control>>);

impl NodeGuard {
    /// Sets up this rank's node, and starts the control thread if there is a `listener`. Returns the first context id,
    /// which is 0 on every rank.
    pub fn start(config: &Config, roster: Roster, listener: Option<Listener>) -> Result<Reservation> {
        let waker = listener.as_ref().map(|_| Waker::new()).transpose().or_fail("start the control thread")?;
        let auth = listener.as_ref().map_or_else(|| Authenticator::default().for_job(roster.job), |it| it.auth.clone());
        let node = Arc::new(Node::new(config, roster, auth, waker));
        let first = Arc::new(Self(Arc::clone(&node))).reserve();
        if let Some(listener) = listener {
            let (shared, notice) = (Arc::clone(&node), Notice::of_rank(config, &node.roster, &node.auth).publish());
            let thread = process::spawn_without_signals("anyccl-control", move || {
                thread::run(&shared, listener);
                drop(notice);
            });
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
        leave_job(&self.0);
    }
}

/// A context id that the other ranks may be told. What they send to it is kept until its group has been joined.
pub(crate) struct Reservation {
    node_guard: Arc<NodeGuard>,
    pub context_id: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.node_guard.0.monitor.change(|machine| machine.release(self.context_id));
    }
}

/// Keeps this rank in a group. Dropping it leaves the group.
pub(crate) struct GroupGuard {
    pub control: Arc<Control>,
    pub node_guard: Arc<NodeGuard>,
}

impl GroupGuard {
    /// Joins a group as `rank`, under the reserved context id.
    pub fn new(reservation: Reservation, membership: Membership, rank: usize) -> Self {
        let node_guard = Arc::clone(&reservation.node_guard);
        let control = Arc::new(Control::new(&node_guard.0, reservation.context_id, membership, rank));
        // The group must be in the table first, since joining delivers the messages that have come for its context id.
        control.node.groups.insert(control.context_id(), Arc::clone(&control));
        control.health.join(Arc::clone(&control.membership.members));
        Self { control, node_guard }
    }
}

impl Drop for GroupGuard {
    fn drop(&mut self) {
        self.control.leave();
    }
}
