//! The system calls of Windows.
//!
//! Each module has the same items as its counterpart in `unix`, and `win32` has the helpers that they share.

#[cfg(loads_libraries)]
pub(crate) mod dynamic;
pub(super) mod files;
pub(crate) mod fork;
#[cfg(feature = "shm")]
pub(crate) mod futex;
pub(crate) mod machine;
#[cfg(feature = "shm")]
pub(crate) mod mapping;
pub(super) mod poll;
pub(crate) mod process;
#[cfg(feature = "shm")]
pub(crate) mod segment;
pub(super) mod socket;
mod win32;
