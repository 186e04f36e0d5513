//! Sends and receives with tags, over any [`Wire`].
//!
//! A small message is sent at once, within an allowance that bounds what a receiver may have to hold. Any other stays
//! with its sender until it is asked for. So whatever arrives can always be taken in, and no tag blocks another.

mod access;
mod batch;
mod courier;
mod frame;
#[cfg(all(test, feature = "tcp"))]
mod fuzz;
mod peer;
mod returned;
mod state;
mod wire;

pub(crate) use self::access::{Access, HostAccess, Part};
pub(crate) use self::courier::Courier;
pub(crate) use self::state::Mailbox;
pub(crate) use self::wire::{Peers, Wire};
