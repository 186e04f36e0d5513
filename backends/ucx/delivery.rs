//! Makes sure that what a rank has sent has arrived, before it closes a group or exits.
//!
//! A send returns once UCX has copied the message, which may then still be in a socket or a network card's queue. Once
//! the receiver's UCX has taken the message in, it no longer needs the sender or the link.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Once, Weak};

use super::endpoints::Endpoints;
use super::requester::{LockedRequester, Request, Requester};
use crate::backends::sys::ucp::Status;
use crate::group::context::Context;
use crate::platform::os::fork::OwnerProcess;
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::error::ErrorKind;

static OPEN: Mutex<Vec<(OwnerProcess, Weak<Endpoints>)>> = Mutex::new(Vec::new());

/// Registers `endpoints` for delivery at exit, in case the program exits without dropping its communicator.
pub(super) fn deliver_at_exit(endpoints: &Arc<Endpoints>) {
    static HOOK: Once = Once::new();
    // Hooks run in reverse order, so this one comes before the goodbye on the control links.
    HOOK.call_once(|| process::at_exit(deliver_all));
    let mut open = lock(&OPEN);
    open.retain(|(_, other)| other.strong_count() > 0);
    open.push((OwnerProcess::current(), Arc::downgrade(endpoints)));
}

extern "C" fn deliver_all() {
    // In a forked child the lock may be held for ever, by a thread that is not there.
    let Ok(open) = OPEN.try_lock() else { return };
    let own: Vec<_> = open
        .iter()
        .filter(|(owner_process, _)| owner_process.is_current())
        .filter_map(|(_, weak)| weak.upgrade())
        .collect();
    if own.is_empty() {
        return;
    }
    // The work is done on a new thread, since this one's thread-local variables have been destroyed, and a log
    // subscriber may need its own.
    let thread = process::spawn_without_signals("anyccl-exit", move || {
        // Nothing is closed, since other threads may still be in calls.
        let reachable = own.into_iter().filter(|endpoints| endpoints.shared.can_be_locked());
        let mut requesters: Vec<_> = reachable.map(|endpoints| ManuallyDrop::new(Requester::new(endpoints))).collect();
        requesters.iter_mut().for_each(|requester| requester.deliver());
        requesters.iter().for_each(|requester| requester.endpoints.shared.lock().is_exiting = true);
    });
    drop(thread.map(|thread| thread.join()));
}

impl Requester {
    /// Waits until each peer has all that was sent to it, or has gone, or the timeout has passed.
    pub(super) fn deliver(&mut self) {
        let endpoints = Arc::clone(&self.endpoints);
        let context = lock(&endpoints.context);
        // After a failure the peers' calls fail too, so they have no use for the data.
        if endpoints.is_connected.load(Ordering::Relaxed)
            && context.own_failure().is_none()
            && context.control().failure_cause().is_none()
            && let Ok(mut locked) = self.lock()
        {
            context.begin("close", None, None);
            context.start_clock();
            locked.deliver(&context);
        }
    }
}

impl LockedRequester<'_> {
    fn deliver(&mut self, context: &Context) {
        let mut probes: Vec<(usize, Request)> = Vec::new();
        for peer in 0..context.size() {
            let is_suspect = self.state().suspects.contains(&context.control().member(peer).node);
            if self.endpoints.has_sent[peer].swap(false, Ordering::Relaxed)
                && !is_suspect
                && context.check_can_send([peer].into_iter()).is_ok()
            {
                probes.push((peer, self.send_probe(peer, true)));
            }
        }
        let mut waiter = context.waiter();
        for (peer, probe) in probes {
            while self.status(probe) == Status::IN_PROGRESS && self.endpoints.status(peer) == Status::OK {
                // The peer may be closing too, and waiting for us.
                self.answer_probes();
                let Err(error) = self.pause(&mut waiter, peer) else { continue };
                if error.kind() == ErrorKind::Timeout && context.own_failure().is_none() {
                    tracing::warn!("rank {peer} may not have received all that was sent to it: {error}");
                }
                if self.has_stopped() || context.check_can_send([peer].into_iter()).is_ok() {
                    return waiter.progressed();
                }
                break;
            }
        }
        self.answer_probes();
        waiter.progressed();
    }
}
