//! Carries out a call on device memory that NCCL has no function for, by staging it through the host backend.

use super::watch::Watch;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::device::staging::Staging;
use crate::group::context::Context;
use crate::types::error::{Result, error};

pub(super) struct Staged {
    staging: Staging,
    /// A second view of the group, since the host backend's own context cannot be borrowed while that backend makes a
    /// call.
    context: Context,
}

impl Staged {
    pub fn new(watch: &Watch, context: &Context) -> Result<Self> {
        Ok(Self { staging: Staging::new(&watch.device, context.size())?, context: context.clone_view() })
    }

    /// Runs the call, and returns once its result is on the device, so that the watchdog has nothing to time.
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
        // SAFETY: the call is validated, and its stream is live. Each chunk is a valid call on host memory, and the
        // host backend shares our group.
        unsafe {
            self.staging.run(&self.context, call.place(), |on, pinned, pipeline| {
                pipeline.run(on, pinned, call, |chunk| host.execute(chunk)).and_then(|()| on.settle())
            })
        }?;
        // The watchdog's abort lets the stream go on with garbage, which may have been this call's input.
        self.context.own_failure().map_or(Ok(()), Err)
    }
}
