//! Carries out a call on device memory that NCCL has no function for, by staging it through the host backend.

use super::state::CommState;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::device::staging::Staging;
use crate::group::context::Context;
use crate::platform::sync::lock;
use crate::types::error::{Result, error};

/// Runs the call, and returns once its result is on the device, so that the watchdog has nothing to time. `context` is
/// another view of the group of `host`.
///
/// # Safety
/// `call` must be the group's current one, validated, and a collective on device memory.
#[inline(never)]
pub(super) unsafe fn run(
    state: &CommState,
    context: &Context,
    host: &mut dyn Communicator,
    call: &Call<'_, '_>,
) -> Result<()> {
    let (device, operation) = (&state.device, call.operation);
    let stream = device.stream_of(call.place())?;
    // SAFETY: the call's buffers promise that their stream is alive.
    if call.factor.is_some() || unsafe { device.enter()?.is_capturing(stream) }? {
        return Err(error!(
            Unsupported,
            "{} has no {operation} like this one, so it goes through the host, and can have no factor and be in no graph",
            context.backend()
        ));
    }
    host.group().context.start_clock();
    context.restore(host.group().context.snapshot());
    // The input may be an earlier call's result. The other ranks take what they receive here as final, so that result
    // has to be known to be right first.
    state.wait_for_calls(context)?;
    let mut staging = lock(&state.staging);
    let staging = match &mut *staging {
        Some(staging) => staging,
        none => none.insert(Staging::new(device, context.size())?),
    };
    // SAFETY: the call is validated, and its stream is live. Each chunk is a valid call on host memory, and the host
    // backend shares our group.
    unsafe {
        staging.run(context, call.place(), |on, pinned, pipeline| {
            // An abort lets a graph's replay end with garbage, which must not be sent on.
            pipeline.run(on, pinned, call, |chunk| context.own_failure().map_or_else(|| host.execute(chunk), Err))
        })
    }?;
    staging.synchronize(context)
}
