//! How the control thread ends. It first sees to it that what the program has sent arrives, and then says goodbye.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::thread::Thread;
use crate::group::failure::Machine;
use crate::platform::os::socket;

pub(super) struct Stopping {
    since: Instant,
    /// When the goodbyes were said, and the nodes for which the kernel does not have them yet.
    farewell: Option<(Instant, BTreeSet<usize>)>,
}

impl Stopping {
    pub fn new() -> Self {
        Self { since: Instant::now(), farewell: None }
    }

    /// No event tells that the kernel has delivered something.
    pub fn due_in(&self) -> Duration {
        (self.since.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50))
    }
}

impl Thread<'_> {
    pub fn may_stop(&mut self) -> bool {
        let (monitor, Some(mut stopping)) = (&self.node.monitor, self.stopping.take()) else { return false };
        if stopping.farewell.is_none() && (self.has_delivered_all() || stopping.since.elapsed() >= self.node.timeout) {
            monitor.run(Machine::say_goodbye);
            self.carry_out_actions();
            stopping.farewell = Some((Instant::now(), monitor.read(|machine| machine.nodes_owed_packets().collect())));
        }
        let is_done = stopping.farewell.as_mut().is_some_and(|(since, untold)| {
            let owed: BTreeSet<_> = monitor.read(|machine| machine.nodes_owed_packets().collect());
            untold.retain(|&node| owed.contains(&node) && self.links.flushed(node).is_none());
            untold.is_empty() || since.elapsed() >= monitor.read(Machine::patience)
        });
        self.stopping = Some(stopping);
        is_done
    }

    /// A rank that is stopped acknowledges nothing, but its kernel keeps what has come for it.
    fn has_delivered_all(&self) -> bool {
        let owed: Vec<_> = self.node.monitor.read(|machine| machine.nodes_owed_parcels().collect());
        let has_arrived = |&node: &usize| {
            self.links.flushed(node).is_some_and(|channel| socket::is_delivered(channel.stream(), false) == Some(true))
        };
        self.lanes.are_closed() && owed.iter().all(has_arrived)
    }
}
