use crate::types::error::Result;

/// A backend's own message protocol. It runs on the control thread, and so also while the program is in no call.
pub(crate) trait Protocol: Send + Sync {
    /// Handles a message from a rank, or `None` if this rank requested the step. Returns the messages to send, each
    /// with its destination rank, which arrive in that order. An error ends the group.
    fn step(&self, received: Option<(usize, &[u8])>) -> Result<Vec<(usize, Vec<u8>)>>;
}
