//! Lets sends and receives on a host backend use device buffers.
//!
//! [`Windows`] streams their bytes through pinned host memory. [`PostedStaging`] owns the pinned memory and the stream
//! that posted transfers need for that.

mod posted;
mod windows;

pub(crate) use self::posted::PostedStaging;
pub(crate) use self::windows::{Positions, Windows};
