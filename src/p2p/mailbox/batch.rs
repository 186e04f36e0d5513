//! Runs a blocking batch of sends and receives to its end.

use super::access::Access;
use super::engine::ProgressEngine;
use super::state::Mailbox;
use super::wire::Wire;
use crate::group::context::Context;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

impl<W: Wire> Mailbox<W> {
    /// Completes all of `transfers`.
    ///
    /// # Safety
    /// As for [`ProgressEngine::post`], with no other transfer unfinished.
    pub unsafe fn run(
        &mut self,
        access: &mut impl Access,
        context: &Context,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        self.wire.begin(transfers);
        self.wire.keep_locked(transfers.first().is_some_and(|first| first.region.place.is_host()));
        // SAFETY: the caller's promise.
        let result = unsafe { self.complete(access, context, transfers) };
        self.wire.keep_locked(false);
        result
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn complete(
        &mut self,
        access: &mut impl Access,
        context: &Context,
        transfers: &mut [Transfer<'_>],
    ) -> Result<()> {
        let (count, waiter) = (transfers.len(), &mut context.waiter());
        // Timing decides whether a receive is posted at all, and must not decide which call allocates.
        self.reserve(count);
        let mut engine = ProgressEngine { mailbox: self, access, waiter, transfers };
        // Sends are posted first, so that they are on their way while unexpected messages are copied.
        let last_recv = engine.transfers.iter().rposition(|transfer| !transfer.is_send);
        for sends in [true, false] {
            for index in 0..count {
                // SAFETY: the caller's promise.
                unsafe {
                    if engine.transfers[index].is_send == sends
                        && !(Some(index) == last_recv && engine.receive_unposted(index)?)
                    {
                        engine.post(index)?;
                    }
                }
            }
        }
        while !engine.mailbox.is_idle() {
            if engine.advance()? {
                engine.waiter.progressed();
            } else {
                engine.mailbox.pause(engine.waiter, Self::first_needed)?;
            }
        }
        self.done.clear();
        self.active.drain(..).for_each(|peer| self.peers[peer].is_active = false);
        self.wire.finish(context)
    }
}
