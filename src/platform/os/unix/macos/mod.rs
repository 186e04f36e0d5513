//! What macOS does differently from Linux: named shared memory, its own futex, and no `/proc`.
//!
//! The functions here would find the launcher among this process's ancestors, and report nothing.

#[cfg(feature = "shm")]
pub(crate) mod futex;
#[cfg(feature = "shm")]
pub(super) mod inheritance;
pub(crate) mod machine;
#[cfg(feature = "shm")]
pub(crate) mod segment;

/// Always `None`. macOS tells only which process used a socket last, which may be this one.
pub(super) fn process_behind(_: std::os::fd::RawFd) -> Option<u32> {
    None
}

pub(super) fn inherited_environments() -> Vec<Vec<String>> {
    Vec::new()
}

pub(super) fn arguments_of(_: u32) -> Option<Vec<String>> {
    None
}
