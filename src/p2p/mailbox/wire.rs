//! The byte streams that a backend provides for the mailbox.

use std::io;
use std::task::Waker;
use std::time::Duration;

use super::Part;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// A list of ranks that can be gone through more than once.
pub(crate) trait Peers: Iterator<Item = usize> + Clone {}

impl<T: Iterator<Item = usize> + Clone> Peers for T {}

/// An ordered stream of bytes to and from each peer. Nothing here blocks, except `sleep`, `fetch` and `finish`.
pub(crate) trait Wire: Send + 'static {
    /// The longest message that is sent eagerly, that is, before its receiver has asked for it.
    const EAGER_LIMIT: usize;
    /// See [`Waiter::pause`](crate::group::context::Waiter::pause).
    const POLL_COST: u32;

    /// Writes the start of `head` followed by `body`, and returns how many bytes that was. `whole` is the length of
    /// the message that `body` is the rest of.
    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize>;

    /// Adds to `found` the peers that are worth reading from. They are among `expected`, or are others whose bytes have
    /// to be read first.
    fn senders(&mut self, context: &Context, expected: impl Peers, found: &mut Vec<usize>) -> Result<()>;

    /// Reads bytes from `peer`, and returns their count: 0 if nothing has arrived, and an error if nothing ever will.
    /// `whole` is the length of the message that they are part of, or 0 for a frame.
    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize>;

    /// The start of what `read` would give, if the wire has that in memory.
    fn peek(&self, _peer: usize) -> &[u8] {
        &[]
    }

    /// Spins briefly until some rank's bytes have arrived, if the wire can see that without being driven. Returns
    /// whether any have.
    fn spin_for_bytes(&self, _waiter: &mut Waiter<'_>) -> bool {
        false
    }

    /// Drops `count` bytes of what `peek` has just shown.
    fn skip(&mut self, _peer: usize, _count: usize) {}

    /// The rank or link that really holds up a transfer that needs `peer`, or any rank if that is `None`.
    fn awaited(&self, peer: Option<usize>) -> Awaited;

    /// Sleeps for at most `limit`, or until one of `reading` has sent something or one of `writing` has room.
    fn sleep(&mut self, reading: impl Peers, writing: impl Peers, limit: Duration);

    /// A waker with which another thread ends the current `sleep`, or else the next one.
    fn waker(&mut self) -> Waker;

    /// Called before `transfers` are posted.
    fn begin(&mut self, _transfers: &[Transfer<'_>]) {}

    /// Says whether the wire may keep, from one method to the next, a lock that it shares with other threads. That is
    /// allowed only while nothing is going to wait. The same thread calls this again with false before its call
    /// returns.
    fn keep_locked(&mut self, _keep: bool) {}

    /// Called at the end of a batch. Waits for whatever would stop if nothing drove the wire.
    fn finish(&mut self, _context: &Context) -> Result<()> {
        Ok(())
    }

    /// Whether all that was written to `peer` will get there even if nothing drives the wire.
    fn has_sent(&mut self, _context: &Context, _peer: usize) -> Result<bool> {
        Ok(true)
    }

    /// Ends all use of the transfers' buffers. Called after an error, before the program gets them back.
    fn abandon(&mut self) {}

    /// Whether this message goes by zero copy: its receiver should [`fetch`](Self::fetch) it from the sender's own
    /// buffer, and not read it from the stream.
    fn is_zero_copy(&self, _peer: usize, _body: Part) -> bool {
        false
    }

    /// Makes a zero-copy message ready to be fetched, and returns the handle for that, which is not 0.
    ///
    /// # Safety
    /// `body` must stay valid until the receiver has it, or the wire is abandoned.
    unsafe fn expose(&mut self, _context: &Context, _peer: usize, body: Part) -> Result<u64> {
        Ok(body.span.ptr.expose_provenance() as u64)
    }

    /// Copies an exposed message straight into its receive buffer. Returns false if the message has to come through the
    /// stream after all.
    ///
    /// # Safety
    /// `into` must be writable until this returns with success, or the wire is abandoned.
    unsafe fn fetch(&mut self, _waiter: &mut Waiter<'_>, _peer: usize, _handle: u64, _into: Part) -> Result<bool> {
        Ok(false)
    }
}
