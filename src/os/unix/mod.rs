#[cfg(loads_libraries)]
pub(crate) mod dynamic;
pub(crate) mod files;
pub(crate) mod fork;
#[cfg(feature = "shm")]
pub(crate) mod futex;
pub(crate) mod machine;
#[cfg(feature = "shm")]
pub(crate) mod peer_memory;
pub(crate) mod poll;
pub(crate) mod process;
#[cfg(feature = "shm")]
pub(crate) mod segment;
pub(crate) mod socket;
