//! How the control thread ends. It first sees to it that what the program has sent arrives, and then says goodbye.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::group::Control;
use super::lanes::Lanes;
use super::links::Links;
use super::monitor::Monitor;
use super::node::Node;
use crate::group::failure::Machine;
use crate::platform::os::socket;

pub(super) struct Stopping {
    since: Instant,
    /// When the thread said goodbye, and the nodes whose goodbye has yet to be handed to the kernel.
    goodbye: Option<(Instant, BTreeSet<usize>)>,
}

impl Stopping {
    pub fn new() -> Self {
        Self { since: Instant::now(), goodbye: None }
    }

    /// Returns how soon to look again. The thread has to poll, since no event tells that the kernel has delivered data.
    pub fn due_in(&self) -> Duration {
        (self.since.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50))
    }

    /// Whether the thread has yet to say goodbye, and all that it sent has arrived or the timeout has passed.
    pub fn is_goodbye_due(&self, node: &Node<Control>, links: &Links, lanes: &Lanes) -> bool {
        self.goodbye.is_none()
            && (has_delivered_all(&node.monitor, links, lanes) || self.since.elapsed() >= node.timeout)
    }

    pub fn note_goodbye(&mut self, monitor: &Monitor) {
        self.goodbye = Some((Instant::now(), monitor.read(|machine| machine.nodes_owed_packets().collect())));
    }

    /// Whether the kernel has the goodbye for every node that can be reached, or the reply timeout has passed.
    pub fn is_done(&mut self, monitor: &Monitor, links: &Links) -> bool {
        self.goodbye.as_mut().is_some_and(|(since, untold)| {
            let owed: BTreeSet<_> = monitor.read(|machine| machine.nodes_owed_packets().collect());
            untold.retain(|&node| owed.contains(&node) && links.flushed(node).is_none());
            untold.is_empty() || since.elapsed() >= monitor.read(Machine::reply_timeout)
        })
    }
}

/// Whether the data links are closed and the data of every exchange has reached its receiver's kernel. That is enough,
/// because a rank that is stopped acknowledges nothing, but its kernel keeps what has come for it.
fn has_delivered_all(monitor: &Monitor, links: &Links, lanes: &Lanes) -> bool {
    let owed: Vec<_> = monitor.read(|machine| machine.nodes_owed_exchange_data().collect());
    let has_arrived = |&node: &usize| {
        links.flushed(node).is_some_and(|framed| socket::is_delivered(framed.stream(), false) == Some(true))
    };
    lanes.are_closed() && owed.iter().all(has_arrived)
}
