//! Finds the largest of the ranks' values, on rank 0 only.

use anyccl::{Config, Io, ReduceOp};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    // Only the root needs an output.
    let mut largest = vec![0; usize::from(rank == 0)];
    comm.reduce(Io::new(&[10 * rank as i64], &mut largest), ReduceOp::Max, 0)?;

    if rank == 0 {
        assert_eq!(largest, [10 * (size as i64 - 1)]);
        println!("the largest is {}", largest[0]);
    }
    Ok(())
}
