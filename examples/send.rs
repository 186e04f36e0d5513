//! Passes a token down the line of ranks, each adding one to it.

use anyccl::{Buf, BufMut, Config};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let mut token = [0u64];
    if rank > 0 {
        comm.recv(BufMut::new(&mut token), rank - 1)?;
    }
    if rank + 1 < size {
        comm.send(Buf::new(&[token[0] + 1]), rank + 1)?;
    }

    assert_eq!(token, [rank as u64]);
    println!("the token arrived as {}", token[0]);
    Ok(())
}
