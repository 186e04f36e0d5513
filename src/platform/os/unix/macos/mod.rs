#[cfg(feature = "shm")]
pub(crate) mod futex;
#[cfg(feature = "shm")]
pub(super) mod inheritance;
pub(crate) mod machine;
#[cfg(feature = "shm")]
pub(crate) mod segment;

/// macOS tells only who used a socket last, which may be this process.
pub(super) fn process_behind(_: std::os::fd::RawFd) -> Option<u32> {
    None
}

pub(super) fn inherited_environments() -> Vec<Vec<String>> {
    Vec::new()
}

pub(super) fn arguments_of(_: u32) -> Option<Vec<String>> {
    None
}
