//! Finds the fastest way to make each kind of call, by timing the job's own calls.
//!
//! A backend describes the choices that it has for a case as a [`Space`] of [`Method`]s. A communicator's [`Tuner`]
//! keeps a search for each case, which says what to choose for the next call and whether to time it. The best choices
//! go into the group's [`TuningCache`](crate::comm::tuning::TuningCache).

mod search;
mod space;
mod tuner;

pub(crate) use self::space::{Method, Space};
pub(crate) use self::tuner::{TunedCall, Tuner};
