//! What control threads say to each other.

use serde::{Deserialize, Serialize};

use super::health::Notice;
use crate::consensus::Motion;
use crate::error::Error;
use crate::signature::Signature;

/// A rank of one group. Each node numbers its own seats, and never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Member {
    /// The rank in the job.
    pub node: usize,
    pub seat: u64,
}

/// The first frame on every connection between ranks.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub job: u128,
    pub from: usize,
    pub to: usize,
    /// `None` for a control link. A data link is handed to its backend once it is welcomed.
    pub lane: Option<LaneName>,
}

/// A data link of one group, as one of its ends sees it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct LaneName {
    pub own_seat: u64,
    pub their_seat: u64,
    pub id: u8,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Frame {
    Welcome,
    /// Turns down a data link because the other side's call for the same one stands.
    Crossed,
    /// Tells a clean exit from a death. On a data link, it says that the group has been left.
    Goodbye,
    /// Between two seats.
    Letter {
        from: u64,
        to: u64,
        message: Message,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Message {
    /// One step of an exchange between all ranks.
    Parcel {
        serial: u64,
        items: Vec<Vec<u8>>,
    },
    /// From a rank that has waited long. The receiver compares these calls with its own and answers with its status.
    Ask {
        calls: Vec<Signature>,
    },
    Status(Status),
    Notice(Notice),
    /// Part of a `shrink`.
    Motion {
        attempt: u32,
        motion: Motion,
    },
    /// The sender has left the group. It no longer knows its last calls if that was a while ago.
    Bye {
        calls: Option<Vec<Signature>>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Status {
    pub last_collective: Option<Signature>,
    pub doing: Doing,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Doing {
    Nothing,
    /// In a call, of this group or of another.
    WaitingFor(Member),
    /// For a posted transfer, which may or may not be what holds the program up.
    Expecting(Member),
    WaitingForAny,
    WaitingForDevice,
    /// A call has failed, and it has made none in this group since.
    GaveUp(#[serde(with = "crate::error::wire")] Error),
}
