//! Lets the mailbox stream device buffers. Nothing changes on the wire, so the other end may be host memory.
//!
//! No window is ever held for a peer: one that is being sent is only a cache, and what is received moves on at once.
//! So however many transfers a batch has, none can block another.

use super::{DeviceCall, PINNED_BYTES, Side, WINDOWS};
use crate::blocks::Span;
use crate::engine::mailbox::Access;
use crate::error::Result;

const WINDOW: usize = PINNED_BYTES / WINDOWS;

pub(super) struct Windows<'a> {
    on: &'a DeviceCall<'a>,
    from_device: &'a Side,
    to_device: &'a Side,
    /// The device address and length that each window of `from_device` has a copy of, and the next to be reused.
    cached: [(usize, usize); WINDOWS],
    oldest: usize,
    /// Bytes that have gone through `to_device`, which is used as a ring.
    received: usize,
}

impl<'a> Windows<'a> {
    pub fn new(on: &'a DeviceCall<'a>, from_device: &'a Side, to_device: &'a Side) -> Self {
        Self { on, from_device, to_device, cached: [(0, 0); WINDOWS], oldest: 0, received: 0 }
    }

    /// The window that has, or will have, a copy of `span`. The one with index `keep` is not reused for it.
    unsafe fn request(&mut self, span: Span, keep: Option<usize>) -> Result<usize> {
        let key = (span.ptr.addr(), span.len);
        if let Some(window) = self.cached.iter().position(|&cached| cached == key) {
            return Ok(window);
        }
        let window = (self.oldest + usize::from(keep == Some(self.oldest))) % WINDOWS;
        (self.cached[window], self.oldest) = (key, (window + 1) % WINDOWS);
        // SAFETY: the span is the caller's promise, and fits a window. Earlier copies to it are on the same stream.
        unsafe { self.on.current.download(self.from_device.memory.ptr().add(window * WINDOW), span, self.on.stream) }?;
        self.on.record(&self.from_device.events[window]).map(|()| window)
    }
}

impl Access for Windows<'_> {
    const IS_HOST: bool = false;

    unsafe fn readable(&mut self, body: Span, done: usize) -> Result<&[u8]> {
        if done == body.len {
            return Ok(&[]);
        }
        let start = done - done % WINDOW;
        let (span, next) = (body.window(start, WINDOW), body.window(start + WINDOW, WINDOW));
        // SAFETY: both are parts of the body. Once its event has passed, the window holds the first.
        unsafe {
            let window = self.request(span, None)?;
            if next.len > 0 {
                self.request(next, Some(window))?;
            }
            self.on.wait(&self.from_device.events[window])?;
            Ok(&std::slice::from_raw_parts(self.from_device.memory.ptr().add(window * WINDOW), span.len)
                [done - start..])
        }
    }

    unsafe fn fill(&mut self, to: Span, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize> {
        let position = self.received % PINNED_BYTES;
        let (event, left) = (&self.to_device.events[position / WINDOW], WINDOW - position % WINDOW);
        if left == WINDOW {
            self.on.wait(event)?;
        }
        // SAFETY: the room is inside a window whose uploads of the last lap are done. The rest is the caller's promise.
        let count = unsafe {
            let room = self.to_device.memory.ptr().add(position);
            let count = fill(std::slice::from_raw_parts_mut(room, left.min(to.len)))?;
            self.on.current.upload(to.window(0, count), room, self.on.stream)?;
            count
        };
        self.received += count;
        if count == left { self.on.record(event).map(|()| count) } else { Ok(count) }
    }

    unsafe fn copy(&mut self, to: Span, from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.on.current.copy(to, from, self.on.stream) }
    }

    fn settle(&mut self) -> Result<()> {
        self.on.settle()
    }
}
