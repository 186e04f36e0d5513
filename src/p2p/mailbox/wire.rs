//! What the mailbox asks of a backend, and what it says over it.

use std::io;
use std::task::Waker;
use std::time::Duration;

use super::Part;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(crate) trait Peers: Iterator<Item = usize> + Clone {}

impl<T: Iterator<Item = usize> + Clone> Peers for T {}

/// An ordered stream of bytes to and from each peer. Nothing here blocks, except `sleep`, `fetch` and `finish`.
pub(crate) trait Wire: Send + 'static {
    /// The longest message that is sent before its receiver has asked for it.
    const EAGER_LIMIT: usize;
    /// See [`Waiter::pause`](crate::group::context::Waiter::pause).
    const POLL_COST: u32;

    /// Writes the start of `head` followed by `body`, and returns how many bytes that was. `whole` is the length of
    /// the message that `body` is the rest of.
    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize>;

    /// Lists the peers that are worth reading from: of `expected`, or any others whose bytes are in the way.
    fn senders(&mut self, context: &Context, expected: impl Peers, found: &mut Vec<usize>) -> Result<()>;

    /// Returns 0 if nothing has arrived, and an error if nothing ever will.
    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize>;

    /// The start of what `read` would give, if the wire has that in memory.
    fn peek(&self, _peer: usize) -> &[u8] {
        &[]
    }

    /// Drops `count` bytes of what `peek` has just shown.
    fn skip(&mut self, _peer: usize, _count: usize) {}

    /// Whom a transfer is really waiting for, when it needs `peer`, or any rank.
    fn awaited(&self, peer: Option<usize>) -> Awaited;

    /// Sleeps for at most `limit`, or until one of `reading` has sent something or one of `writing` has room.
    fn sleep(&mut self, reading: impl Peers, writing: impl Peers, limit: Duration);

    /// Ends a `sleep`, or the next one, from another thread.
    fn waker(&mut self) -> Waker;

    /// Called before these are posted.
    fn begin(&mut self, _transfers: &[Transfer<'_>]) {}

    /// Says whether the wire may keep other threads from what it shares with them, since nothing is going to wait. The
    /// same thread takes that back before its call returns.
    fn monopolise(&mut self, _may: bool) {}

    /// Called at the end of a batch. Waits for whatever would stop if nothing drove the wire.
    fn finish(&mut self, _group: &Context) -> Result<()> {
        Ok(())
    }

    /// Whether all that was written to `peer` will get there even if nothing drives the wire.
    fn has_sent(&mut self, _group: &Context, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Called after an error, before the program gets its buffers back.
    fn abandon(&mut self) {}

    /// Whether the receiver of this message should [`fetch`](Self::fetch) it.
    fn lends(&self, _peer: usize, _body: Part) -> bool {
        false
    }

    /// Makes a message ready to be fetched, and returns the ticket for that, which is not 0.
    ///
    /// # Safety
    /// `body` must stay valid until the receiver has it, or the wire is abandoned.
    unsafe fn lend(&mut self, _group: &Context, _peer: usize, body: Part) -> Result<u64> {
        Ok(body.span.ptr.expose_provenance() as u64)
    }

    /// Copies a lent message straight into its buffer. Returns false if it has to be asked for after all.
    ///
    /// # Safety
    /// `into` must be writable until this returns with success, or the wire is abandoned.
    unsafe fn fetch(&mut self, _waiter: &mut Waiter<'_>, _peer: usize, _ticket: u64, _into: Part) -> Result<bool> {
        Ok(false)
    }
}
