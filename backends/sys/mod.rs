//! The vendors' C interfaces, as far as we use them.

#[cfg(xccl)]
pub(crate) mod nccl;
#[cfg(feature = "ucx")]
pub(crate) mod ucp;
