//! Sends and delivers the control messages that the failure machine only carries: exchanges, status requests and their
//! replies, and the messages of a backend's protocol.

use std::collections::HashSet;

use super::group::Control;
use super::group_table::Lookup;
use super::node::Node;
use super::status::long_wait_in_any_group;
use crate::group::failure::{Member, Message, Payload, Status};

pub(super) struct Router<'a> {
    node: &'a Node<Control>,
    /// The status requests that await a reply, as our context id and the member that was asked. None is repeated,
    /// since asking a stopped rank again and again would fill its socket.
    unanswered: HashSet<(u64, Member)>,
}

impl<'a> Router<'a> {
    pub fn new(node: &'a Node<Control>) -> Self {
        Self { node, unanswered: HashSet::new() }
    }

    /// Sends `payload` from this rank's group with the context id `from`.
    pub fn send(&self, from: u64, to: Member, payload: Payload) {
        self.node.monitor.run(|machine| machine.write(from, to, Message::Payload(payload)));
    }

    pub fn request_status(&mut self, control: &Control, peer: Member) {
        if self.unanswered.insert((control.context_id(), peer)) {
            control.inbox.note_status_requested(peer);
            self.send(control.context_id(), peer, Payload::StatusRequest { calls: control.health.history.recent() });
        }
    }

    /// Stops expecting replies for a group that this rank has left.
    pub fn forget_group(&mut self, context_id: u64) {
        self.unanswered.retain(|&(id, _)| id != context_id);
    }

    /// Stops expecting replies from a node that is gone.
    pub fn forget_node(&mut self, node: usize) {
        self.unanswered.retain(|(_, member)| member.node != node);
    }

    /// Handles a message for `context_id`. A status request gets a reply even if this rank is not in that group.
    pub fn deliver(&mut self, from: Member, context_id: u64, payload: Payload) {
        let status = match (self.node.groups.get(context_id), payload) {
            (Lookup::Live(control), payload) => return self.deliver_to_group(&control, from, payload),
            (Lookup::Departed(control), Payload::StatusRequest { .. }) => control.status(),
            (Lookup::Unknown, Payload::StatusRequest { .. }) => {
                Status { last_collective: None, wait_state: long_wait_in_any_group(self.node), is_flowing: false }
            }
            _ => return,
        };
        self.send(context_id, from, Payload::Status(status));
    }

    fn deliver_to_group(&mut self, control: &Control, from: Member, payload: Payload) {
        match (payload, control.rank_of(from)) {
            (Payload::StatusRequest { calls }, peer) => {
                let compare = |peer| control.health.history.compare(control.health.rank, peer, &calls);
                peer.and_then(compare).into_iter().for_each(|mismatch| control.health.raise(mismatch));
                self.send(control.context_id(), from, Payload::Status(control.status()));
            }
            (Payload::Status(status), _) => {
                self.unanswered.remove(&(control.context_id(), from));
                if !control.inbox.put_status(from, status) {
                    self.request_status(control, from);
                }
            }
            (Payload::Exchange { serial, items }, Some(peer)) => control.inbox.put_exchange(peer, serial, items),
            (Payload::Protocol(bytes), Some(peer)) => self.step_protocol(control, Some((peer, &bytes))),
            (Payload::Exchange { .. } | Payload::Protocol(_), None) => {}
        }
    }

    pub fn step_protocol(&self, control: &Control, received: Option<(usize, &[u8])>) {
        let Some(protocol) = control.protocol.get() else { return };
        let messages = protocol.step(received).map_err(|error| control.health.raise(error));
        for (peer, bytes) in messages.into_iter().flatten() {
            self.send(control.context_id(), control.member(peer), Payload::Protocol(bytes));
        }
    }
}
