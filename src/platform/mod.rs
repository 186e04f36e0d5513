//! What depends on the machine: its operating system, its processor and the libraries installed on it.
//!
//! [`os`] has the system calls, [`kernels`] the loops that copy and reduce, and `library` loads vendors' libraries.

pub(crate) mod kernels;
#[cfg(loads_libraries)]
pub(crate) mod library;
#[cfg(feature = "logs")]
pub(crate) mod logs;
pub(crate) mod memory;
pub(crate) mod os;
pub(crate) mod sync;
