//! Collective algorithms, for the backends that only move bytes between two ranks.
//!
//! A [`Schedule`](schedule::Schedule) lists an algorithm's steps, and the [`Executor`] runs it over a [`Transport`].
//! [`select`] lists the algorithms that suit a call, and [`tune`] times them. [`Fallback`](fallback::Fallback) offers
//! these collectives to backends in other crates.

pub(crate) mod compute;
mod executor;
pub(crate) mod fallback;
pub(crate) mod schedule;
mod select;
mod transport;
pub(crate) mod tune;

pub(crate) use self::executor::Executor;
pub(crate) use self::transport::{Header, Piece, Stepwise, Transport};
