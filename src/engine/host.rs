//! The communicator of every backend that moves host memory. It stages device buffers for them.

use super::mailbox::{Access, HostAccess};
#[cfg(device)]
use super::staging::{DeviceCall, Staging};
use crate::call::Call;
use crate::communicator::Communicator;
use crate::config::Config;
use crate::error::{Result, error};
use crate::group::Group;
use crate::signature::Operation;
use crate::transfer::Transfer;

/// The unsafe methods need validated arguments, and none may be called after an error.
pub(crate) trait HostBackend: Send + 'static {
    /// On host memory. One call of the program may become several of these, all under its signature.
    unsafe fn collective(&mut self, group: &Group, call: &Call<'_, '_>) -> Result<()>;

    unsafe fn batch(&mut self, group: &Group, access: &mut impl Access, transfers: &mut [Transfer<'_>]) -> Result<()>;

    /// On device memory, without staging. `None` if the backend cannot, which must then hold on all ranks.
    #[cfg(device)]
    unsafe fn device_collective(&mut self, _on: &DeviceCall<'_>, _call: &Call<'_, '_>) -> Option<Result<()>> {
        None
    }

    /// Called after an error, before the program gets its buffers back.
    fn abandon(&mut self, _group: &Group) {}
}

struct Host<B> {
    // In this order, so that device work ends before the backend's memory goes, and sends before the goodbye.
    #[cfg(device)]
    staging: Option<Staging>,
    backend: B,
    group: Group,
}

/// Finishes connecting a backend. All ranks call it together.
pub(crate) fn communicator(backend: impl HostBackend, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
    config.device.require_feature()?;
    Ok(Box::new(Host {
        #[cfg(device)]
        staging: Staging::agree(&group, config)?,
        backend,
        group,
    }))
}

impl<B: HostBackend> Host<B> {
    #[inline(never)]
    unsafe fn execute_on_device(&mut self, call: Call<'_, '_>) -> Result<()> {
        #[cfg(device)]
        if let Some(staging) = &mut self.staging {
            // SAFETY: passed on from `execute`.
            return unsafe { staging.execute(&mut self.backend, &self.group, call) };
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

impl<B: HostBackend> Communicator for Host<B> {
    #[inline]
    fn group(&self) -> &Group {
        &self.group
    }

    #[inline]
    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        // SAFETY: the call is validated, and none follows a failure.
        let result = unsafe {
            match call.operation {
                operation if operation == Operation::Synchronize || !call.place().is_host() => {
                    self.execute_on_device(call)
                }
                Operation::Batch => self.backend.batch(&self.group, &mut HostAccess, call.transfers),
                _ => self.backend.collective(&self.group, &call),
            }
        };
        if let Err(error) = &result
            && !error.is_refusal()
        {
            // The others have to hear the reason before they see our links go.
            self.group.announce(error);
            self.backend.abandon(&self.group);
        }
        result
    }
}
