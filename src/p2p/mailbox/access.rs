//! How the mailbox gets at the bytes of a transfer, which may not be in host memory.

use crate::comm::blocks::Span;
use crate::platform::kernels::{self, Stores};
use crate::types::buffer::Region;
use crate::types::error::Result;

/// A range of a transfer's buffer, and the kind of memory that it is in.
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

/// Reads and writes the buffers of transfers.
///
/// The unsafe methods need parts of validated, unfinished transfers, in memory that this kind of access reaches.
pub(crate) trait Access {
    /// The bytes of `body` from offset `done` on. It may give only the first few of them.
    unsafe fn readable(&mut self, body: Part, done: usize) -> Result<&[u8]>;

    /// Calls `fill` with room for some bytes, and writes as many as it returns to the start of `to`. Returns that
    /// count.
    unsafe fn fill(&mut self, to: Part, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize>;

    /// Copies between two parts, which must be equally long, and either the same or disjoint.
    unsafe fn copy(&mut self, to: Part, from: Part) -> Result<()>;

    /// Waits for pending device work, so that the buffers may be handed straight to a wire.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }

    /// Writes `bytes` to the start of `to`, and advances `to` past them.
    unsafe fn write_all(&mut self, to: &mut Part, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            // SAFETY: the caller's promise.
            *to = to.after(unsafe { self.fill(*to, |room| Ok(std::io::Read::read(&mut bytes, room).unwrap_or(0))) }?);
        }
        Ok(())
    }
}

/// The access for transfers that are all in host memory.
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
