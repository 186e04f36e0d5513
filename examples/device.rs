//! Sums a vector that is in GPU memory: with NCCL or RCCL if there is one, and otherwise through the host.
//!
//! ```sh
//! cargo build --release --features nccl --example device
//! ANYCCL_DEVICE=cuda anyccl run -n 2 -- target/release/examples/device
//! ```

use anyccl::{Config, DeviceBuffer, ReduceOp, Stream};

fn main() -> anyccl::Result<()> {
    let config = Config::from_env()?;
    let stream = Stream::new(&config)?;
    let mut comm = anyccl::connect(&config)?;

    let mut values = DeviceBuffer::from_slice(&stream, &[1.0f32; 1024])?;
    comm.all_reduce(values.buf_mut(..)?.into(), ReduceOp::Sum)?;
    // The call above was only enqueued on the stream. Its result is valid once this succeeds.
    comm.synchronize()?;

    assert_eq!(values.to_vec()?, [comm.size() as f32; 1024]);
    println!("summed on {}", comm.group().backend());
    Ok(())
}
