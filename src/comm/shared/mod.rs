//! Memory that the ranks of a host can all read.
//!
//! [`SharedBuffer`] offers such memory to programs. `segments` maps one shared-memory segment on every rank of a host,
//! for those buffers and for the `shm` backend.

mod buffer;
#[cfg(feature = "shm")]
pub(crate) mod segments;

pub use self::buffer::SharedBuffer;
