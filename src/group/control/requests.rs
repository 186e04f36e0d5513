//! What the program's threads can request of the control thread, and how they get the results.

use std::sync::Arc;

use super::command::Command;
use super::group::Control;
use super::lane_table::LinkId;
use super::protocol::Protocol;
use crate::bootstrap::net::Connection;
use crate::group::failure::{Member, Payload, Status};

/// Control messages.
impl Control {
    /// Requests the status of `peer`, which may be a member of another group. The request also makes `peer` compare its
    /// calls with ours, and finds out if it is gone. The reply appears in [`status_of`](Self::status_of).
    pub fn request_status(self: &Arc<Self>, peer: Member) {
        self.inbox.note_status_wanted(peer);
        self.node.command(Command::RequestStatus(Arc::clone(self), peer));
    }

    /// Returns the reply to the latest [`request_status`](Self::request_status) to `peer`, once it has come.
    pub fn status_of(&self, peer: Member) -> Option<Status> {
        self.inbox.status_of(peer)
    }

    /// Numbers the steps of exchanges, which all ranks make in the same order.
    pub fn next_serial(&self) -> u64 {
        self.inbox.next_serial()
    }

    /// Queues one step of an exchange. It must be called exactly once for each serial number.
    pub fn send_exchange(self: &Arc<Self>, peer: usize, serial: u64, items: Vec<Vec<u8>>) {
        self.node.command(Command::Send(Arc::clone(self), self.member(peer), Payload::Exchange { serial, items }));
    }

    /// Whether the control thread has taken every step of an exchange from its queue and written it to its link.
    pub fn has_sent_all_exchanges(&self) -> bool {
        self.inbox.has_sent_all_exchanges()
    }

    /// Takes what `peer` has sent in one step of an exchange, if that has arrived.
    pub fn take_exchange(&self, peer: usize, serial: u64) -> Option<Vec<Vec<u8>>> {
        self.inbox.take_exchange(peer, serial)
    }

    /// Installs the backend's protocol. Only the first call has any effect.
    pub fn set_protocol(&self, protocol: Arc<dyn Protocol>) {
        self.protocol.get_or_init(|| protocol);
    }

    /// Has the control thread run the backend's protocol once, with no incoming message.
    pub fn step_protocol(self: &Arc<Self>) {
        self.node.command(Command::StepProtocol(Arc::clone(self)));
    }
}

/// Data links for backends. Each pair of ranks has at most one connection in each lane.
impl Control {
    /// Returns the id of a new lane. All ranks of the group must call this in the same order.
    pub fn new_lane(&self) -> u8 {
        self.lanes.new_lane()
    }

    /// Counts the data links that have opened or failed to. It takes no lock, so a backend can poll it for changes.
    #[inline]
    pub fn lanes_settled(&self) -> usize {
        self.lanes.settled()
    }

    /// Starts to open a link, unless it is open or on its way. It will come out of [`take_lanes`](Self::take_lanes).
    pub fn open_lane(self: &Arc<Self>, peer: usize, id: LinkId) {
        self.lanes.open(peer, id, || self.node.command(Command::OpenLane(Arc::clone(self), peer, id)));
    }

    /// Hands over the links in `lane` that have opened since the last time, whichever side asked for them, and `None`
    /// for those that never will. `adopt` gets each link's peer and index.
    pub fn take_lanes(&self, lane: u8, adopt: impl FnMut(usize, u8, Option<Connection>)) {
        self.lanes.take(lane, adopt);
    }
}
