use std::sync::{Arc, Weak};

use crate::group::control::Control;
use crate::types::error::error;

/// Ends a communicator's calls from any thread. It does not keep the communicator alive.
///
/// ```
/// # let mut comm = anyccl::connect(&anyccl::Config::default())?;
/// let handle = comm.abort_handle();
/// std::thread::spawn(move || handle.abort()).join().unwrap();
/// assert_eq!(comm.barrier().unwrap_err().kind(), anyccl::ErrorKind::Aborted);
/// # Ok::<(), anyccl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct AbortHandle(Weak<Control>);

impl AbortHandle {
    pub(crate) fn new(control: &Arc<Control>) -> Self {
        Self(Arc::downgrade(control))
    }

    /// Makes the blocked call, if any, and all later ones fail with [`Aborted`](crate::ErrorKind::Aborted), on the
    /// other ranks too. It needs no peer and returns at once.
    pub fn abort(&self) {
        if let Some(control) = self.0.upgrade() {
            let rank = control.health.rank;
            control.abort(error!(Aborted by rank, "rank {rank} aborted the communicator"));
        }
    }
}
