//! Memory that the ranks of a host can all read.

mod buffer;
#[cfg(feature = "shm")]
pub(crate) mod segments;

pub use self::buffer::SharedBuffer;
