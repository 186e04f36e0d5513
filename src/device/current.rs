//! Copies, events and queries on a device, all of which need it to be the thread's current device.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::resources::{Event, PreparedRecord};
use super::runtime::{Device, VendorApi};
use super::sys::{Address, CaptureMode, CaptureStatus, Context, Driver, Status, StreamHandle};
use crate::comm::blocks::Span;
use crate::types::error::Result;

/// A guard that proves that a device is current. Dropping it restores the thread's previous device.
pub(crate) struct Current<'a> {
    device: &'a Device,
    previous: Option<(Context, c_int)>,
    _this_thread: PhantomData<*const ()>,
}

impl Device {
    /// Makes this device current on the calling thread until the guard is dropped.
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        let (ours, mut theirs) = ((self.context, self.index as c_int), (self.context, self.index as c_int));
        // SAFETY: each call writes one value.
        let status = unsafe {
            match &self.runtime.vendor_api {
                VendorApi::Cuda(cuda) => (cuda.current)(&mut theirs.0),
                VendorApi::Hip(hip) => (hip.current)(&mut theirs.1),
            }
        };
        self.runtime.check(status, "get the current device")?;
        if theirs != ours {
            self.runtime.check(self.switch_to(ours), "make the device current")?;
        }
        Ok(Current { device: self, previous: (theirs != ours).then_some(theirs), _this_thread: PhantomData })
    }

    fn switch_to(&self, (context, index): (Context, c_int)) -> Status {
        // SAFETY: the context is ours, or the one that the thread had a moment ago.
        unsafe {
            match &self.runtime.vendor_api {
                VendorApi::Cuda(cuda) => (cuda.set_current)(context),
                VendorApi::Hip(hip) => (hip.set_current)(index),
            }
        }
    }
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        self.previous.map(|previous| self.device.switch_to(previous));
    }
}

