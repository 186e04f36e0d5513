//! The vendors' C interfaces, as far as we use them.

#[cfg(nccl_common)]
pub(crate) mod nccl;
#[cfg(ucx)]
pub(crate) mod ucp;
