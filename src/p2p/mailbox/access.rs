//! How the mailbox gets at the bytes of a transfer, which may not be in host memory.

use crate::comm::blocks::Span;
use crate::platform::kernels::{self, Stores};
use crate::types::buffer::Region;
use crate::types::error::Result;

/// Some of a transfer's buffer.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub span: Span,
    pub is_host: bool,
}

impl Part {
    pub const EMPTY: Self = Self { span: Span::EMPTY, is_host: true };

    #[inline]
    pub fn after(self, bytes: usize) -> Self {
        Self { span: self.span.window(bytes, usize::MAX), ..self }
    }
}

impl From<Region> for Part {
    #[inline]
    fn from(region: Region) -> Self {
        Self { span: region.into(), is_host: region.place.is_host() }
    }
}

/// The unsafe methods need parts of validated, unfinished transfers, in memory that this kind of access reaches.
pub(crate) trait Access {
    /// The bytes of `body` from `done` on, or at least the first of them.
    unsafe fn readable(&mut self, body: Part, done: usize) -> Result<&[u8]>;

    /// Writes to the start of `to` as many bytes as `fill` says that it put in the room it was given.
    unsafe fn fill(&mut self, to: Part, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize>;

    /// The two are equally long, and the same or apart.
    unsafe fn copy(&mut self, to: Part, from: Part) -> Result<()>;

    /// Waits until the buffers may be handed to a wire as they are.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }

    /// Writes `bytes` to the start of `to`, and moves that on.
    unsafe fn write_all(&mut self, to: &mut Part, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            // SAFETY: the caller's promise.
            *to = to.after(unsafe { self.fill(*to, |room| Ok(std::io::Read::read(&mut bytes, room).unwrap_or(0))) }?);
        }
        Ok(())
    }
}

/// Reaches host memory only.
pub(crate) struct HostAccess;

impl Access for HostAccess {
    #[inline]
    unsafe fn readable(&mut self, body: Part, done: usize) -> Result<&[u8]> {
        // SAFETY: the caller's promise.
        Ok(unsafe { &*body.after(done).span.raw_bytes() })
    }

    #[inline]
    unsafe fn fill(&mut self, to: Part, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize> {
        // SAFETY: the caller's promise.
        fill(unsafe { &mut *to.span.raw_bytes() })
    }

    unsafe fn copy(&mut self, Part { span: to, .. }: Part, from: Part) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { kernels::copy(to.ptr, from.span.ptr, to.len, Stores::for_result(to.len)) };
        Ok(())
    }
}
