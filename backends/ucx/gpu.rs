//! The executor's local steps on a CUDA device, for a UCX that moves device memory itself.

use crate::bootstrap::config::Config;
use crate::coll::compute::Compute;
use crate::coll::schedule::SCRATCH_BYTES;
use crate::comm::blocks::Span;
use crate::device::kernels::Kernels;
use crate::device::staging::DeviceCall;
use crate::device::{Allocation, Device};
use crate::group::context::Context;
use crate::platform::kernels::{Stores, Terms};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::{ErrorKind, Result};

pub(super) struct Gpu {
    kernels: Kernels,
    scratch: Allocation,
}

impl Gpu {
    /// Loads the kernels and allocates scratch memory. Gives `None` on all ranks if any cannot compile the kernels.
    pub fn agree(context: &Context, config: &Config) -> Result<Option<Self>> {
        let gpu = Device::open(config).and_then(|device| {
            Ok(Self { kernels: Kernels::load(&device, config)?, scratch: device.allocate(SCRATCH_BYTES)? })
        });
        match context.agree_on(gpu) {
            Err(reason) if reason.kind() == ErrorKind::Unavailable => {
                tracing::warn!("ucx stages collectives through the host: {reason}");
                Ok(None)
            }
            gpu => gpu.map(Some),
        }
    }

    pub fn on<'a>(&'a self, call: &'a DeviceCall<'a>) -> impl Compute {
        // UCX knows nothing of streams, so the program's earlier work counts as pending too.
        Steps { gpu: self, call, is_pending: true }
    }
}

struct Steps<'a> {
    gpu: &'a Gpu,
    call: &'a DeviceCall<'a>,
    /// Whether the stream may have work that has not been waited for.
    is_pending: bool,
}

impl Compute for Steps<'_> {
    fn scratch(&mut self) -> Span {
        Span { ptr: self.gpu.scratch.ptr(), len: SCRATCH_BYTES }
    }

    unsafe fn copy(&mut self, to: Span, from: *const u8, _: Stores) -> Result<()> {
        self.is_pending = true;
        // SAFETY: the caller's promise.
        unsafe { self.call.current.copy(to, from, self.call.stream) }
    }

    unsafe fn fold(
        &mut self,
        to: Span,
        terms: Terms,
        kind: (DType, ReduceOp),
        divisor: usize,
        _: Stores,
    ) -> Result<()> {
        self.is_pending = true;
        // SAFETY: the caller's promise.
        unsafe { self.gpu.kernels.fold((&self.call.current, self.call.stream), to, terms, kind, divisor) }
    }

    fn synchronize(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_pending) { self.call.synchronize() } else { Ok(()) }
    }
}
