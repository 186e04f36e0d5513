//! The built-in backends, each of which moves bytes over one kind of link.
//!
//! `shm`, `tcp`, `hybrid` and `ucx` move host memory, and share the communicator in [`host`]. `nccl` and `rccl` share
//! `nccl_common`. [`sys`] declares the vendors' functions.

mod host;
#[cfg(all(feature = "shm", feature = "tcp"))]
pub(crate) mod hybrid;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
#[cfg(nccl_common)]
pub(crate) mod nccl_common;
#[cfg(feature = "rccl")]
pub(crate) mod rccl;
#[cfg(feature = "shm")]
pub(crate) mod shm;
mod sys;
#[cfg(feature = "tcp")]
pub(crate) mod tcp;
#[cfg(ucx)]
pub(crate) mod ucx;
