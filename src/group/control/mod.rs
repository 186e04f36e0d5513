//! The control thread, and the state that it shares with the program's threads.
//!
//! Each rank of a job has one control thread for all its groups, which sleeps unless something is wrong or a link is
//! being opened. It gives sockets and a clock to the [failure machine](crate::group::failure), which decides what the
//! events on those sockets mean.
//!
//! A [`Node`](node::Node) is the state of one rank of the job, and a [`Control`] is its state in one group. A
//! [`NodeGuard`] keeps the thread running, and a [`GroupGuard`] keeps the rank in a group. The program's threads
//! queue [commands](command::Command) for the control thread, and read the results from the `Control`.

mod command;
mod dialler;
#[cfg(test)]
#[cfg(feature = "tcp")]
mod fuzz;
mod group;
mod group_table;
mod guard;
mod handshake;
mod health;
mod history;
mod inbox;
mod lane_table;
mod lanes;
mod links;
mod membership;
mod monitor;
mod node;
mod protocol;
mod report;
mod reporter;
mod requests;
mod router;
mod status;
mod stopping;
mod thread;
mod waits;

pub(crate) use self::group::Control;
pub(crate) use self::guard::{GroupGuard, NodeGuard, Reservation};
pub(crate) use self::handshake::{Hello, Purpose};
pub(crate) use self::history::mismatch;
#[cfg(feature = "tcp")]
pub(crate) use self::lane_table::{LINKS_PER_LANE, LinkId};
pub(crate) use self::membership::Membership;
#[cfg(nccl_common)]
pub(crate) use self::protocol::Protocol;
pub(crate) use self::waits::Track;
pub(crate) use crate::group::failure::{Awaited, Member, Members, Status, WaitState};
