//! Joins the ranks' shards on every rank: first of equal length, then of unequal.

use anyccl::{Config, Io, Layout};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    // Rank r has r + 1 elements. The others learn that first.
    let shard = vec![rank as u8; rank + 1];
    let mut lengths = vec![0; size];
    comm.all_gather(Io::new(&[shard.len() as u64], &mut lengths))?;

    let counts: Vec<usize> = lengths.iter().map(|&length| length as usize).collect();
    let mut joined = vec![0; counts.iter().sum()];
    comm.all_gather_v(Io::new(&shard, &mut joined), Layout::counts(&counts))?;

    assert_eq!(joined, (0..size).flat_map(|rank| vec![rank as u8; rank + 1]).collect::<Vec<_>>());
    println!("all shards are {joined:?}");
    Ok(())
}
