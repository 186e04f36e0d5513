//! Device buffers on a host backend, through pinned memory that is allocated once.
//!
//! Every copy is on the caller's stream, which orders the call with the work before and after it. The call blocks
//! until the stream has produced its input, and returns while the last of its output is still being copied.

mod collective;

use std::sync::Arc;

pub(crate) use self::collective::Passes;
use crate::bootstrap::config::{self, Config};
use crate::device::{Allocation, Current, Device, Event, StreamHandle};
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::types::buffer::Place;
use crate::types::error::{Result, error};

/// The pinned memory for each direction, and the number of windows that it is cut into.
pub(crate) const PINNED_BYTES: usize = 8 << 20;
pub(crate) const WINDOWS: usize = 16;

/// Pinned memory for one direction, with an event for each window that tells when its last copy is done.
pub(crate) struct Side {
    pub memory: Allocation,
    pub events: Vec<Event>,
}

impl Side {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let events = (0..WINDOWS).map(|_| device.event()).collect::<Result<_>>()?;
        Ok(Self { memory: device.allocate_pinned(PINNED_BYTES)?, events })
    }
}

pub(crate) struct Pinned {
    pub from_device: Side,
    pub to_device: Side,
}

impl Pinned {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self { from_device: Side::new(device)?, to_device: Side::new(device)? })
    }
}

/// A call on device memory that is under way.
pub(crate) struct DeviceCall<'a> {
    pub context: &'a Context,
    pub current: Current<'a>,
    pub stream: StreamHandle,
    /// The stream's position at the end of the last call, or at the last `settle`.
    pub mark: &'a Event,
}

impl DeviceCall<'_> {
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the caller's stream, which its buffers promise is alive.
        unsafe { self.current.record(event, self.stream) }
    }

    pub fn wait(&self, event: &Event) -> Result<()> {
        wait_for(&self.current, event, &mut self.context.waiter())
    }

    /// Waits for all that is on the stream.
    pub fn settle(&self) -> Result<()> {
        self.record(self.mark).and_then(|()| self.wait(self.mark))
    }
}

fn wait_for(current: &Current<'_>, event: &Event, waiter: &mut Waiter<'_>) -> Result<()> {
    // Another thread may be capturing a graph.
    current.beside_captures(|| waiter.until_device(|| current.has_passed(event)))
}

/// Before pinned memory that copies may still be using is freed. This waits for our own device only.
pub(crate) fn wait_out(event: &Event) {
    if let Ok(current) = event.device().enter() {
        // A capture that hides the event may be this thread's own. HIP's freeing waits for the device anyway.
        while !current.is_hidden(event) && matches!(current.beside_captures(|| current.has_passed(event)), Ok(false)) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
}

/// # Safety
/// The stream of `place` must be live.
pub(crate) unsafe fn usable_stream(
    device: &Device,
    current: &Current<'_>,
    context: &Context,
    place: Place,
) -> Result<StreamHandle> {
    let (stream, backend) = (device.stream_of(place)?, context.backend());
    // SAFETY: the caller's promise.
    if unsafe { current.is_capturing(stream) }? {
        return Err(error!(
            Unsupported,
            "the stream is capturing a graph, which {backend} cannot join; use nccl or rccl"
        ));
    }
    Ok(stream)
}

pub(crate) struct Staging {
    /// A job may have many sub-groups that never see a device buffer, so theirs is made on first use.
    pinned: Option<Pinned>,
    mark: Event,
    passes: Passes,
}

impl Staging {
    pub fn new(device: &Arc<Device>, ranks: usize) -> Result<Self> {
        Ok(Self { pinned: None, mark: device.event()?, passes: Passes::new(ranks) })
    }

    /// Opens the configured device, if there is one, on all ranks or on none.
    pub fn agree(context: &Context, config: &Config) -> Result<Option<Self>> {
        if config.device == config::Device::None {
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
        self.mark.device()
    }

    /// Waits until the copies of all earlier calls are done.
    pub fn synchronize(&self, context: &Context) -> Result<()> {
        wait_for(&self.device().enter()?, &self.mark, &mut context.waiter())
    }

    /// Runs `body` once earlier calls are done with the pinned memory, and marks where its copies end on the stream.
    ///
    /// # Safety
    /// The stream of `place` must be live.
    pub unsafe fn run(
        &mut self,
        context: &Context,
        place: Place,
        body: impl FnOnce(&DeviceCall<'_>, &Pinned, &mut Passes) -> Result<()>,
    ) -> Result<()> {
        let Self { pinned, mark, passes } = self;
        let current = mark.device().enter()?;
        context.start_clock();
        // SAFETY: the caller's promise.
        let stream = unsafe { usable_stream(mark.device(), &current, context, place) }?;
        let pinned = match pinned {
            Some(pinned) => pinned,
            none => none.insert(Pinned::new(mark.device())?),
        };
        let on = DeviceCall { context, current, stream, mark };
        // The last call's copies may be on another stream, and still be using the pinned memory.
        on.wait(mark)?;
        pinned.to_device.events.iter().chain(&pinned.from_device.events).for_each(Event::note_passed);
        // This fails for another device's stream, on which copies could be started but not waited for.
        on.record(mark)?;
        let result = body(&on, pinned, passes);
        let marked = on.record(mark);
        result.and(marked)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        wait_out(&self.mark);
    }
}
