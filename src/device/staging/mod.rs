//! Staging: runs calls on device buffers over a host backend, by copying them through pinned memory that is allocated
//! once.
//!
//! [`Staging`] holds a communicator's [`Pinned`] memory, and a [`DeviceCall`] is one call that is using it. Every copy
//! is on the caller's stream, which orders the call with the work before and after it. The call blocks until the stream
//! has produced its input, and returns while the last of its output is still being copied.

mod collective;
mod lengths;

use std::sync::Arc;

pub(crate) use self::collective::Pipeline;
use crate::bootstrap::config::Config;
use crate::device::{Allocation, Current, Device, Event, StreamHandle};
use crate::group::context::{Context, Waiter};
use crate::types::buffer::Place;
use crate::types::error::{Result, error};

/// The bytes of pinned memory for each direction.
pub(crate) const PINNED_BYTES: usize = 8 << 20;
/// The number of windows that sends and receives cut a pinned buffer into.
pub(crate) const WINDOWS: usize = 16;

/// Pinned memory for one direction, with an event for each window that tells when its last copy is done.
pub(crate) struct PinnedBuffer {
    pub memory: Allocation,
    pub events: Vec<Event>,
}

impl PinnedBuffer {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let events = (0..WINDOWS).map(|_| device.event()).collect::<Result<_>>()?;
        Ok(Self { memory: device.allocate_pinned(PINNED_BYTES)?, events })
    }
}

/// The pinned buffers for both directions.
pub(crate) struct Pinned {
    pub from_device: PinnedBuffer,
    pub to_device: PinnedBuffer,
}

impl Pinned {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self { from_device: PinnedBuffer::new(device)?, to_device: PinnedBuffer::new(device)? })
    }
}

/// A call on device memory that is under way.
pub(crate) struct DeviceCall<'a> {
    pub context: &'a Context,
    pub current: Current<'a>,
    pub stream: StreamHandle,
    /// An event that marks the stream's position at the end of the last call, or at the last [`synchronize`](Self::synchronize).
    pub fence: &'a Event,
}

impl DeviceCall<'_> {
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: this is the caller's stream, which has to be alive for as long as the call's buffers are in use.
        unsafe { self.current.record(event, self.stream) }
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        wait_for(&self.current, event, &mut self.context.waiter())
    }

    /// Waits for all the work that is on the stream, up to the call's deadline.
    pub fn synchronize(&self) -> Result<()> {
        self.record(self.fence).and_then(|()| self.wait(self.fence))
    }
}

fn wait_for(current: &Current<'_>, event: &Event, waiter: &mut Waiter<'_>) -> Result<()> {
    // Another thread may be capturing a graph, which a query in the usual capture mode would invalidate.
    current.with_relaxed_capture(|| waiter.until_device(|| current.is_complete(event)))
}

/// Blocks until `event` is complete, before pinned memory that copies may still be using is freed. It has no deadline,
/// and depends only on this rank's own device.
pub(crate) fn block_until_complete(event: &Event) {
    if let Ok(current) = event.device().enter() {
        // A capture that prevents the query may be this thread's own, and so never end while we wait. Giving up then is
        // safe, since HIP waits for the device when it frees memory.
        while !current.is_masked_by_capture(event)
            && matches!(current.with_relaxed_capture(|| current.is_complete(event)), Ok(false))
        {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
}

/// Returns the stream of `place`, or `Unsupported` if staging cannot use it.
///
/// # Safety
/// The stream of `place` must be live.
pub(crate) unsafe fn usable_stream(
    device: &Device,
    current: &Current<'_>,
    context: &Context,
    place: Place,
) -> Result<StreamHandle> {
    let (stream, backend) = (device.stream_of(place)?, context.backend());
    // SAFETY: the caller promises that the stream is live.
    if unsafe { current.is_capturing(stream) }? {
        return Err(error!(
            Unsupported,
            "the stream is capturing a graph, which {backend} cannot join; use nccl or rccl"
        ));
    }
    Ok(stream)
}

/// What a communicator keeps for staging.
pub(crate) struct Staging {
    /// A sub-group allocates this on first use, since a job may have many that never see a device buffer.
    pinned: Option<Pinned>,
    /// Recorded after each call's last copy.
    fence: Event,
    pipeline: Pipeline,
}

impl Staging {
    pub fn new(device: &Arc<Device>, ranks: usize) -> Result<Self> {
        Ok(Self { pinned: None, fence: device.event()?, pipeline: Pipeline::new(ranks) })
    }

    /// Opens the configured device, if there is one. All ranks call it together, and it fails on all if it fails on
    /// any.
    pub fn agree(context: &Context, config: &Config) -> Result<Option<Self>> {
        if !config.has_device() {
            return Ok(None);
        }
        let staging = Device::open(config).and_then(|device| {
            let pinned = context.control().membership.is_whole_job().then(|| Pinned::new(&device)).transpose()?;
            let mut staging = Self::new(&device, context.size())?;
            staging.pinned = pinned;
            Ok(staging)
        });
        context.agree_on(staging).map(Some)
    }

    pub fn device(&self) -> &Arc<Device> {
        self.fence.device()
    }

    /// Waits until the copies of all earlier calls are done.
    pub fn synchronize(&self, context: &Context) -> Result<()> {
        wait_for(&self.device().enter()?, &self.fence, &mut context.waiter())
    }

    /// Runs `body` once earlier calls are done with the pinned memory, and marks where its copies end on the stream.
    ///
    /// # Safety
    /// The stream of `place` must be live.
    pub unsafe fn run(
        &mut self,
        context: &Context,
        place: Place,
        body: impl FnOnce(&DeviceCall<'_>, &Pinned, &mut Pipeline) -> Result<()>,
    ) -> Result<()> {
        let Self { pinned, fence, pipeline } = self;
        let current = fence.device().enter()?;
        context.start_clock();
        // SAFETY: the caller promises that the stream is live.
        let stream = unsafe { usable_stream(fence.device(), &current, context, place) }?;
        let pinned = match pinned {
            Some(pinned) => pinned,
            none => none.insert(Pinned::new(fence.device())?),
        };
        let on = DeviceCall { context, current, stream, fence };
        // The last call's copies may be on another stream, and still be using the pinned memory.
        on.wait(fence)?;
        pinned.to_device.events.iter().chain(&pinned.from_device.events).for_each(Event::mark_complete);
        // Recording the event rejects a stream of another device, on which copies could be started but not waited for.
        on.record(fence)?;
        let result = body(&on, pinned, pipeline);
        let marked = on.record(fence);
        result.and(marked)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        block_until_complete(&self.fence);
    }
}
