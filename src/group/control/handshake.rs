//! How a connection between two ranks begins.

use serde::{Deserialize, Serialize};

use super::lane_table::LinkId;
use crate::group::failure::LinkHeader;

/// The dialling side's first frame. `from` and `to` are ranks of the job.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hello {
    pub job: u128,
    pub from: usize,
    pub to: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Control(LinkHeader),
    /// A data link, which is handed to its backend once it is accepted.
    Lane {
        from_context_id: u64,
        to_context_id: u64,
        id: LinkId,
    },
    /// `anyccl status` asks for the rank's report, which is sent in place of a [`HelloReply`].
    Report {
        with_trace: bool,
    },
}

/// The only frame that the accepting side writes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum HelloReply {
    Accepted,
    /// The port no longer belongs to the rank that the dialling side wants.
    WrongRank,
    /// The group of a data link has not been joined yet, or the accepting side is dialling the same link and has
    /// precedence.
    Later,
    /// The group of a data link has been left, or the link has been opened before and cannot be opened again. A
    /// link that is optional also gets this reply from a rank that is short of descriptors.
    Never,
}
