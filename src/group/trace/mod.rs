//! The flight recorder: each group's last calls, always in memory, and in a file after a failure or on request.
//!
//! A [`Recorder`] holds the calls of one group. A [`GroupTrace`] is a copy of them with the group's state, and a
//! [`TraceFolder`] writes those to the rank's file.

mod file;
mod recorder;

pub(crate) use self::file::{Failure, GroupTrace, TraceFolder, job_label, render};
pub(crate) use self::recorder::{CallSummary, Recorder};
