#[cfg(feature = "shm")]
pub(crate) mod futex;
pub(crate) mod machine;
#[cfg(feature = "shm")]
pub(crate) mod segment;

/// macOS tells only who used a socket last, which may be this process.
pub(super) fn process_behind(_: std::os::fd::RawFd) -> Option<u32> {
    None
}
