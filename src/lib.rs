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
// The library is a guest in someone's process.
#![deny(clippy::panic, clippy::unwrap_used, clippy::expect_used, clippy::exit)]
#![deny(clippy::print_stdout, clippy::print_stderr)]

// In layers: each module imports only from the ones above it.
mod error;

#[cfg(feature = "logs")]
mod logs;
mod named;
mod sync;

mod dtype;
mod logical_type;

mod memory;

mod buffer;
mod layout;
mod operation;

mod signature;

mod transfer;

mod kernels;
mod os;

mod net;

mod store;

mod config;

mod join;
#[cfg(loads_libraries)]
mod library;

#[cfg(feature = "shm")]
mod allocations;
mod consensus;
mod trace;
mod tune;

mod failure;

mod control;

mod group;

mod call;

mod blocks;
mod pattern;
mod schedule;
mod validate;

mod channel;

mod communicator;
#[cfg(device)]
mod device;
mod shared;

mod backend;
mod engine;

mod fallback;

#[path = "../backends/mod.rs"]
mod backends;

mod registry;
mod worker;

mod connect;

pub use half::{bf16, f16};

pub use crate::backend::Backend;
pub use crate::buffer::{Buf, BufMut, Io, Place};
pub use crate::call::Call;
pub use crate::channel::Channel;
pub use crate::communicator::Communicator;
pub use crate::config::{Config, ConfigBuilder};
pub use crate::connect::{connect, connect_local};
#[cfg(device)]
pub use crate::device::{DeviceBuffer, Stream};
pub use crate::dtype::{DType, Element, ReduceOp};
pub use crate::error::{Error, ErrorKind, Result};
pub use crate::fallback::Fallback;
pub use crate::group::{AbortHandle, DeviceMonitor, Group, Waiter};
pub use crate::layout::Layout;
pub use crate::logical_type::LogicalType;
#[cfg(feature = "logs")]
pub use crate::logs::log_to_stderr;
pub use crate::operation::Operation;
pub use crate::registry::{backends, register};
pub use crate::shared::SharedBuffer;
pub use crate::store::Store;
pub use crate::transfer::Transfer;
#[cfg(feature = "async")]
pub use crate::worker::AsyncCommunicator;
pub use crate::worker::{Failed, OwnedBuffer, Request, Worker};
