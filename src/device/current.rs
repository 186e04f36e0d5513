//! Work on a device, which has to be the thread's current one.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::resources::{Event, Recording};
use super::runtime::{Device, Flavour};
use super::sys::{Address, CaptureMode, CaptureStatus, Context, Driver, Status, StreamHandle};
use crate::comm::blocks::Span;
use crate::types::error::Result;

/// Proof that a device is current. Dropping it gives the thread back the one that it had.
pub(crate) struct Current<'a> {
    device: &'a Device,
    previous: Option<(Context, c_int)>,
    _this_thread: PhantomData<*const ()>,
}

impl Device {
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        let (ours, mut theirs) = ((self.context, self.index as c_int), (self.context, self.index as c_int));
        // SAFETY: each call writes one value.
        let status = unsafe {
            match &self.runtime.flavour {
                Flavour::Cuda(cuda) => (cuda.current)(&mut theirs.0),
                Flavour::Hip(hip) => (hip.current)(&mut theirs.1),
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
            match &self.runtime.flavour {
                Flavour::Cuda(cuda) => (cuda.set_current)(context),
                Flavour::Hip(hip) => (hip.set_current)(index),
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

/// The unsafe methods all need the same: a live stream, and memory that stays valid until the stream has used it.
impl Current<'_> {
    /// Makes a call of the runtime, and says what was attempted if it fails.
    #[inline]
    pub(super) fn call(&self, attempt: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        self.device.runtime.check(call(&self.device.runtime.api), attempt)
    }

    pub unsafe fn upload(&self, to: Span, from: *const u8, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.copying(to, "copy to the device", |api| unsafe {
            (api.upload)(Address(to.ptr.cast()), from.cast(), to.len, stream)
        })
    }

    pub unsafe fn download(&self, to: *mut u8, from: Span, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        self.copying(from, "copy from the device", |api| unsafe {
            (api.download)(to.cast(), Address(from.ptr.cast()), from.len, stream)
        })
    }

    /// Does nothing if the two addresses are the same.
    pub unsafe fn copy(&self, to: Span, from: *const u8, stream: StreamHandle) -> Result<()> {
        let (target, source) = (Address(to.ptr.cast()), Address(from.cast_mut().cast()));
        let span = if target == source { to.window(0, 0) } else { to };
        // SAFETY: the caller's promise.
        self.copying(span, "copy on the device", |api| unsafe { (api.copy)(target, source, to.len, stream) })
    }

    /// An empty buffer may have any address, which the runtime would refuse.
    pub(super) fn copying(&self, span: Span, attempt: &str, call: impl FnOnce(&Driver) -> Status) -> Result<()> {
        if span.len == 0 { Ok(()) } else { self.call(attempt, call) }
    }

    #[inline]
    pub unsafe fn is_capturing(&self, stream: StreamHandle) -> Result<bool> {
        let mut status = CaptureStatus::NONE;
        // SAFETY: the caller's promise.
        self.call("use the stream", |api| unsafe { (api.is_capturing)(stream, &mut status) })?;
        Ok(status != CaptureStatus::NONE)
    }

    #[inline]
    pub unsafe fn record(&self, event: &Event, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise, and the event is borrowed.
        unsafe { self.make_recording(event.recording_on(stream)) }
    }

    /// The event must be alive too.
    #[inline]
    pub unsafe fn make_recording(&self, Recording(event, stream): Recording) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call("record an event on the stream", |api| unsafe { (api.record)(event, stream) })
    }

    /// Whether [`has_passed`](Self::has_passed) cannot tell until a capture has ended. When HIP is asked about an event,
    /// it ends a capture on the event's stream, in any mode and however long before the event was recorded.
    pub fn is_hidden(&self, event: &Event) -> bool {
        let (runtime, mut capture) = (&self.device.runtime, CaptureStatus::NONE);
        if matches!(runtime.flavour, Flavour::Hip(_))
            && event.is_pending.load(Relaxed)
            && let stream @ StreamHandle(raw) = StreamHandle(event.stream.load(Relaxed))
            && !raw.is_null()
        {
            // SAFETY: on HIP, a stream has to live until its calls are known to be done.
            unsafe { (runtime.api.is_capturing)(stream, &mut capture) };
        }
        capture != CaptureStatus::NONE
    }

    /// Whether the stream is known to have passed the event's last recording, if it has one. Once it has, the runtime is
    /// not asked again, since HIP would read a stream that may be gone by then.
    #[inline]
    pub fn has_passed(&self, event: &Event) -> Result<bool> {
        if event.is_pending.load(Relaxed) && !self.is_hidden(event) {
            // SAFETY: the event is alive.
            match unsafe { (self.device.runtime.api.query)(event.handle()) } {
                Status::NOT_READY | Status::CAPTURED_EVENT => return Ok(false),
                status => self.device.runtime.check(status, "finish the stream's work")?,
            }
            event.is_pending.store(false, Relaxed);
        }
        Ok(!event.is_pending.load(Relaxed))
    }

    /// For two timed events that were recorded in this order on one stream. `None` until it has passed both.
    pub fn time_between(&self, start: &Event, end: &Event) -> Result<Option<Duration>> {
        if !self.has_passed(end)? {
            return Ok(None);
        }
        let mut millis = 0.0;
        // SAFETY: the events are alive, and it writes one number.
        self.call("read a time", |api| unsafe { (api.elapsed)(&mut millis, start.handle(), end.handle()) })?;
        Ok(Some(Duration::try_from_secs_f32(millis / 1e3).unwrap_or_default()))
    }

    /// Blocks until all streams of the device are idle, which the runtime cannot tell while one is capturing.
    pub fn synchronize(&self) -> Result<()> {
        loop {
            // SAFETY: it takes no arguments.
            match unsafe { (self.device.runtime.api.synchronize)() } {
                Status::CAPTURE_UNSUPPORTED => std::thread::sleep(Duration::from_millis(10)),
                status => return self.device.runtime.check(status, "finish the device's work"),
            }
        }
    }

    /// For our own threads. Otherwise their queries would invalidate a graph that the program is capturing.
    pub fn ignore_captures_on_this_thread(&self) -> Result<()> {
        self.swap_capture_mode(CaptureMode::RELAXED).map(drop)
    }

    /// The same for a moment, on a thread of the program's.
    pub fn beside_captures<T>(&self, queries: impl FnOnce() -> Result<T>) -> Result<T> {
        let (theirs, outcome) = (self.swap_capture_mode(CaptureMode::RELAXED)?, queries());
        self.swap_capture_mode(theirs).and(outcome)
    }

    fn swap_capture_mode(&self, mut mode: CaptureMode) -> Result<CaptureMode> {
        // SAFETY: it swaps one value.
        self.call("set the capture mode", |api| unsafe { (api.swap_capture_mode)(&mut mode) }).map(|()| mode)
    }
}
