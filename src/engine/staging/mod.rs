//! Device buffers on a host backend, through pinned memory that is allocated once.
//!
//! Every copy is on the caller's stream, which orders the call with the work before and after it. The call blocks
//! until the stream has produced its input, and returns while the last of its output is still being copied.

mod collective;
mod posted;
mod windows;

use std::sync::Arc;

use self::collective::Passes;
pub(crate) use self::posted::PostedStaging;
use self::windows::{Positions, Windows};
use super::host::HostBackend;
use super::mailbox::{Mailbox, Wire};
use crate::buffer::Place;
use crate::call::Call;
use crate::config::{self, Config};
use crate::device::{Allocation, Current, Device, Event, StreamHandle};
use crate::error::{Result, error};
use crate::group::{Group, Waiter};
use crate::operation::Operation;

/// The pinned memory for each direction, and the number of windows that it is cut into.
const PINNED_BYTES: usize = 8 << 20;
const WINDOWS: usize = 16;

/// Pinned memory for one direction, with an event for each window that tells when its last copy is done.
struct Side {
    memory: Allocation,
    events: Vec<Event>,
}

impl Side {
    fn new(device: &Arc<Device>) -> Result<Self> {
        let events = (0..WINDOWS).map(|_| device.event()).collect::<Result<_>>()?;
        Ok(Self { memory: device.allocate_pinned(PINNED_BYTES)?, events })
    }
}

struct Pinned {
    from_device: Side,
    to_device: Side,
}

impl Pinned {
    fn new(device: &Arc<Device>) -> Result<Self> {
        Ok(Self { from_device: Side::new(device)?, to_device: Side::new(device)? })
    }
}

/// A call on device memory that is under way.
pub(crate) struct DeviceCall<'a> {
    pub group: &'a Group,
    pub current: Current<'a>,
    pub stream: StreamHandle,
    /// The stream's position at the end of the last call, or at the last `settle`.
    mark: &'a Event,
}

impl DeviceCall<'_> {
    fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: the caller's stream, which its buffers promise is alive.
        unsafe { self.current.record(event, self.stream) }
    }

    fn wait(&self, event: &Event) -> Result<()> {
        wait_for(&self.current, event, &mut self.group.waiter())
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
fn wait_out(event: &Event) {
    if let Ok(current) = event.device().enter() {
        // A capture that hides the event may be this thread's own. HIP's freeing waits for the device anyway.
        while !current.is_hidden(event) && matches!(current.beside_captures(|| current.has_passed(event)), Ok(false)) {
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    }
}

/// # Safety
/// The stream of `place` must be live.
unsafe fn usable_stream(device: &Device, current: &Current<'_>, group: &Group, place: Place) -> Result<StreamHandle> {
    let (stream, backend) = (device.stream_of(place)?, group.backend());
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
    /// Opens the configured device, if there is one, on all ranks or on none.
    pub fn agree(group: &Group, config: &Config) -> Result<Option<Self>> {
        if config.device == config::Device::None {
            return Ok(None);
        }
        let staging = Device::open(config).and_then(|device| {
            let pinned = group.control().charter.is_whole_job().then(|| Pinned::new(&device)).transpose()?;
            Ok(Self { pinned, mark: device.event()?, passes: Passes::new(group.size()) })
        });
        group.agree_on(staging).map(Some)
    }

    pub fn for_posted(&self) -> PostedStaging {
        PostedStaging::new(Arc::clone(self.mark.device()))
    }

    /// # Safety
    /// `call` must be validated, and be `synchronize` or on device memory. `mailbox` is given for a batch only.
    pub unsafe fn execute(
        &mut self,
        backend: &mut impl HostBackend,
        mailbox: Option<&mut Mailbox<impl Wire>>,
        group: &Group,
        call: &mut Call<'_, '_>,
    ) -> Result<()> {
        let Self { pinned, mark, passes } = self;
        let current = mark.device().enter()?;
        group.start_clock();
        if call.operation == Operation::Synchronize {
            return wait_for(&current, mark, &mut group.waiter());
        }
        // SAFETY: the call's stream, which its buffers promise is alive.
        let stream = unsafe { usable_stream(mark.device(), &current, group, call.place()) }?;
        let pinned = match pinned {
            Some(pinned) => pinned,
            none => none.insert(Pinned::new(mark.device())?),
        };
        let on = DeviceCall { group, current, stream, mark };
        // The last call's copies may be on another stream, and still be using the pinned memory.
        on.wait(mark)?;
        pinned.to_device.events.iter().chain(&pinned.from_device.events).for_each(Event::note_passed);
        // This fails for another device's stream, on which copies could be started but not waited for.
        on.record(mark)?;
        // SAFETY: the caller's promise.
        let result = unsafe {
            match mailbox {
                Some(mailbox) => {
                    let mut windows = Windows { on: &on, pinned, positions: &mut Positions::default() };
                    mailbox.run(&mut windows, group, call.transfers)
                }
                None => (backend.device_collective(&on, call))
                    .unwrap_or_else(|| passes.run(backend, &on, (&pinned.from_device, &pinned.to_device), call)),
            }
        };
        let marked = on.record(mark);
        result.and(marked)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        wait_out(&self.mark);
    }
}
