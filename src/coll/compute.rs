//! The executor's local steps, which are copies and reductions, and their implementation for host memory.

use crate::coll::schedule::{CACHE_LINE, SCRATCH_BYTES, WINDOW_SCRATCH_BYTES};
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::platform::kernels::{self, Reduction, Sources, Stores, Terms};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::Result;

/// Carries out local steps in one kind of memory. A step may still be running until the next [`synchronize`](Self::synchronize).
///
/// The unsafe methods require of their ranges what [`Reduction::fold`] does. The ranges must be in this kind of memory,
/// and stay valid until the next `synchronize`.
pub(crate) trait Compute {
    /// Returns the scratch memory, which is aligned to a cache line. It has at least [`SCRATCH_BYTES`] bytes, and as many
    /// on every rank.
    fn scratch(&mut self) -> Span;

    unsafe fn copy(&mut self, to: Span, from: *const u8, stores: Stores) -> Result<()>;

    unsafe fn fold(
        &mut self,
        to: Span,
        terms: Terms,
        kind: (DType, ReduceOp),
        divisor: usize,
        stores: Stores,
    ) -> Result<()>;

    /// Waits until the steps so far are done, so that the network may touch the memory.
    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct HostCompute {
    /// The system commits these pages only as they are used.
    scratch: Vec<u64>,
    sources: Sources,
}

impl HostCompute {
    pub fn new(context: &Context) -> Self {
        let bytes = CACHE_LINE + if context.spans_hosts() { WINDOW_SCRATCH_BYTES } else { SCRATCH_BYTES };
        Self { scratch: vec![0; bytes / size_of::<u64>()], sources: Sources::new(context.size().max(2)) }
    }
}

impl Compute for HostCompute {
    #[inline]
    fn scratch(&mut self) -> Span {
        let (len, start) = (size_of_val(&*self.scratch) - CACHE_LINE, self.scratch.as_mut_ptr().cast::<u8>());
        Span { ptr: start.wrapping_add(start.addr().wrapping_neg() % CACHE_LINE), len }
    }

    #[inline]
    unsafe fn copy(&mut self, to: Span, from: *const u8, stores: Stores) -> Result<()> {
        // SAFETY: the caller promises valid ranges of host memory, which are the same or disjoint.
        unsafe { kernels::copy(to.ptr, from, to.len, stores) };
        Ok(())
    }

    #[inline]
    unsafe fn fold(
        &mut self,
        to: Span,
        terms: Terms,
        (dtype, op): (DType, ReduceOp),
        divisor: usize,
        stores: Stores,
    ) -> Result<()> {
        let sources = self.sources.list(terms.count);
        sources.iter_mut().enumerate().for_each(|(term, source)| *source = terms.get(term));
        // SAFETY: the caller promises valid, aligned ranges of host memory, each the same as `to` or disjoint from it.
        unsafe { Reduction::new(dtype, op).fold(to.ptr, sources, to.len, divisor, stores) };
        Ok(())
    }
}
