use std::sync::Arc;

use crate::group::failure::{Member, Payload};

/// Work that one of the program's threads queues for the control thread. A command keeps its group, a `G`, alive.
pub(super) enum Command<G> {
    /// Sends one step of an exchange.
    Send(Arc<G>, Member, Payload),
    RequestStatus(Arc<G>, Member),
    /// Opens the data link to a rank of the group, in the lane with the given id.
    OpenLane(Arc<G>, usize, u8),
    /// Runs the backend's protocol once, with no incoming message.
    StepProtocol(Arc<G>),
    Leave(Arc<G>),
    WriteTrace,
    Stop,
}
