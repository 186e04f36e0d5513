//! Runs a transformer across the ranks, and checks its output against that of one process.
//!
//! ```sh
//! anyccl run -n 4 -- cargo run --release --manifest-path examples/tensor_parallel/Cargo.toml
//! ```

mod model;

use anyccl::{Config, Io, ReduceOp};
use anyhow::{Result, ensure};
use candle_core::Tensor;

use crate::model::{Shard, WIDTH, seeded};

fn main() -> Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, ranks, tokens) = (comm.rank(), comm.size(), seeded(0, 24, WIDTH)?);

    let together = Shard::new(rank, ranks)?.forward(&tokens, |partial| {
        let mut elements = partial.flatten_all()?.to_vec1::<f32>()?;
        comm.all_reduce(Io::in_place(&mut elements), ReduceOp::Sum)?;
        Ok(Tensor::from_vec(elements, partial.shape(), partial.device())?)
    })?;

    let alone = Shard::new(0, 1)?.forward(&tokens, Ok)?;
    let largest = |tensor: &Tensor| tensor.abs()?.max_all()?.to_scalar::<f32>();
    let (difference, scale) = (largest(&(together - &alone)?)?, largest(&alone)?);
    ensure!(difference <= 1e-5 * scale, "the output differs from one process's by {difference}");
    println!("rank {rank} of {ranks}: outputs of up to {scale:.2} match one process's within {difference:.1e}");
    Ok(())
}
