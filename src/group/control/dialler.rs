//! Opens connections to the other ranks' control threads, for control links and data links alike.

use std::io;
use std::sync::Arc;

use super::group::Control;
use super::handshake::{Hello, Purpose};
use super::node::Node;
use crate::bootstrap::net::FramedStream;
use crate::group::failure::link_timeout;
use crate::platform::os::socket::{self, Keepalive};
use crate::types::error::error;

pub(super) struct Dialler<'a> {
    node: &'a Node<Control>,
}

impl<'a> Dialler<'a> {
    pub fn new(node: &'a Node<Control>) -> Self {
        Self { node }
    }

    /// Starts to connect to `node`, and queues the [`Hello`]. If this process is short of descriptors or memory, that
    /// fails the stalled groups which it shares with `node`.
    pub fn dial(&self, node: usize, purpose: Purpose) -> io::Result<FramedStream> {
        let (roster, watch) = (&self.node.roster, watch_for(self.node, purpose));
        let mut framed = FramedStream::dial_with_keepalive(roster.addresses[node], &self.node.auth, watch)
            .inspect_err(|cause| {
                let groups = if socket::is_exhaustion(cause) { stalled_groups(self.node) } else { Vec::new() };
                let member =
                    |control: &Arc<Control>| control.rank_of_node(node).filter(|&peer| !control.health.has_left(peer));
                for (control, peer) in groups.iter().filter_map(|control| Some((control, member(control)?))) {
                    let rank = control.health.rank;
                    control.health.raise(error!(Backend by rank, "cannot open a connection to rank {peer}: {cause}"));
                }
            })?;
        framed.send(&Hello { job: roster.job, from: self.node.rank, to: node, purpose });
        Ok(framed)
    }
}

/// The groups that are in a long wait, and so may be waiting for a connection. Only these fail when this process cannot
/// open or accept one, so that a program may use up its descriptors between calls.
pub(super) fn stalled_groups(node: &Node<Control>) -> Vec<Arc<Control>> {
    node.groups.live().into_iter().filter(|control| control.waits.has_long_wait()).collect()
}

/// Returns how the kernel should watch a link for a silent host. Both ends of the link use the same.
pub(super) fn watch_for(node: &Node<Control>, purpose: Purpose) -> Keepalive {
    match purpose {
        Purpose::Control(_) | Purpose::Report { .. } => Keepalive::Control(link_timeout(node.host_timeout)),
        Purpose::Lane { .. } => Keepalive::Data(node.host_timeout),
    }
}
