//! What backends share: the executor that runs schedules, and the mailbox that matches sends with receives.

mod executor;
#[cfg(any(feature = "shm", feature = "tcp"))]
pub(crate) mod mailbox;
mod select;
mod transport;

pub(crate) use self::executor::Executor;
pub(crate) use self::transport::{Header, Piece, Transport};
use crate::call::Call;
use crate::error::{Result, error};

/// Refuses a call on device memory.
#[inline]
pub(crate) fn require_host(call: &Call<'_, '_>, backend: &str) -> Result<()> {
    match call.place() {
        place if place.is_host() => Ok(()),
        place => Err(error!(Unsupported, "the {backend} backend takes host memory only, not {place:?}")),
    }
}
