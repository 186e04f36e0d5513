//! The vendors' C interfaces, as far as we use them.
//!
//! Each module has a library's types and constants, and a table of its functions that is filled at run time. A test in
//! each compares those with the vendor's header.

#[cfg(nccl_common)]
pub(crate) mod nccl;
#[cfg(ucx)]
pub(crate) mod ucp;
