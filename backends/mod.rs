#[cfg(feature = "shm")]
pub(crate) mod shm;
#[cfg(feature = "tcp")]
pub(crate) mod tcp;
