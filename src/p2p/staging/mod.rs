//! Lets sends and receives on a host backend use device buffers.

mod posted;
mod windows;

pub(crate) use self::posted::PostedStaging;
pub(crate) use self::windows::{Positions, Windows};