/// Every unsafe method here needs a live stream, and memory that stays valid until the stream has used it.
impl Current<'_> {
    /// Makes a call of the runtime, and says what was attempted if it fails.
    #[inline]
    pub(super) fn call(&self, attempt: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        self.device.runtime.check(call(&self.device.runtime.api), attempt)
    }

    pub unsafe fn upload(&self, to: Span, from: *const u8, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller promises that the stream is live, and that both ranges stay valid until it has copied
        // them.
        self.call_unless_empty(to, "copy to the device", |api| unsafe {
            (api.upload)(Address(to.ptr.cast()), from.cast(), to.len, stream)
        })
    }

    pub unsafe fn download(&self, to: *mut u8, from: Span, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller promises that the stream is live, and that both ranges stay valid until it has copied
        // them.
        self.call_unless_empty(from, "copy from the device", |api| unsafe {
            (api.download)(to.cast(), Address(from.ptr.cast()), from.len, stream)
        })
    }

    /// Enqueues a copy within the device. Does nothing if the two addresses are the same.
    pub unsafe fn copy(&self, to: Span, from: *const u8, stream: StreamHandle) -> Result<()> {
        let (target, source) = (Address(to.ptr.cast()), Address(from.cast_mut().cast()));
        let span = if target == source { to.window(0, 0) } else { to };
        // SAFETY: the caller promises that the stream is live, and that both ranges stay valid until it has copied
        // them.
        self.call_unless_empty(span, "copy on the device", |api| unsafe { (api.copy)(target, source, to.len, stream) })
    }

    /// Makes a call of the runtime unless `span` is empty. An empty buffer may have any address, which the runtime
    /// would refuse.
    pub(super) fn call_unless_empty(
        &self,
        span: Span,
        attempt: &str,
        call: impl FnOnce(&Driver) -> Status,
    ) -> Result<()> {
        if span.len == 0 { Ok(()) } else { self.call(attempt, call) }
    }

    #[inline]
    pub unsafe fn is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        let mut status = CaptureStatus::NONE;
        // SAFETY: the caller promises that the stream is live, and the call writes one value.
        self.call("use the stream", |api| unsafe { (api.is_capturing)(stream, &mut status) })?;
        Ok(status != CaptureStatus::NONE)
    }

    #[inline]
    pub unsafe fn record(&self, event: &Event, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller promises that the stream is live, and the event is borrowed.
        unsafe { self.record_prepared(event.prepare_record(stream)) }
    }

    /// Records an event that [`Event::prepare_record`] has prepared. The event must still be alive, as well as the
    /// stream.
    #[inline]
    pub unsafe fn record_prepared(&self, PreparedRecord(event, stream): PreparedRecord) -> Result<()> {
        // SAFETY: the caller promises that the event and the stream are live.
        self.call("record an event on the stream", |api| unsafe { (api.record)(event, stream) })
    }

    /// Whether a graph capture keeps [`is_complete`](Self::is_complete) from querying the event. When HIP is asked
    /// about an event, it ends a capture on the event's stream, in any capture mode and however long ago the event was
    /// recorded.
    pub fn is_masked_by_capture(&self, event: &Event) -> bool {
        let (runtime, mut capture) = (&self.device.runtime, CaptureStatus::NONE);
        if matches!(runtime.vendor_api, VendorApi::Hip(_))
            && event.is_pending.load(Relaxed)
            && let stream @ StreamHandle(raw) = StreamHandle(event.stream.load(Relaxed))
            && !raw.is_null()
        {
            // SAFETY: on HIP, a stream has to live until its calls are known to be done.
            unsafe { (runtime.api.is_capturing)(stream, &mut capture) };
        }
        capture != CaptureStatus::NONE
    }

    /// Whether the event is known to be complete, as one that was never recorded is. Once it is, the runtime is not
    /// asked again, since HIP would read a stream that may be gone by then.
    #[inline]
    pub fn is_complete(&self, event: &Event) -> Result<bool> {
        if event.is_pending.load(Relaxed) && !self.is_masked_by_capture(event) {
            // SAFETY: the event is alive.
            match unsafe { (self.device.runtime.api.query)(event.handle()) } {
                Status::NOT_READY | Status::CAPTURED_EVENT => return Ok(false),
                status => self.device.runtime.check(status, "finish the stream's work")?,
            }
            event.is_pending.store(false, Relaxed);
        }
        Ok(!event.is_pending.load(Relaxed))
    }

    /// Returns the time between two timed events that were recorded in this order on one stream, or `None` until both
    /// are complete.
    pub fn time_between(&self, start: &Event, end: &Event) -> Result<Option<Duration>> {
        if !self.is_complete(end)? {
            return Ok(None);
        }
        let mut millis = 0.0;
        // SAFETY: the events are alive, and the call writes one number.
        self.call("read a time", |api| unsafe { (api.elapsed)(&mut millis, start.handle(), end.handle()) })?;
        Ok(Some(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default()))
    }

    /// Blocks until all streams of the device are idle. The runtime refuses while a stream is capturing, so this
    /// retries until the capture has ended.
    pub fn synchronize(&self) -> Result<()> {
        loop {
            // SAFETY: the call takes no arguments.
            match unsafe { (self.device.runtime.api.synchronize)() } {
                Status::CAPTURE_UNSUPPORTED => std::thread::sleep(Duration::from_millis(10)),
                status => return self.device.runtime.check(status, "finish the device's work"),
            }
        }
    }

    /// Puts one of the library's own threads in the relaxed capture mode for good. Otherwise its queries would
    /// invalidate a graph that the program is capturing.
    pub fn ignore_captures_on_this_thread(&self) -> Result<()> {
        self.swap_capture_mode(CaptureMode::RELAXED).map(drop)
    }

    /// Runs `queries` in the relaxed capture mode, so that they invalidate no graph that is being captured. It is for
    /// the program's threads, whose mode it restores.
    pub fn with_relaxed_capture<T>(&self, queries: impl FnOnce() -> Result<T>) -> Result<T> {
        let (theirs, outcome) = (self.swap_capture_mode(CaptureMode::RELAXED)?, queries());
        self.swap_capture_mode(theirs).and(outcome)
    }

    fn swap_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode> {
        // SAFETY: the call reads and writes only `mode`.
        self.call("set the capture mode", |api| unsafe { (api.swap_capture_mode)(&mut mode) }).map(|()| mode)
    }
}
