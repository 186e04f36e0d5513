//! Lets the program end a long wait, as on Ctrl-C.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::types::error::{Result, error};

/// The program's callback, if it has set one, which a waiting thread calls to learn whether to give up.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    /// How often a waiting thread calls the callback.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

    pub fn new(is_wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_wanted)))
    }

    /// Fails with `Aborted` if the callback returns true or panics.
    pub fn check(&self, rank: usize) -> Result<()> {
        match &self.0 {
            // Unwinding through a call would leave its buffers lent to peers and queues.
            Some(is_wanted) if catch_unwind(AssertUnwindSafe(&**is_wanted)).unwrap_or(true) => {
                Err(error!(Aborted by rank, "rank {rank} was interrupted"))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Interrupt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "(set)" } else { "(none)" })
    }
}
