//! Gives every rank the weights that the last one has.

use anyccl::{BufMut, Config};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let root = size - 1;
    let mut weights = if rank == root { [0.5f32, -1.0, 2.0] } else { [0.0; 3] };
    comm.broadcast(BufMut::new(&mut weights), root)?;

    assert_eq!(weights, [0.5, -1.0, 2.0]);
    println!("the weights are {weights:?}");
    Ok(())
}
