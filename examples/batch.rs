//! Shifts data round a ring. In one batch, the send and the receive cannot deadlock at any size.

use anyccl::{Buf, BufMut, Config, Transfer};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let (own, mut theirs) = (vec![rank as u32; 1 << 20], vec![0u32; 1 << 20]);
    comm.batch(&mut [Transfer::send(Buf::new(&own), next), Transfer::recv(BufMut::new(&mut theirs), previous)])?;

    assert!(theirs.iter().all(|&value| value == previous as u32));
    println!("got {} elements from rank {previous}", theirs.len());
    Ok(())
}
