//! Staging for the device buffers of posted transfers.
//!
//! These transfers finish in any order, so their copies go on a stream of our own. The copies start once the caller's
//! stream has done its earlier work, and are waited for before a transfer counts as done.

use std::sync::Arc;

use super::windows::{Positions, Windows};
use crate::device::staging::{DeviceCall, Pinned, block_until_complete, usable_stream};
use crate::device::{Device, Event, OwnedStream};
use crate::group::context::Context;
use crate::types::buffer::Place;
use crate::types::error::{Result, error};

struct Resources {
    pinned: Pinned,
    positions: Positions,
    stream: OwnedStream,
    fence: Event,
}

pub(crate) struct PostedStaging {
    device: Arc<Device>,
    /// `None` until the first transfer in device memory.
    resources: Option<Resources>,
}

impl PostedStaging {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, resources: None }
    }

    pub fn reaches(&self, place: Place) -> bool {
        self.device.stream_of(place).is_ok()
    }

    pub fn is_in_use(&self) -> bool {
        self.resources.is_some()
    }

    /// Waits for the work that is on the stream of `place`. The first call also makes the pinned memory and our stream.
    ///
    /// # Safety
    /// The stream of `place` must be live.
    pub unsafe fn wait_for_stream(&mut self, context: &Context, place: Place) -> Result<()> {
        let (device, current) = (&self.device, self.device.enter()?);
        // SAFETY: the caller's promise.
        let stream = unsafe { usable_stream(device, &current, context, place) }?;
        let resources = match &mut self.resources {
            Some(resources) => resources,
            none => {
                current.ignore_captures_on_this_thread()?;
                let (pinned, stream, fence) = (Pinned::new(device)?, device.stream()?, device.event()?);
                none.insert(Resources { pinned, positions: Positions::default(), stream, fence })
            }
        };
        DeviceCall { context, current, stream, fence: &resources.fence }.synchronize()
    }

    pub fn with_windows<T>(
        &mut self,
        context: &Context,
        body: impl FnOnce(&mut Windows<'_>) -> Result<T>,
    ) -> Result<T> {
        let Resources { pinned, positions, stream, fence } =
            self.resources.as_mut().ok_or_else(|| error!(Backend, "no transfer is on a device"))?;
        let on = DeviceCall { context, current: self.device.enter()?, stream: stream.handle(), fence };
        body(&mut Windows { on: &on, pinned, positions })
    }
}

impl Drop for PostedStaging {
    fn drop(&mut self) {
        if let (Some(Resources { stream, fence, .. }), Ok(current)) = (&self.resources, self.device.enter()) {
            // SAFETY: the stream is ours.
            let _ = unsafe { current.record(fence, stream.handle()) };
            block_until_complete(fence);
        }
    }
}
