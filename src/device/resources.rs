//! A device's memory, streams and events, each of which is released when it is dropped.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use super::runtime::Device;
use super::sys::{Address, Driver, EventHandle, Flags, Status, StreamHandle};
use crate::platform::sync::lock;
use crate::types::device_kind::DeviceKind;
use crate::types::error::Result;

/// A handle that the runtime has made on a device. It keeps the device open.
pub(crate) struct Owned<H: Copy> {
    device: Arc<Device>,
    handle: H,
    /// The function that frees the handle, which must be live and no longer in use.
    release: unsafe fn(&Device, &Driver, H) -> Status,
}

pub(crate) type OwnedStream = Owned<StreamHandle>;
/// Device or pinned memory. Its owner must wait for the work that uses it before dropping it.
pub(crate) type Allocation = Owned<Address>;

pub(crate) struct Event {
    owned: Owned<EventHandle>,
    /// The stream that the event was last recorded on.
    pub(super) stream: AtomicPtr<c_void>,
    /// Whether the event has been recorded and not yet been seen to complete.
    pub(super) is_pending: AtomicBool,
}

/// An event and the stream to record it on, for [`Current::record_prepared`](super::Current::record_prepared).
pub(crate) struct PreparedRecord(pub(super) EventHandle, pub(super) StreamHandle);

impl Event {
    #[inline]
    pub fn handle(&self) -> EventHandle {
        self.owned.handle
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.owned.device
    }

    /// Notes that the event is about to be recorded on `stream`. The recording can then be made without borrowing the
    /// event, and so without holding its owner's lock.
    #[inline]
    pub fn prepare_record(&self, stream: StreamHandle) -> PreparedRecord {
        self.stream.store(stream.0, Ordering::Relaxed);
        self.is_pending.store(true, Ordering::Relaxed);
        PreparedRecord(self.handle(), stream)
    }

    /// Marks the event as complete without a query. A later event on the same stream must be known to be complete.
    pub fn mark_complete(&self) {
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

// SAFETY: in each method here, the function that creates writes one handle, and the function that releases gets that
// handle back.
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
        // HIP reads an event's stream whenever the event is queried, so its streams are kept for reuse and never
        // destroyed.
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
