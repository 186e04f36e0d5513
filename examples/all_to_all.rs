//! Transposes a matrix of which each rank holds one row.

use anyccl::{Config, Io};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let entry = |row: usize, column: usize| (10 * row + column) as i32;
    let mut values: Vec<i32> = (0..size).map(|column| entry(rank, column)).collect();
    comm.all_to_all(Io::in_place(&mut values))?;

    assert_eq!(values, (0..size).map(|row| entry(row, rank)).collect::<Vec<_>>());
    println!("this rank's column is {values:?}");
    Ok(())
}
