//! The channel of every host backend. It takes over the communicator's own mailbox, for another thread to drive.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::mailbox::{Access, HostAccess, Mailbox, ProgressEngine, Wire};
#[cfg(device)]
use super::staging::PostedStaging;
use crate::comm::channel::Channel;
use crate::comm::validate::check_transfer;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::platform::sync::lock;
use crate::types::buffer::{Buf, BufMut, Place};
use crate::types::error::{Result, error, require};
use crate::types::transfer::Transfer;

/// Where a dropped channel leaves the mailbox for its communicator to take back.
pub(crate) type MailboxSlot<W> = Arc<Mutex<Option<Mailbox<W>>>>;

pub(crate) struct MailboxChannel<W: Wire> {
    /// `None` only during the drop.
    mailbox: Option<Mailbox<W>>,
    slot: MailboxSlot<W>,
    /// The transfers, indexed by id. The entries of those that have finished are stale.
    transfers: Vec<Transfer<'static>>,
    /// The finished transfers whose last frame the wire has yet to send, by peer.
    unsent: BTreeMap<usize, Vec<usize>>,
    has_failed: bool,
    #[cfg(device)]
    pub staging: Option<PostedStaging>,
    context: Context,
}

/// A call of the progress engine, as a value, so that it can be made with either kind of [`Access`].
enum EngineCall<'a> {
    Post(usize),
    /// Puts back a message, which has this serial.
    PutBack(&'a Transfer<'a>, u64),
    Advance,
}

impl EngineCall<'_> {
    /// # Safety
    /// As for [`ProgressEngine::post`] or [`ProgressEngine::put_back`].
    unsafe fn run(self, mut engine: ProgressEngine<'_, '_, '_, impl Wire, impl Access>) -> Result<bool> {
        match self {
            // SAFETY: the caller's promise.
            Self::Post(id) => unsafe { engine.post(id) }.map(|()| true),
            // SAFETY: the caller's promise.
            Self::PutBack(message, serial) => unsafe { engine.put_back(message, serial) }.map(|()| true),
            Self::Advance => engine.advance(),
        }
    }
}

impl<W: Wire> MailboxChannel<W> {
    pub fn new(mailbox: Mailbox<W>, slot: MailboxSlot<W>, context: Context) -> Self {
        Self {
            mailbox: Some(mailbox),
            slot,
            transfers: Vec::new(),
            unsent: BTreeMap::new(),
            has_failed: false,
            #[cfg(device)]
            staging: None,
            context,
        }
    }

    /// If the transfer is in device memory, readies the staging and waits for the work on the transfer's stream.
    #[cfg_attr(not(device), expect(unused_variables))]
    fn prepare_staging(&mut self, context: &Context, transfer: &Transfer<'_>) -> Result<()> {
        #[cfg(device)]
        if let Some(staging) = self.staging.as_mut().filter(|_| !transfer.region.place.is_host()) {
            // SAFETY: the transfer's buffer promises that its stream is alive.
            unsafe { staging.wait_for_stream(context, transfer.region.place) }?;
        }
        Ok(())
    }

    /// # Safety
    /// To post, the caller must keep the promises of [`Channel::post`]. Any buffer must have been through
    /// [`prepare_staging`](Self::prepare_staging).
    unsafe fn run(&mut self, waiter: &mut Waiter<'_>, call: EngineCall<'_>) -> Result<bool> {
        let Some(mailbox) = self.mailbox.as_mut().filter(|_| !self.has_failed) else {
            return Err(error!(Backend, "the channel has failed"));
        };
        let transfers = &mut self.transfers[..];
        self.has_failed = true;
        #[cfg(device)]
        if let Some(staging) = self.staging.as_mut().filter(|staging| staging.is_in_use()) {
            let frees_a_buffer = matches!(call, EngineCall::PutBack(..));
            let progressed = staging.with_windows(waiter.context(), |access| {
                // SAFETY: the caller's promise, and windows reach both kinds of memory.
                let progressed = unsafe { call.run(ProgressEngine { mailbox, access, waiter, transfers }) }?;
                if frees_a_buffer || !mailbox.done.is_empty() {
                    access.release()?;
                }
                Ok(progressed)
            });
            return progressed.inspect(|_| self.has_failed = false);
        }
        // SAFETY: the caller's promise, and no transfer has been on a device.
        unsafe { call.run(ProgressEngine { mailbox, access: &mut HostAccess, waiter, transfers }) }
            .inspect(|_| self.has_failed = false)
    }
}

