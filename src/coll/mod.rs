//! Collective algorithms, for the backends that only move bytes between two ranks.
//!
//! A [`Schedule`](schedule::Schedule) lists an algorithm's steps, and the [`runner`] runs it over a [`Transport`], with
//! the addresses that a [`plan`] gives. [`select`] lists the algorithms that suit a call, [`tune`] times them, and the [`meter`] measures the links. The
//! [`Executor`] puts these together. [`Fallback`](fallback::Fallback) offers it to backends in other crates.

pub(crate) mod compute;
mod executor;
pub(crate) mod fallback;
mod meter;
mod plan;
mod runner;
pub(crate) mod schedule;
mod select;
mod transport;
pub(crate) mod tune;

pub(crate) use self::executor::Executor;
pub(crate) use self::transport::{Header, Piece, Round, Stepwise, Transport, Window};
