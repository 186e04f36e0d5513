//! Tag matching for sends and receives, over any [`Wire`].
//!
//! The [`Mailbox`] holds the queues of posted receives and unexpected messages, and a [`ProgressEngine`] moves its
//! transfers along. An [`Access`] reads and writes their buffers.
//!
//! A small message is sent eagerly, if its sender has the credits for it. They bound what a receiver may have to hold.
//! Any other message stays with its sender, which sends a request to send (RTS). Once a receive matches that, the
//! receiver answers with a clear to send (CTS), or fetches the bytes itself (zero copy) and answers with a FIN. So
//! whatever arrives can always be taken in, and no tag blocks another.

mod access;
mod batch;
mod engine;
mod frame;
#[cfg(all(test, feature = "tcp"))]
mod fuzz;
mod peer;
mod queue;
mod requeued;
mod state;
#[cfg(test)]
#[cfg(feature = "tcp")]
mod tests;
mod unexpected;
mod wire;

pub(crate) use self::access::{Access, HostAccess, Part};
pub(crate) use self::engine::ProgressEngine;
pub(crate) use self::state::Mailbox;
pub(crate) use self::wire::{Peers, Wire};
