//! Sends and receives between two ranks.
//!
//! The [`Mailbox`](mailbox::Mailbox) matches them by peer and tag, over a backend's [`Wire`](mailbox::Wire).
//! [`Posted`](posted::Posted) lets another thread use the same mailbox, and `staging` lets it reach device memory.

pub(crate) mod mailbox;
pub(crate) mod posted;
#[cfg(device)]
pub(crate) mod staging;
