//! Runs a transformer across the ranks, and checks its output against that of one process.
//!
//! ```sh
//! anyccl run -n 4 -- cargo run --release --manifest-path examples/tensor_parallel/Cargo.toml
//! ANYCCL_DEVICE=cuda anyccl run -n 2 -- cargo run --release --manifest-path examples/tensor_parallel/Cargo.toml --features cuda
//! ```

mod model;
mod sum;

use std::cell::RefCell;

use anyccl::Config;
use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};

use crate::model::{Shard, WIDTH, seeded};
use crate::sum::Sum;

fn main() -> Result<()> {
    let config = Config::from_env()?;
    let device = match config.device_index(config.local_rank()) {
        Some(index) => Device::new_cuda_with_stream(index)?,
        None => Device::Cpu,
    };
    let mut comm = anyccl::connect(&config)?;
    let (rank, ranks, tokens) = (comm.rank(), comm.size(), seeded(0, 24, WIDTH, &device)?);

    let sum = Sum(RefCell::new(&mut *comm));
    let together = Shard::new(rank, ranks, &device)?.forward(&tokens, |partial| {
        partial.inplace_op1(&sum)?;
        Ok(partial)
    })?;
    // On a GPU the sums have only been enqueued on the stream. The output is valid once this succeeds.
    comm.synchronize()?;

    let alone = Shard::new(0, 1, &device)?.forward(&tokens, Ok)?;
    let largest = |tensor: &Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
    let (difference, scale) = (largest(&(together - &alone)?)?, largest(&alone)?);
    ensure!(difference <= 1e-5 * scale, "the output differs from one process's by {difference}");
    println!("rank {rank} of {ranks}: outputs of up to {scale:.2} match one process's within {difference:.1e}");
    Ok(())
}
