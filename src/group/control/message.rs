//! How a connection between two ranks begins.

use serde::{Deserialize, Serialize};

use crate::group::failure::Greeting;

/// The caller's first frame.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub job: u128,
    pub from: usize,
    pub to: usize,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Purpose {
    Control(Greeting),
    /// A data link, which is handed to its backend once it is welcomed.
    Lane {
        from_context_id: u64,
        to_context_id: u64,
        id: u8,
    },
}

/// The only frame that the callee writes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Answer {
    Welcome,
    /// The port is no longer that of the rank which the caller wants.
    Stranger,
    /// The group of a data link is not there yet, or the callee's own call for the same link stands.
    Later,
    /// The group of a data link has been left, or the link has been opened before and cannot be opened again.
    Never,
}
