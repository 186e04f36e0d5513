//! Collective algorithms, for the backends that only move bytes between two ranks.
//!
//! A [`Schedule`](schedule::Schedule) lists an algorithm's steps, and the [`Executor`] runs it over a [`Transport`].
//! [`select`] and [`tune`] choose among the schedules. [`Fallback`](fallback::Fallback) offers all that to backends in
//! other crates.

pub(crate) mod compute;
mod executor;
pub(crate) mod fallback;
pub(crate) mod schedule;
mod select;
mod transport;
pub(crate) mod tune;

pub(crate) use self::executor::Executor;
pub(crate) use self::transport::{Header, Piece, Stepwise, Transport};
