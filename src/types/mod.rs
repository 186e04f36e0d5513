//! The types that every other layer uses. Nothing here does input or output.
//!
//! [`Buf`](buffer::Buf) and [`Io`](buffer::Io) describe a caller's memory, [`Operation`](operation::Operation) says
//! what each kind of call does, and a [`Signature`](signature::Signature) is what ranks compare to find a mismatch.

pub(crate) mod buffer;
pub(crate) mod compression;
pub(crate) mod device_kind;
pub(crate) mod dtype;
pub(crate) mod error;
pub(crate) mod float8;
pub(crate) mod layout;
pub(crate) mod logical_type;
pub(crate) mod names;
pub(crate) mod operation;
pub(crate) mod signature;
pub(crate) mod transfer;
