//! Collects one value from every rank on rank 0.

use anyccl::{Config, Io};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let mut losses = vec![0.0; if rank == 0 { size } else { 0 }];
    comm.gather(Io::new(&[rank as f64 / 4.0], &mut losses), 0)?;

    if rank == 0 {
        assert!(losses.iter().enumerate().all(|(rank, &loss)| loss == rank as f64 / 4.0));
        println!("the losses are {losses:?}");
    }
    Ok(())
}
