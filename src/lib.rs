//! Collective communication behind one trait, with the backend chosen by configuration.
//!
//! ```
//! use anyccl::{Config, Io, ReduceOp};
//!
//! let mut comm = anyccl::connect(&Config::from_env()?)?;
//! let mut gradients = vec![1.0f32; 1024];
//! comm.all_reduce(Io::in_place(&mut gradients), ReduceOp::Avg)?;
//! # Ok::<(), anyccl::Error>(())
//! ```
//!
//! Start the ranks with `anyccl run -n 4 -- PROGRAM`, or as threads with [`connect_local`]. [`Communicator`] lists the
//! operations. A call that cannot finish returns an [`Error`] that names the rank at fault.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `shm`, `tcp` (default) | Those backends, and with both `hybrid` |
//! | `nccl`, `rccl`, `ucx` | Those backends. Their libraries are loaded at run time. |
//! | `cuda`, `rocm` | Device buffers on the host backends, `DeviceBuffer` and `Stream` |
//! | `async` | `AsyncCommunicator`. A [`Request`] can be awaited without it. |
//! | `tls`, `redis` | Mutual TLS, and meeting through `redis://` |
//! | `logs` | `log_to_stderr` |

#![deny(missing_docs)]
// Backends share helpers, so only a build with all of them can tell what is unused.
#![cfg_attr(not(all(all_backends, ucx)), allow(dead_code, unused_imports))]
// The process belongs to the program, so the library may not end it or write to its output.
#![deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::exit)]
#![deny(clippy::print_stdout, clippy::print_stderr)]

// In layers: each imports only from those above it. The blank lines keep rustfmt from sorting them.
mod types;

mod platform;

mod bootstrap;

mod group;

mod comm;

#[cfg(device)]
mod device;

mod coll;

mod p2p;

mod worker;

#[path = "../backends/mod.rs"]
mod backends;

mod connect;

pub use half::{bf16, f16};

pub use crate::bootstrap::config::{Config, ConfigBuilder};
pub use crate::bootstrap::store::Store;
pub use crate::coll::fallback::Fallback;
pub use crate::comm::backend::Backend;
pub use crate::comm::call::Call;
pub use crate::comm::channel::Channel;
pub use crate::comm::communicator::Communicator;
pub use crate::comm::device_calls::DeviceMonitor;
pub use crate::comm::group::Group;
pub use crate::comm::shared::SharedBuffer;
pub use crate::connect::{backends, connect, connect_local, register};
#[cfg(device)]
pub use crate::device::{DeviceBuffer, Stream};
pub use crate::group::context::{AbortHandle, Waiter};
#[cfg(feature = "logs")]
pub use crate::platform::logs::log_to_stderr;
pub use crate::types::buffer::{Buf, BufMut, Io, Place};
pub use crate::types::compression::Compression;
pub use crate::types::dtype::{DType, Element, ReduceOp};
pub use crate::types::error::panic::catch_panic;
pub use crate::types::error::{Error, ErrorKind, Result};
pub use crate::types::float8::{F8E4M3, F8E5M2};
pub use crate::types::layout::Layout;
pub use crate::types::logical_type::LogicalType;
pub use crate::types::operation::Operation;
pub use crate::types::transfer::Transfer;
#[cfg(feature = "async")]
pub use crate::worker::AsyncCommunicator;
pub use crate::worker::{Failed, OwnedBuffer, Request, Worker};

/// For the `anyccl` command, which is built from the same source. It has no stable API.
#[doc(hidden)]
pub mod status {
    pub use crate::group::inspector::{Answer, Inspector, JobAnswers, Survey};
    pub use crate::group::status::{CallReport, GroupReport, RankReport, Waiting, waiting_processes};
}
