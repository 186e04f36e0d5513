//! The errors that several parts of a worker report.

use crate::group::control::Control;
use crate::types::buffer::Place;
use crate::types::error::{Error, Result, error};

/// The error with which a worker aborts when it is dropped with work unfinished. A program that has failed in one group
/// drops its workers for the others, so that failure, if there is one, is given as the cause.
pub(super) fn reason_for_giving_up(control: &Control) -> Error {
    let rank = control.health.rank;
    control
        .latest_failure_cause()
        .unwrap_or_else(|| error!(Aborted by rank, "rank {rank} dropped its worker with calls unfinished"))
}

pub(super) fn cancelled() -> Error {
    error!(Aborted, "the receive was cancelled")
}

/// Refuses the per-thread default stream, which would be another stream on the worker's threads than on the caller's.
pub(super) fn check_stream(place: Place) -> Result<()> {
    if place.is_per_thread_stream() {
        return Err(error!(
            Unsupported,
            "a worker cannot use the per-thread default stream; give it a stream of its own"
        ));
    }
    Ok(())
}
