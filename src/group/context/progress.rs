//! How far a call has got, for the message if it times out.

use std::fmt;

#[derive(Clone, Copy, Default)]
pub(crate) enum CallProgress {
    #[default]
    Unknown,
    /// Of a collective.
    Segments { done: usize, of: usize },
    /// Of a message whose send and receive have met, so that only the network can hold it up.
    Message { is_send: bool, done: usize, of: usize },
}

impl CallProgress {
    pub(super) fn is_in_message(self) -> bool {
        matches!(self, Self::Message { .. })
    }
}

/// As the end of a sentence.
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
