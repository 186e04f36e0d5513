//! Sums a vector over all ranks, and gives each the result.

use anyccl::{Config, Io, ReduceOp};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let mut values = [rank as f32, 1.0];
    comm.all_reduce(Io::in_place(&mut values), ReduceOp::Sum)?;

    assert_eq!(values, [(0..size).sum::<usize>() as f32, size as f32]);
    println!("the sums are {values:?}");
    Ok(())
}
