//! What a device hands out, given back on drop.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use super::runtime::Device;
use super::sys::{Address, Driver, EventHandle, Flags, Status, StreamHandle};
use crate::platform::sync::lock;
use crate::types::device_kind::DeviceKind;
use crate::types::error::Result;

pub(crate) struct Owned<H: Copy> {
    device: Arc<Device>,
    handle: H,
    /// Needs the handle to be live and no longer in use.
    release: unsafe fn(&Device, &Driver, H) -> Status,
}

pub(crate) type OwnedStream = Owned<StreamHandle>;
/// Device or pinned memory. Its owner must wait for the work that uses it before dropping it.
pub(crate) type Allocation = Owned<Address>;

pub(crate) struct Event {
    owned: Owned<EventHandle>,
    /// The stream that it was last recorded on, and whether that has yet to be seen past it.
    pub(super) stream: AtomicPtr<c_void>,
    pub(super) is_pending: AtomicBool,
}

pub(crate) struct Recording(pub(super) EventHandle, pub(super) StreamHandle);

impl Event {
    #[inline]
    pub fn handle(&self) -> EventHandle {
        self.owned.handle
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.owned.device
    }

    /// Notes that it is about to be recorded on `stream`, which can then be done without borrowing it.
    #[inline]
    pub fn recording_on(&self, stream: StreamHandle) -> Recording {
        self.stream.store(stream.0, Ordering::Relaxed);
        self.is_pending.store(true, Ordering::Relaxed);
        Recording(self.handle(), stream)
    }

    /// For one whose stream has passed a later event.
    pub fn note_passed(&self) {
        self.is_pending.store(false, Ordering::Relaxed);
    }
}

impl<H: Copy + Default> Owned<H> {
    fn create(
        device: &Arc<Device>,
        attempt: &str,
        create: impl FnOnce(&Driver, *mut H) -> Status,
        release: unsafe fn(&Device, &Driver, H) -> Status,
    ) -> Result<Self> {
        let mut handle = H::default();
        device.enter()?.call(attempt, |api| create(api, &mut handle))?;
        Ok(Self { device: Arc::clone(device), handle, release })
    }

    #[inline]
    pub fn handle(&self) -> H {
        self.handle
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }
}

impl<H: Copy> Drop for Owned<H> {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and this is its last use.
        let release = |api: &Driver| unsafe { (self.release)(&self.device, api, self.handle) };
        if let Err(error) = self.device.enter().and_then(|current| current.call("free a resource", release)) {
            tracing::debug!("{error}");
        }
    }
}

// In each of these, the first call writes one handle, and the second gets that handle back.
#[allow(clippy::undocumented_unsafe_blocks, reason = "the comment above is for all of them")]
impl Device {
    pub fn event(self: &Arc<Self>) -> Result<Event> {
        self.event_with(Flags::UNTIMED_EVENT)
    }

    pub fn timed_event(self: &Arc<Self>) -> Result<Event> {
        self.event_with(Flags::TIMED_EVENT)
    }

    fn event_with(self: &Arc<Self>, flags: Flags) -> Result<Event> {
        let create = |api: &Driver, event| unsafe { (api.create_event)(event, flags) };
        let owned =
            Owned::create(self, "create an event", create, |_, api, event| unsafe { (api.destroy_event)(event) })?;
        Ok(Event { owned, stream: AtomicPtr::default(), is_pending: AtomicBool::new(false) })
    }

    pub fn stream(self: &Arc<Self>) -> Result<OwnedStream> {
        // HIP reads an event's stream whenever it is asked about the event, so its streams are used again, not destroyed.
        static SPARE: Mutex<Vec<((DeviceKind, usize), StreamHandle)>> = Mutex::new(Vec::new());
        let is_own = |spare: &mut (_, _)| spare.0 == (self.runtime.kind, self.index);
        let spare = lock(&SPARE).extract_if(.., is_own).next();
        let create = |api: &Driver, stream: *mut StreamHandle| match spare {
            Some((_, spare)) => unsafe {
                stream.write(spare);
                Status::SUCCESS
            },
            None => unsafe { (api.create_stream)(stream, Flags::NON_BLOCKING_STREAM) },
        };
        Owned::create(self, "create a stream", create, |device, api, stream| match device.runtime.kind {
            kind if kind.properties().events_read_their_stream => {
                lock(&SPARE).push(((kind, device.index), stream));
                Status::SUCCESS
            }
            _ => unsafe { (api.destroy_stream)(stream) },
        })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let create = |api: &Driver, address| unsafe { (api.allocate)(address, bytes.max(1)) };
        let attempt = format!("allocate {bytes} bytes on the device");
        Owned::create(self, &attempt, create, |_, api, address| unsafe { (api.free)(address) })
    }

    pub fn allocate_pinned(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let create = |api: &Driver, address: *mut Address| unsafe {
            (api.allocate_pinned)(address.cast::<*mut c_void>(), bytes, 0)
        };
        Owned::create(self, "allocate pinned memory", create, |_, api, address| unsafe { (api.free_pinned)(address.0) })
    }
}

impl Allocation {
    #[inline]
    pub fn ptr(&self) -> *mut u8 {
        self.handle.0.cast()
    }
}
