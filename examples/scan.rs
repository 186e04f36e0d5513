//! Finds where each rank's rows start and end in a table that holds all ranks' rows in rank order.

use anyccl::{Config, Io, ReduceOp};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let rank = comm.rank() as u64;
    let rows = [rank + 1];

    // An exclusive scan leaves rank 0's output as it is, so the output starts at zero.
    let (mut start, mut end) = ([0], [0]);
    comm.exclusive_scan(Io::new(&rows, &mut start), ReduceOp::Sum)?;
    comm.scan(Io::new(&rows, &mut end), ReduceOp::Sum)?;

    assert_eq!((start, end), ([(1..=rank).sum()], [(1..=rank + 1).sum()]));
    println!("this rank has rows {}..{}", start[0], end[0]);
    Ok(())
}
