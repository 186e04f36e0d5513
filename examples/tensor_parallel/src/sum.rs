//! Sums a tensor over the ranks in candle's own storage, with no copy.

use std::cell::RefCell;
use std::ops::Range;

use anyccl::{Communicator, Io, ReduceOp};
use candle_core::{CpuStorage, Error, InplaceOp1, Layout, Result, bail};

/// An all_reduce for `Tensor::inplace_op1`. It needs the `RefCell` because candle passes an operation only `&self`.
pub struct Sum<'a>(pub RefCell<&'a mut dyn Communicator>);

/// Returns the range of its storage that a tensor covers, which may be only a part.
fn elements(layout: &Layout) -> Result<Range<usize>> {
    let Some((start, end)) = layout.contiguous_offsets() else { bail!("all_reduce needs a contiguous tensor") };
    Ok(start..end)
}

impl InplaceOp1 for Sum<'_> {
    fn name(&self) -> &'static str {
        "all_reduce"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        let io = match storage {
            CpuStorage::F16(all) => Io::in_place(&mut all[elements(layout)?]),
            CpuStorage::BF16(all) => Io::in_place(&mut all[elements(layout)?]),
            CpuStorage::F32(all) => Io::in_place(&mut all[elements(layout)?]),
            _ => bail!("all_reduce needs a tensor of f16, bf16 or f32"),
        };
        self.0.borrow_mut().all_reduce(io, ReduceOp::Sum).map_err(Error::wrap)
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, layout: &Layout) -> Result<()> {
        use candle_core::cuda::CudaStorageSlice;
        use candle_core::cuda::cudarc::driver::CudaSlice;

        fn sum<T: anyccl::Element>(comm: &mut dyn Communicator, all: &mut CudaSlice<T>, layout: &Layout) -> Result<()> {
            let (stream, mut view) = (all.stream().clone(), all.slice_mut(elements(layout)?));
            anyccl_cudarc::on_stream(&stream, |scope| comm.all_reduce(scope.buf_mut(&mut view)?.into(), ReduceOp::Sum))
                .map_err(Error::wrap)
        }

        let comm = &mut **self.0.borrow_mut();
        match &mut storage.slice {
            CudaStorageSlice::F16(all) => sum(comm, all, layout),
            CudaStorageSlice::BF16(all) => sum(comm, all, layout),
            CudaStorageSlice::F32(all) => sum(comm, all, layout),
            _ => bail!("all_reduce needs a tensor of f16, bf16 or f32"),
        }
    }
}
