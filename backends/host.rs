//! The communicator of every backend that moves host memory. It stages device buffers for them.

use std::sync::Arc;

use crate::bootstrap::config::Config;
use crate::comm::call::Call;
use crate::comm::channel::Channel;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
#[cfg(device)]
use crate::device::staging::{DeviceCall, Staging};
use crate::p2p::mailbox::{HostAccess, Mailbox, Wire};
use crate::p2p::posted::{Posted, Shelf};
#[cfg(device)]
use crate::p2p::staging::{Positions, PostedStaging, Windows};
use crate::platform::os::fork::NotInherited;
use crate::platform::sync::lock;
use crate::types::error::{Result, error};
use crate::types::operation::Operation;

/// A backend's collectives. The unsafe methods need validated arguments, and none may be called after an error.
pub(crate) trait HostBackend: Send + 'static {
    /// On host memory. One call of the program may become several of these, all under its signature.
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()>;

    /// On device memory, without staging. `None` if the backend cannot, which must then hold on all ranks.
    #[cfg(device)]
    unsafe fn device_collective(&mut self, _on: &DeviceCall<'_>, _call: &Call<'_, '_>) -> Option<Result<()>> {
        None
    }

    /// Called after an error, before the program gets its buffers back.
    fn abandon(&mut self, _group: &Group) {}
}

struct HostCommunicator<B, W> {
    // In this order, so that device work ends before the backend's memory goes, and sends before the goodbye.
    #[cfg(device)]
    staging: Option<Staging>,
    backend: B,
    /// `None` from when a channel has taken it, until it is fetched from the shelf.
    mailbox: Option<Mailbox<W>>,
    shelf: Shelf<W>,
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
        shelf: Shelf::default(),
        group,
    })))
}

#[inline]
fn fetch<'a, W>(mailbox: &'a mut Option<Mailbox<W>>, shelf: &Shelf<W>) -> Result<&'a mut Mailbox<W>> {
    if mailbox.is_none() {
        *mailbox = lock(shelf).take();
    }
    mailbox
        .as_mut()
        .ok_or_else(|| error!(InvalidArgument, "the channel is in use; expected transfers to go through it"))
}

impl<B: HostBackend, W: Wire> HostCommunicator<B, W> {
    /// By reference, since copying a call that has just been written stalls for as long as a small one takes.
    #[inline]
    unsafe fn dispatch(&mut self, call: &mut Call<'_, '_>) -> Result<()> {
        // SAFETY: the call is validated, and none follows a failure.
        let result = unsafe {
            match call.operation {
                operation if operation == Operation::Synchronize || !call.place().is_host() => {
                    self.execute_on_device(call)
                }
                Operation::Batch => {
                    fetch(&mut self.mailbox, &self.shelf)?.run(&mut HostAccess, &self.group.context, call.transfers)
                }
                _ => self.backend.collective(&self.group, call),
            }
        };
        if let Err(error) = &result
            && !error.is_refusal()
        {
            // The others have to hear the reason before they see our links go.
            self.group.context.announce(error);
            self.backend.abandon(&self.group);
            self.mailbox.iter_mut().for_each(|mailbox| mailbox.wire.abandon());
        }
        result
    }

    #[inline(never)]
    unsafe fn execute_on_device(&mut self, call: &mut Call<'_, '_>) -> Result<()> {
        #[cfg(device)]
        if let Some(staging) = &mut self.staging {
            let (backend, group) = (&mut self.backend, &self.group);
            if call.operation == Operation::Synchronize {
                return staging.synchronize(&group.context);
            }
            let mailbox =
                (call.operation == Operation::Batch).then(|| fetch(&mut self.mailbox, &self.shelf)).transpose()?;
            // SAFETY: the call is validated, and its buffers promise that their stream is alive.
            return unsafe {
                staging.run(&group.context, call.place(), |on, pinned, passes| match mailbox {
                    Some(mailbox) => {
                        let mut windows = Windows { on, pinned, positions: &mut Positions::default() };
                        mailbox.run(&mut windows, &group.context, call.transfers)
                    }
                    None => (backend.device_collective(on, call))
                        .unwrap_or_else(|| passes.run(on, pinned, call, |call| backend.collective(group, &call))),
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

    fn channel(&mut self) -> Result<Box<dyn Channel>> {
        let host = &mut **self;
        host.group.context.check_usable()?;
        let mailbox = host.mailbox.take().or_else(|| lock(&host.shelf).take());
        let mailbox =
            mailbox.ok_or_else(|| error!(InvalidArgument, "the channel is in use; expected one at a time"))?;
        #[cfg_attr(not(device), expect(unused_mut))]
        let mut channel = Posted::new(mailbox, Arc::clone(&host.shelf), host.group.context.for_posted());
        #[cfg(device)]
        {
            channel.staging = host.staging.as_ref().map(|staging| PostedStaging::new(Arc::clone(staging.device())));
        }
        Ok(Box::new(channel))
    }
}
