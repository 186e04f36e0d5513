use std::sync::Arc;

use super::lane_table::LinkId;
use crate::group::failure::{Member, Payload};

/// Work that one of the program's threads queues for the control thread. A command keeps its group, a `G`, alive.
pub(super) enum Command<G> {
    /// Sends one step of an exchange.
    Send(Arc<G>, Member, Payload),
    RequestStatus(Arc<G>, Member),
    /// Opens a data link to a rank of the group.
    OpenLane(Arc<G>, usize, LinkId),
    /// Runs the backend's protocol once, with no incoming message.
    StepProtocol(Arc<G>),
    Leave(Arc<G>),
    WriteTrace,
    Stop,
}
