//! Averages each layer's gradients while the next layer's are being computed.

use std::time::Instant;

use anyccl::{Config, ReduceOp, Worker};

const LAYERS: usize = 8;
const BUCKET: usize = 1 << 18;

/// Stands in for the backward pass of one layer.
fn backward(layer: usize, rank: usize) -> Vec<f32> {
    (0..BUCKET).map(|index| ((layer * BUCKET + index) as f32).sin() + rank as f32).collect()
}

fn main() -> anyccl::Result<()> {
    let worker = Worker::new(anyccl::connect(&Config::from_env()?)?)?;
    let (rank, start) = (worker.rank(), Instant::now());

    // A request owns its bucket, and the call runs while this thread goes on to the next layer.
    let requests: Vec<_> =
        (0..LAYERS).rev().map(|layer| (layer, worker.all_reduce(backward(layer, rank), ReduceOp::Avg))).collect();
    let computed = start.elapsed();
    let averages = requests.into_iter().map(|(layer, request)| Ok((layer, request.wait()?)));
    let averages = averages.collect::<anyccl::Result<Vec<_>>>()?;
    let waited = start.elapsed() - computed;

    let mean_rank = (worker.size() - 1) as f32 / 2.0;
    for (layer, average) in averages {
        assert!(average.iter().zip(backward(layer, 0)).all(|(got, base)| (got - base - mean_rank).abs() < 1e-3));
    }
    if rank == 0 {
        println!("computed for {computed:.1?}, and then waited {waited:.1?} more for the averages");
    }
    Ok(())
}
