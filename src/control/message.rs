//! What control threads say to each other.

use serde::{Deserialize, Serialize};

use super::health::{Awaited, Notice};
use crate::signature::Signature;

/// The first frame on every connection between ranks.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub job: u128,
    pub from: usize,
    pub to: usize,
    /// `None` for a control link. A data link is handed to its backend once it is welcomed.
    pub lane: Option<u8>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Message {
    Welcome,
    /// Turns down a data link because the other side's call for the same one stands.
    Crossed,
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
    /// Tells a clean exit from a death.
    Bye {
        calls: Vec<Signature>,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Status {
    pub last_collective: Option<Signature>,
    pub awaited: Option<Awaited>,
}
