//! Lets the mailbox stream device buffers. Nothing changes on the wire, so the other end may be host memory.
//!
//! The bytes pass through windows, which are equal parts of the pinned memory. No window is ever held for a peer: one
//! that is being sent is only a cache, and what is received moves on to the device at once. So however many transfers a
//! batch has, none can block another.

use crate::comm::blocks::Span;
use crate::device::staging::{DeviceCall, PINNED_BYTES, Pinned, WINDOWS};
use crate::p2p::mailbox::{Access, HostAccess, Part};
use crate::types::error::Result;

const WINDOW: usize = PINNED_BYTES / WINDOWS;

/// Which windows are in use, and for what.
#[derive(Default)]
pub(crate) struct Positions {
    /// The device address and length that each window of `from_device` has a copy of.
    cached: [(usize, usize); WINDOWS],
    /// The window of `from_device` that is reused next.
    oldest: usize,
    /// Bytes that have gone through `to_device`, which is used as a ring.
    received: usize,
}

/// The access for transfers in device memory. It also serves those in host memory.
pub(crate) struct Windows<'a> {
    pub on: &'a DeviceCall<'a>,
    pub pinned: &'a Pinned,
    pub positions: &'a mut Positions,
}

impl Windows<'_> {
    /// Forgets the cached copies and waits for the stream, so that the buffers of finished transfers can be given back.
    /// Their addresses may come again with other contents.
    pub fn release(&mut self) -> Result<()> {
        self.positions.cached = Default::default();
        self.on.synchronize()
    }

    /// The window that has, or will have, a copy of `span`. The window with index `keep` is not reused for it.
    ///
    /// # Safety
    /// `span` must be readable device memory, and no longer than a window.
    unsafe fn request(&mut self, span: Span, keep: Option<usize>) -> Result<usize> {
        let key = (span.ptr.addr(), span.len);
        if let Some(window) = self.positions.cached.iter().position(|&cached| cached == key) {
            return Ok(window);
        }
        let window = (self.positions.oldest + usize::from(keep == Some(self.positions.oldest))) % WINDOWS;
        (self.positions.cached[window], self.positions.oldest) = (key, (window + 1) % WINDOWS);
        // SAFETY: the span is the caller's promise, and fits a window. Earlier copies to it are on the same stream.
        unsafe {
            self.on.current.download(self.pinned.from_device.memory.ptr().add(window * WINDOW), span, self.on.stream)
        }?;
        self.on.record(&self.pinned.from_device.events[window]).map(|()| window)
    }
}

impl Access for Windows<'_> {
    unsafe fn readable(&mut self, Part { span: body, is_host }: Part, done: usize) -> Result<&[u8]> {
        if is_host || done == body.len {
            // SAFETY: the caller's promise. The slice is in host memory, or else empty.
            return Ok(unsafe { &*body.window(done, if is_host { usize::MAX } else { 0 }).raw_bytes() });
        }
        let start = done - done % WINDOW;
        let (span, next) = (body.window(start, WINDOW), body.window(start + WINDOW, WINDOW));
        // SAFETY: `span` and `next` are parts of the body. Once its event has passed, the window has a copy of `span`.
        unsafe {
            let window = self.request(span, None)?;
            if next.len > 0 {
                self.request(next, Some(window))?;
            }
            self.on.wait(&self.pinned.from_device.events[window])?;
            Ok(&std::slice::from_raw_parts(self.pinned.from_device.memory.ptr().add(window * WINDOW), span.len)
                [done - start..])
        }
    }

    unsafe fn fill(&mut self, to: Part, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize> {
        if to.is_host {
            // SAFETY: the caller's promise.
            return unsafe { HostAccess.fill(to, fill) };
        }
        let to = to.span;
        let position = self.positions.received % PINNED_BYTES;
        let (event, left) = (&self.pinned.to_device.events[position / WINDOW], WINDOW - position % WINDOW);
        if left == WINDOW {
            self.on.wait(event)?;
        }
        // SAFETY: the room is inside a window whose uploads from the last time round the ring are done. `to` is valid
        // by the caller's promise.
        let count = unsafe {
            let room = self.pinned.to_device.memory.ptr().add(position);
            let count = fill(std::slice::from_raw_parts_mut(room, left.min(to.len)))?;
            self.on.current.upload(to.window(0, count), room, self.on.stream)?;
            count
        };
        self.positions.received += count;
        if count == left { self.on.record(event).map(|()| count) } else { Ok(count) }
    }

    unsafe fn copy(&mut self, to: Part, from: Part) -> Result<()> {
        let DeviceCall { current, stream, .. } = self.on;
        // SAFETY: the caller's promise. Only posted transfers mix host and device memory, and they wait for the stream
        // before they finish.
        unsafe {
            match (to.is_host, from.is_host) {
                (true, true) => HostAccess.copy(to, from),
                (true, false) => current.download(to.span.ptr, from.span, *stream),
                (false, true) => current.upload(to.span, from.span.ptr, *stream),
                (false, false) => current.copy(to.span, from.span.ptr, *stream),
            }
        }
    }

    fn synchronize(&mut self) -> Result<()> {
        self.on.synchronize()
    }
}
