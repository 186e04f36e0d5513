#[cfg(all(feature = "shm", feature = "tcp"))]
pub(crate) mod hybrid;
#[cfg(feature = "nccl")]
pub(crate) mod nccl;
#[cfg(feature = "rccl")]
pub(crate) mod rccl;
#[cfg(feature = "shm")]
pub(crate) mod shm;
mod sys;
#[cfg(feature = "tcp")]
pub(crate) mod tcp;
#[cfg(ucx)]
pub(crate) mod ucx;
#[cfg(xccl)]
pub(crate) mod xccl;