// SAFETY: the mailbox uses only unfinished transfers, and the drop abandons the wire if there are any.
unsafe impl<W: Wire> Channel for MailboxChannel<W> {
    unsafe fn post(&mut self, waiter: &mut Waiter<'_>, id: usize, transfer: Transfer<'static>) -> Result<()> {
        self.prepare_staging(waiter.context(), &transfer)?;
        if self.transfers.len() <= id {
            self.transfers.resize_with(id + 1, || Transfer::recv_any(BufMut::new::<u8>(&mut [])));
        }
        self.transfers[id] = transfer;
        self.mailbox.iter_mut().for_each(|mailbox| mailbox.wire.begin(&self.transfers[id..=id]));
        // SAFETY: the caller's promise.
        unsafe { self.run(waiter, EngineCall::Post(id)) }.map(drop)
    }

    fn poll(&mut self, waiter: &mut Waiter<'_>, done: &mut dyn FnMut(usize, usize)) -> Result<bool> {
        // SAFETY: this posts nothing, and the buffers of unfinished transfers are still valid, as `post` requires.
        let mut progressed = unsafe { self.run(waiter, EngineCall::Advance) }?;
        let Some(mailbox) = &mut self.mailbox else { return Ok(false) };
        let (Mailbox { wire, done: finished, .. }, context) = (&mut *mailbox, waiter.context());
        let mut has_sent = |wire: &mut W, peer| wire.has_sent(context, peer).inspect_err(|_| self.has_failed = true);
        let mut report = |id, peer| {
            progressed = true;
            done(id, peer);
        };
        for (&peer, ids) in &mut self.unsent {
            if has_sent(wire, peer)? {
                ids.drain(..).for_each(|id| report(id, peer));
            }
        }
        self.unsent.retain(|_, ids| !ids.is_empty());
        for id in finished.drain(..) {
            let transfer = &self.transfers[id];
            let peer = transfer.source.or(transfer.peer).unwrap_or_default();
            // Nothing drives the wire once the last transfer has been reported. So a transfer that ended by writing a
            // frame is reported only when that frame has been sent.
            let wrote_last = transfer.is_send || wire.is_zero_copy(peer, transfer.region.into());
            if !wrote_last || (!self.unsent.contains_key(&peer) && has_sent(wire, peer)?) {
                report(id, peer);
            } else {
                self.unsent.entry(peer).or_default().push(id);
            }
        }
        mailbox.remove_idle_peers();
        Ok(progressed)
    }

    fn cancel(&mut self, id: usize) -> bool {
        self.mailbox
            .as_mut()
            .zip(self.transfers.get(id))
            .is_some_and(|(mailbox, transfer)| mailbox.cancel(id, transfer, self.context.rank()))
    }

    fn count(&self, id: usize) -> Option<usize> {
        self.transfers.get(id).map(Transfer::count)
    }

    fn arrival(&self, id: usize) -> u64 {
        self.mailbox.as_ref().map_or(0, |mailbox| mailbox.serial_of(id))
    }

    fn put_back(
        &mut self,
        waiter: &mut Waiter<'_>,
        message: Buf<'_>,
        from: usize,
        tag: u32,
        arrival: u64,
    ) -> Result<()> {
        let place = message.place();
        require!(self.carries(place), "the message is in {place:?}; expected memory that the channel carries");
        let message = Transfer::send(message, from).tag(tag);
        check_transfer(&message, self.context.size())?;
        self.prepare_staging(waiter.context(), &message)?;
        // SAFETY: the message was checked and its staging prepared above, and it is borrowed until this returns.
        unsafe { self.run(waiter, EngineCall::PutBack(&message, arrival)) }.map(drop)
    }

    fn carries(&self, place: Place) -> bool {
        #[cfg(device)]
        if self.staging.as_ref().is_some_and(|staging| staging.reaches(place)) {
            return true;
        }
        place.is_host()
    }

    fn wait(&mut self, waiter: &mut Waiter<'_>, peer: Option<usize>) -> Result<()> {
        self.mailbox.as_mut().map_or(Ok(()), |mailbox| mailbox.pause(waiter, |_| peer))
    }

    fn waker(&mut self) -> Waker {
        self.mailbox.as_mut().map_or_else(|| Waker::noop().clone(), |mailbox| mailbox.wire.waker())
    }
}

impl<W: Wire> Drop for MailboxChannel<W> {
    fn drop(&mut self) {
        let Some(mut mailbox) = self.mailbox.take() else { return };
        if self.has_failed || !mailbox.is_idle() || !mailbox.done.is_empty() || !self.unsent.is_empty() {
            let rank = self.context.rank();
            self.context
                .announce(&error!(Aborted by rank, "rank {rank} dropped its channel with transfers unfinished"));
            return mailbox.wire.abandon();
        }
        *lock(&self.slot) = Some(mailbox);
    }
}
