//! Sends and receives between two ranks.
//!
//! The [`Mailbox`](mailbox::Mailbox) matches them by peer and tag, over a backend's [`Wire`](mailbox::Wire). A
//! [`MailboxChannel`](channel::MailboxChannel) lets another thread use the same mailbox for posted transfers, and
//! `staging` lets a mailbox send and receive device memory.

pub(crate) mod channel;
pub(crate) mod mailbox;
#[cfg(device)]
pub(crate) mod staging;
