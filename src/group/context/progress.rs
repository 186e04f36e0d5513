//! How far a call has got, for the message if it times out.

use std::fmt;

#[derive(Clone, Copy, Default)]
pub(crate) enum CallProgress {
    #[default]
    Unknown,
    /// A collective has finished `done` of its segments.
    Segments { done: usize, of: usize },
    /// A message has moved `done` of its bytes. Its send and receive have been matched, so only the network can hold it
    /// up.
    Message { is_send: bool, done: usize, of: usize },
}

impl CallProgress {
    pub(super) fn is_in_message(self) -> bool {
        matches!(self, Self::Message { .. })
    }
}

/// Formats the progress as a clause to append to an error message, or as nothing if there is none worth telling.
impl fmt::Display for CallProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Unknown | Self::Segments { of: ..2, .. } => Ok(()),
            Self::Segments { done, of } => write!(f, "; {done} of its {of} segments were done"),
            Self::Message { is_send: true, done, of } => write!(f, "; {done} of {of} bytes had been sent"),
            Self::Message { is_send: false, done, of } => write!(f, "; {done} of {of} bytes had arrived"),
        }
    }
}
