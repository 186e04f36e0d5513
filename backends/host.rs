//! The communicator of every backend that moves host memory. It stages device buffers for them.

use std::sync::Arc;

use crate::bootstrap::config::Config;
use crate::comm::call::Call;
use crate::comm::channel::Channel;
use crate::comm::communicator::{Communicator, run_with};
use crate::comm::group::Group;
#[cfg(device)]
use crate::device::staging::{DeviceCall, Staging};
use crate::p2p::channel::{MailboxChannel, MailboxSlot};
use crate::p2p::mailbox::{HostAccess, Mailbox, Wire};
#[cfg(device)]
use crate::p2p::staging::{Positions, PostedStaging, Windows};
use crate::platform::os::fork::NotInherited;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result, error};
use crate::types::operation::Operation;

/// A backend's collectives. The unsafe methods need validated arguments, and none may be called after an error.
pub(crate) trait HostBackend: Send + 'static {
    /// Runs a collective on host memory. One call of the program may become several of these, all under its signature.
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()>;

    /// Runs a collective on device memory, without staging. Returns `None` if the backend cannot, which must then be
    /// so on all ranks.
    #[cfg(device)]
    unsafe fn device_collective(&mut self, _on: &DeviceCall<'_>, _call: &Call<'_, '_>) -> Option<Result<()>> {
        None
    }

    /// Ends all use of the call's buffers. Called after an error, before the program gets them back.
    fn abandon(&mut self, _group: &Group) {}
}

struct HostCommunicator<B, W> {
    // The fields are dropped in this order, so that device work ends before the backend's memory is freed, and sends
    // end before the group says goodbye to its peers.
    #[cfg(device)]
    staging: Option<Staging>,
    backend: B,
    /// `None` from when a channel has taken the mailbox, until it is reclaimed from `slot`.
    mailbox: Option<Mailbox<W>>,
    slot: MailboxSlot<W>,
    group: Group,
}

/// Finishes connecting a backend, whose transfers go over `wire`. All ranks call it together.
pub(crate) fn communicator(
    backend: impl HostBackend,
    wire: impl Wire,
    group: Group,
    config: &Config,
) -> Result<Box<dyn Communicator>> {
    config.device.require_feature()?;
    Ok(Box::new(NotInherited::new(HostCommunicator {
        #[cfg(device)]
        staging: Staging::agree(&group.context, config)?,
        backend,
        mailbox: Some(Mailbox::new(wire, group.size())),
        slot: MailboxSlot::default(),
        group,
    })))
}

/// The communicator's mailbox, which is first taken back if a channel has left it in `slot`.
#[inline]
fn reclaim<'a, W>(mailbox: &'a mut Option<Mailbox<W>>, slot: &MailboxSlot<W>) -> Result<&'a mut Mailbox<W>> {
    if mailbox.is_none() {
        *mailbox = lock(slot).take();
    }
    mailbox
        .as_mut()
        .ok_or_else(|| error!(InvalidArgument, "the channel is in use; expected transfers to go through it"))
}

impl<B: HostBackend, W: Wire> HostCommunicator<B, W> {
    /// # Safety
    /// As for [`Communicator::execute`].
    #[inline]
    unsafe fn dispatch(&mut self, call: &mut Call<'_, '_>) -> Result<()> {
        // SAFETY: the call is validated, and none follows a failure.
        let result = unsafe {
            match call.operation {
                operation if operation == Operation::Synchronize || !call.place().is_host() => {
                    self.execute_on_device(call)
                }
                Operation::Batch => {
                    reclaim(&mut self.mailbox, &self.slot)?.run(&mut HostAccess, &self.group.context, call.transfers)
                }
                _ => self.backend.collective(&self.group, call),
            }
        };
        if let Err(error) = &result
            && !error.is_refusal()
        {
            // The other ranks have to hear the reason before they see our links close.
            self.group.context.announce(error);
            self.release_buffers();
        }
        result
    }

    /// After a failure, stops the peers and the network from using the program's buffers.
    #[cold]
    fn release_buffers(&mut self) {
        self.backend.abandon(&self.group);
        self.mailbox.iter_mut().for_each(|mailbox| mailbox.wire.abandon());
    }

    /// # Safety
    /// As for [`Communicator::execute`].
    #[inline(never)]
    unsafe fn execute_on_device(&mut self, call: &mut Call<'_, '_>) -> Result<()> {
        #[cfg(device)]
        if let Some(staging) = &mut self.staging {
            let (backend, group) = (&mut self.backend, &self.group);
            if call.operation == Operation::Synchronize {
                return staging.synchronize(&group.context);
            }
            let mailbox =
                (call.operation == Operation::Batch).then(|| reclaim(&mut self.mailbox, &self.slot)).transpose()?;
            // SAFETY: the call is validated, and its buffers promise that their stream is alive.
            return unsafe {
                staging.run(&group.context, call.place(), |on, pinned, pipeline| match mailbox {
                    Some(mailbox) => {
                        let mut windows = Windows { on, pinned, positions: &mut Positions::default() };
                        mailbox.run(&mut windows, &group.context, call.transfers)
                    }
                    None => (backend.device_collective(on, call))
                        .unwrap_or_else(|| pipeline.run(on, pinned, call, |call| backend.collective(group, &call))),
                })
            };
        }
        match call.operation {
            Operation::Synchronize => Ok(()),
            _ => Err(error!(
                Unsupported,
                "the buffers are in {:?}, but device is none; set it to cuda or rocm",
                call.place()
            )),
        }
    }
}

impl<B: HostBackend, W: Wire> Communicator for NotInherited<HostCommunicator<B, W>> {
    #[inline]
    fn group(&self) -> &Group {
        &self.group
    }

    #[inline(always)]
    unsafe fn execute(&mut self, mut call: Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.dispatch(&mut call) }
    }

    #[inline(always)]
    fn run(&mut self, mut call: Call<'_, '_>) -> Result<()> {
        // SAFETY: `run_with` passes on only a call that it has validated, on a communicator that is not poisoned.
        run_with(self, &mut call, |this, call| unsafe { this.dispatch(call) })
    }

    fn abandon(&mut self, _: &Error) {
        self.release_buffers();
    }

    fn channel(&mut self) -> Result<Box<dyn Channel>> {
        let host = &mut **self;
        host.group.context.check_usable()?;
        let mailbox = host.mailbox.take().or_else(|| lock(&host.slot).take());
        let mailbox =
            mailbox.ok_or_else(|| error!(InvalidArgument, "the channel is in use; expected one at a time"))?;
        #[cfg_attr(not(device), expect(unused_mut))]
        let mut channel = MailboxChannel::new(mailbox, Arc::clone(&host.slot), host.group.context.for_posted());
        #[cfg(device)]
        {
            channel.staging = host.staging.as_ref().map(|staging| PostedStaging::new(Arc::clone(staging.device())));
        }
        Ok(Box::new(channel))
    }
}
