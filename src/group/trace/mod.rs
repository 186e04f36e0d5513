//! The flight recorder: each group's last calls, always in memory, and in a file after a failure or on request.

mod file;
mod recorder;

pub(crate) use self::file::{Failure, GroupTrace, TraceFolder};
pub(crate) use self::recorder::{Recorder, Subject};
