//! The system calls that Linux and macOS share.
//!
//! What differs between the two is in `linux` and `macos`, one of which is compiled as `kernel`.

#[cfg(loads_libraries)]
pub(crate) mod dynamic;
pub(super) mod files;
pub(crate) mod fork;
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(target_os = "macos", path = "macos/mod.rs")]
mod kernel;
#[cfg(feature = "shm")]
pub(crate) mod mapping;
pub(super) mod poll;
pub(crate) mod process;
pub(super) mod socket;

pub(crate) use self::kernel::machine;
#[cfg(target_os = "linux")]
pub(crate) use self::kernel::record;
#[cfg(feature = "shm")]
pub(crate) use self::kernel::{futex, segment};
