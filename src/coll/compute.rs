//! The executor's local steps, which are copies and reductions, and their implementation for host memory.

use crate::coll::schedule::SCRATCH_BYTES;
use crate::comm::blocks::Span;
use crate::platform::kernels::{self, Reduction, Sources, Stores, Terms};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::Result;

/// Carries out local steps in one kind of memory. A step may still be running until the next [`synchronize`](Self::synchronize).
///
/// The unsafe methods require of their ranges what [`Reduction::fold`] does. The ranges must be in this kind of memory,
/// and stay valid until the next `synchronize`.
pub(crate) trait Compute {
    /// Returns [`SCRATCH_BYTES`] bytes of scratch memory, aligned to a cache line.
    fn scratch(&mut self) -> *mut u8;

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
    pub fn new(ranks: usize) -> Self {
        Self { scratch: vec![0; (SCRATCH_BYTES + 64) / size_of::<u64>()], sources: Sources::new(ranks.max(2)) }
    }
}

impl Compute for HostCompute {
    #[inline]
    fn scratch(&mut self) -> *mut u8 {
        let start = self.scratch.as_mut_ptr().cast::<u8>();
        start.wrapping_add(start.addr().wrapping_neg() % 64)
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
