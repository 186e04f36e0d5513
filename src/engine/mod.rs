//! What backends share: the executor that runs schedules, the mailbox that matches sends with receives, and the
//! staging of device buffers.

pub(crate) mod compute;
mod executor;
pub(crate) mod host;
#[cfg(device)]
pub(crate) mod lengths;
pub(crate) mod mailbox;
mod posted;
mod select;
#[cfg(device)]
pub(crate) mod staging;
mod transport;

pub(crate) use self::executor::Executor;
pub(crate) use self::transport::{Header, Piece, Stepwise, Transport};
