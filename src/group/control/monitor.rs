//! Runs the failure machine by the real clock, for any thread.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::group::failure::{Action, Machine};
use crate::platform::os::fork::OwnerProcess;
use crate::platform::os::poll::Waker;
use crate::platform::sync::lock;

/// The failure machine behind a lock. The closures that are given the machine must not log or drop a group, since
/// either may need the machine again.
pub(super) struct Monitor {
    machine: Mutex<Machine>,
    epoch: Instant,
    /// Whether the actions that the control thread is carrying out include the delivery of a message.
    is_delivering: AtomicBool,
    pub owner_process: OwnerProcess,
    /// Wakes the control thread, which a job of one rank does not have.
    pub waker: Option<Waker>,
}

fn has_delivery(actions: &[Action]) -> bool {
    actions.iter().any(|action| matches!(action, Action::Deliver { .. }))
}

impl Monitor {
    pub fn new(machine: Machine, waker: Option<Waker>) -> Self {
        Self {
            machine: Mutex::new(machine),
            epoch: Instant::now(),
            is_delivering: AtomicBool::new(false),
            owner_process: OwnerProcess::current(),
            waker,
        }
    }

    pub fn read<T>(&self, read: impl FnOnce(&Machine) -> T) -> T {
        read(&lock(&self.machine))
    }

    /// Changes the machine from one of the program's threads, and wakes the control thread to carry out the resulting
    /// actions.
    pub fn change<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let result = self.run(change);
        match &self.waker {
            Some(waker) => waker.wake(),
            None => lock(&self.machine).actions.clear(),
        }
        result
    }

    /// Changes the machine without waking the control thread, which is for that thread's own use.
    pub fn run<T>(&self, change: impl FnOnce(&mut Machine) -> T) -> T {
        let mut machine = lock(&self.machine);
        machine.advance(self.epoch.elapsed());
        let result = change(&mut machine);
        machine.tick();
        result
    }

    /// Exchanges an empty list for the machine's actions. The caller has to carry them out, and call this again.
    pub fn take_actions(&self, actions: &mut Vec<Action>) {
        let mut machine = lock(&self.machine);
        std::mem::swap(actions, &mut machine.actions);
        self.is_delivering.store(has_delivery(actions), Ordering::SeqCst);
    }

    /// Whether messages have arrived that their groups cannot see yet. The machine knows of a rank's departure at once,
    /// while what that rank sent just before may still be among these.
    pub fn has_undelivered(&self) -> bool {
        self.read(|machine| has_delivery(&machine.actions) || self.is_delivering.load(Ordering::SeqCst))
    }

    /// Converts a time to a number that fits an atomic: the microseconds since the monitor was created.
    pub fn stamp(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.epoch).as_micros() as u64
    }

    /// How soon the machine has to be run even if nothing happens.
    pub fn due_in(&self) -> Option<Duration> {
        self.read(Machine::due).map(|due| due.saturating_sub(self.epoch.elapsed()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::failure::{Member, Payload};

    #[test]
    fn a_message_is_undelivered_until_its_action_has_been_carried_out() {
        let monitor = Monitor::new(Machine::new(0, 2, Duration::MAX), None);
        let (from, payload) = (Member { node: 1, context_id: 0 }, Payload::Exchange { serial: 0, items: Vec::new() });
        monitor.run(|machine| machine.actions.push(Action::Deliver { from, context_id: 0, payload }));
        let after_taking = || {
            monitor.take_actions(&mut Vec::new());
            monitor.has_undelivered()
        };
        assert_eq!([monitor.has_undelivered(), after_taking(), after_taking()], [true, true, false]);
    }
}
