//! Carries out a call on device memory that the vendor has no function for, by copying it through the host backend.

use super::watch::Watch;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::device::staging::Staging;
use crate::group::context::Context;
use crate::types::error::{Result, error};

pub(super) struct Staged {
    staging: Staging,
    /// The host backend's own context cannot be borrowed while that backend makes a call.
    context: Context,
}

impl Staged {
    pub fn new(watch: &Watch, context: &Context) -> Result<Self> {
        Ok(Self { staging: Staging::new(&watch.device, context.size())?, context: context.clone_view() })
    }

    /// Returns once the result is on the device, so that nothing is left for the watchdog to follow.
    ///
    /// # Safety
    /// `call` must be the group's current one, validated, and a collective on device memory.
    pub unsafe fn run(&mut self, host: &mut dyn Communicator, call: &Call<'_, '_>) -> Result<()> {
        let (device, operation) = (self.staging.device(), call.operation);
        let stream = device.stream_of(call.place())?;
        // SAFETY: the call's buffers promise that their stream is alive.
        if call.factor.is_some() || unsafe { device.enter()?.is_capturing(stream) }? {
            return Err(error!(
                Unsupported,
                "{} has no {operation}, so it goes through the host, and can have no factor and be in no graph",
                self.context.backend()
            ));
        }
        host.group().context.start_clock();
        self.context.restore(host.group().context.snapshot());
        // SAFETY: the caller's promise. Each pass is a valid call on host memory, and the host shares our group.
        unsafe {
            self.staging.run(&self.context, call.place(), |on, pinned, passes| {
                passes.run(on, pinned, call, |pass| host.execute(pass)).and_then(|()| on.settle())
            })
        }?;
        // The watchdog's abort lets the stream go on with garbage, which may have been this call's input.
        self.context.own_failure().map_or(Ok(()), Err)
    }
}
