//! Everything that differs between operating systems: files, sockets, polling, processes and shared memory.
//!
//! `unix` and `windows` have the same modules with the same items, and one of them is compiled as `system`. The other
//! files here build on it.

#[cfg(not(any(target_os = "linux", target_os = "macos", windows)))]
compile_error!("anyccl runs on Linux, Windows and macOS");

#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

pub(crate) mod files;
#[cfg(feature = "shm")]
pub(crate) mod numa;
#[cfg(feature = "shm")]
pub(crate) mod peer_memory;
pub(crate) mod poll;
#[cfg(not(target_os = "linux"))]
#[path = "file_record.rs"]
pub(crate) mod record;
pub(crate) mod resources;
#[cfg(all(feature = "shm", not(target_os = "linux")))]
#[path = "named_segment.rs"]
pub(crate) mod segment;
pub(crate) mod socket;

#[cfg(loads_libraries)]
pub(crate) use self::system::dynamic;
#[cfg(target_os = "linux")]
pub(crate) use self::system::record;
#[cfg(all(feature = "shm", target_os = "linux"))]
pub(crate) use self::system::segment;
pub(crate) use self::system::{fork, machine, process};
#[cfg(feature = "shm")]
pub(crate) use self::system::{futex, mapping};
