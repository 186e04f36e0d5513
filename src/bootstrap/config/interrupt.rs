use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use crate::types::error::{Result, error};

/// The program's way to end a wait from the thread that is waiting.
#[derive(Clone, Default)]
pub(crate) struct Interrupt(pub(super) Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    pub const ASK_EVERY: Duration = Duration::from_millis(50);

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
