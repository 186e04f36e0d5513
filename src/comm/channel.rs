//! The interface through which a worker posts sends and receives to a backend.

use std::task::Waker;

use crate::group::context::Waiter;
use crate::types::buffer::{Buf, Place};
use crate::types::error::{Result, error};
use crate::types::transfer::Transfer;

/// A backend's interface for sends and receives that are started one at a time, on another thread than the collectives.
///
/// Programs post transfers through a [`Worker`](crate::Worker), which drives the channel. The transfers match those of
/// a peer's [`batch`](crate::Communicator::batch) as well as those of its channel. After an error that is not a
/// refusal, the channel is dropped.
///
/// # Safety
/// A transfer's buffer is freed once it has been refused, reported as done or cancelled, or the channel has been
/// dropped. Nothing may touch it after that.
pub unsafe trait Channel: Send {
    /// Starts a transfer. `InvalidArgument` and `Unsupported` refuse just this one.
    ///
    /// The transfer's peer has been checked against the group of whichever communicator handed out the channel. That
    /// communicator may be a wrapper, so memory safety must not rest on the check.
    ///
    /// # Safety
    /// The transfer must be in a place that the channel [`carries`](Self::carries). Its buffer must be left alone until
    /// it is done or cancelled, or the channel is dropped. `id` must be below 65,536, and differ from that of every
    /// other unfinished transfer.
    unsafe fn post(&mut self, waiter: &mut Waiter<'_>, id: usize, transfer: Transfer<'static>) -> Result<()>;

    /// Does what can be done without waiting, and returns whether that was anything. Calls `done` with the id and the
    /// peer of each transfer that has finished.
    fn poll(&mut self, waiter: &mut Waiter<'_>, done: &mut dyn FnMut(usize, usize)) -> Result<bool>;

    /// Takes back a receive that no message has matched yet. Returns whether it did.
    fn cancel(&mut self, id: usize) -> bool;

    /// The position of a receive's message in the order of arrival: a number that grows with each message of one peer
    /// and tag. It is asked only for a receive that the last poll has reported.
    fn arrival(&self, _id: usize) -> u64 {
        0
    }

    /// The [`count`](Transfer::count) of a receive that the last poll has reported, if the channel may have
    /// [cut](Transfer::fit_to) it.
    fn count(&self, _id: usize) -> Option<usize> {
        None
    }

    /// Keeps a copy of a message whose receive the program has dropped, for the next receive that matches it. That may
    /// be one that is posted already, or one in a batch after the channel has been dropped. The message keeps its
    /// [`arrival`](Self::arrival), and comes before those with a later one.
    ///
    /// Any error fails the communicator, so the message is never lost silently.
    fn put_back(
        &mut self,
        _waiter: &mut Waiter<'_>,
        _message: Buf<'_>,
        from: usize,
        tag: u32,
        _arrival: u64,
    ) -> Result<()> {
        Err(error!(
            Unsupported,
            "a dropped receive had a message from rank {from} with tag {tag}, and this backend cannot put it back"
        ))
    }

    /// Whether buffers in this kind of memory can be posted. Others go through the communicator, in order.
    fn carries(&self, place: Place) -> bool {
        place.is_host()
    }

    /// Pauses after a poll that did nothing, and fails as [`Waiter::until`] does. `peer` is the rank that is needed
    /// most, or `None` if any will do.
    fn wait(&mut self, waiter: &mut Waiter<'_>, peer: Option<usize>) -> Result<()> {
        waiter.wait_once(peer)
    }

    /// A waker with which another thread ends a [`wait`](Self::wait), when there is something new to post.
    fn waker(&mut self) -> Waker {
        Waker::noop().clone()
    }
}
