//! How the mailbox gets at the bytes of a batch, which may not be in host memory.

use crate::blocks::Span;
use crate::error::Result;
use crate::kernels::{self, Stores};

/// The unsafe methods need spans inside the batch's validated buffers.
pub(crate) trait Access {
    const IS_HOST: bool;

    /// The bytes of `body` from `done` on, or at least the first of them.
    unsafe fn readable(&mut self, body: Span, done: usize) -> Result<&[u8]>;

    /// Writes to the start of `to` as many bytes as `fill` says that it put in the room it was given.
    unsafe fn fill(&mut self, to: Span, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize>;

    unsafe fn copy(&mut self, to: Span, from: *const u8) -> Result<()>;

    /// Waits until the buffers may be handed to a wire as they are.
    fn settle(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct HostAccess;

impl Access for HostAccess {
    const IS_HOST: bool = true;

    #[inline]
    unsafe fn readable(&mut self, body: Span, done: usize) -> Result<&[u8]> {
        // SAFETY: the caller's promise.
        Ok(unsafe { &*body.window(done, usize::MAX).raw_bytes() })
    }

    #[inline]
    unsafe fn fill(&mut self, to: Span, fill: impl FnOnce(&mut [u8]) -> Result<usize>) -> Result<usize> {
        // SAFETY: the caller's promise.
        fill(unsafe { &mut *to.raw_bytes() })
    }

    unsafe fn copy(&mut self, to: Span, from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { kernels::copy(to.ptr, from, to.len, Stores::for_result(to.len)) };
        Ok(())
    }
}
