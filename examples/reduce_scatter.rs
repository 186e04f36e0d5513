//! Sums a vector over all ranks, and leaves each with one shard of the result.

use anyccl::{Config, Io, ReduceOp};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let gradients: Vec<f32> = (0..2 * size).map(|index| index as f32).collect();
    let mut shard = [0.0; 2];
    comm.reduce_scatter(Io::new(&gradients, &mut shard), ReduceOp::Sum)?;

    assert_eq!(shard, [2 * rank, 2 * rank + 1].map(|index| (index * size) as f32));
    println!("this rank's shard is {shard:?}");
    Ok(())
}
