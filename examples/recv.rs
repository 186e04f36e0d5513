//! Rank 0 takes a report from each of the others, in whatever order they finish.

use anyccl::{Buf, BufMut, Config, Transfer};

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    if rank > 0 {
        return comm.send(Buf::new(&[100 * rank as u32]), 0);
    }
    for _ in 1..size {
        let mut report = [0u32];
        let mut batch = [Transfer::recv_any(BufMut::new(&mut report))];
        comm.batch(&mut batch)?;
        let source = batch[0].source();
        assert_eq!(source, Some(report[0] as usize / 100));
    }
    println!("{} reports came in", size - 1);
    Ok(())
}
