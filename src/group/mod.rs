//! Keeps the ranks of a group in step, and finds out when one of them has failed.
//!
//! A [`Context`](context::Context) is one thread's view of a group: it numbers calls, waits and names the rank at
//! fault. The [`control`] thread carries messages between ranks for the [`failure`] machine and for [`consensus`] on
//! who survives. [`trace`] is the flight recorder. A rank shows its [`status`] to an [`inspector`] in another process.

pub(crate) mod consensus;
pub(crate) mod context;
pub(crate) mod control;
pub(crate) mod failure;
#[expect(missing_docs, reason = "only the `anyccl` command uses these types")]
pub(crate) mod inspector;
#[expect(missing_docs, reason = "only the `anyccl` command uses these types")]
pub(crate) mod status;
pub(crate) mod trace;
