//! What a device hands out, given back on drop.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;

use super::runtime::Device;
use super::sys::{Address, Driver, EventHandle, Flags, Status, StreamHandle};
use crate::error::Result;

pub(crate) struct Owned<H: Copy> {
    device: Arc<Device>,
    handle: H,
    /// Needs the handle to be live and no longer in use.
    release: unsafe fn(&Driver, H) -> Status,
}

pub(crate) type OwnedStream = Owned<StreamHandle>;
/// Device or pinned memory. Its owner must wait for the work that uses it before dropping it.
pub(crate) type Allocation = Owned<Address>;

pub(crate) struct Event {
    owned: Owned<EventHandle>,
    /// The stream that it was last recorded on.
    pub(super) stream: AtomicPtr<c_void>,
}

impl Event {
    #[inline]
    pub fn handle(&self) -> EventHandle {
        self.owned.handle
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.owned.device
    }
}

impl<H: Copy + Default> Owned<H> {
    fn create(
        device: &Arc<Device>,
        attempt: &str,
        create: impl FnOnce(&Driver, *mut H) -> Status,
        release: unsafe fn(&Driver, H) -> Status,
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
        let release = |api: &Driver| unsafe { (self.release)(api, self.handle) };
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
        let owned = Owned::create(self, "create an event", create, |api, event| unsafe { (api.destroy_event)(event) })?;
        Ok(Event { owned, stream: AtomicPtr::default() })
    }

    pub fn stream(self: &Arc<Self>) -> Result<OwnedStream> {
        let create = |api: &Driver, stream| unsafe { (api.create_stream)(stream, Flags::NON_BLOCKING_STREAM) };
        Owned::create(self, "create a stream", create, |api, stream| unsafe { (api.destroy_stream)(stream) })
    }

    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let create = |api: &Driver, address| unsafe { (api.allocate)(address, bytes.max(1)) };
        let attempt = format!("allocate {bytes} bytes on the device");
        Owned::create(self, &attempt, create, |api, address| unsafe { (api.free)(address) })
    }

    pub fn allocate_pinned(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let create = |api: &Driver, address: *mut Address| unsafe {
            (api.allocate_pinned)(address.cast::<*mut c_void>(), bytes, 0)
        };
        Owned::create(self, "allocate pinned memory", create, |api, address| unsafe { (api.free_pinned)(address.0) })
    }
}

impl Allocation {
    #[inline]
    pub fn ptr(&self) -> *mut u8 {
        self.handle.0.cast()
    }
}
