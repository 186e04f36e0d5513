//! Deals out rank 0's samples, two to each rank.

use anyccl::{Config, Io};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let samples: Vec<u32> = if rank == 0 { (0..2 * size as u32).collect() } else { Vec::new() };
    let mut own = [0; 2];
    comm.scatter(Io::new(&samples, &mut own), 0)?;

    assert_eq!(own, [2 * rank as u32, 2 * rank as u32 + 1]);
    println!("this rank's samples are {own:?}");
    Ok(())
}
