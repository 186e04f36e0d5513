//! Each rank is one stage of a model. Micro-batches flow forward through the stages, and their gradients back.

use anyccl::{Config, Worker};

const MICRO_BATCHES: u32 = 8;
const WIDTH: usize = 4096;

fn main() -> anyccl::Result<()> {
    let worker = Worker::new(anyccl::connect(&Config::from_env()?)?)?;
    let (stage, stages) = (worker.rank(), worker.size());
    let (previous, next) = (stage.checked_sub(1), Some(stage + 1).filter(|&next| next < stages));
    // The stage multiplies by its weight, and so does its backward pass.
    let weight = |stage: usize| if stage.is_multiple_of(2) { 2.0f32 } else { -0.5 };
    let apply = |values: Vec<f32>| values.into_iter().map(|value| value * weight(stage)).collect::<Vec<_>>();

    // All receives are posted first, so data arrives while this stage computes. The tag is the micro-batch.
    let listen = |peer: Option<usize>| -> Vec<_> {
        (0..MICRO_BATCHES).map(|batch| peer.map(|peer| worker.recv(vec![0.0; WIDTH], peer, batch))).collect()
    };
    let (activations, gradients, mut sends) = (listen(previous), listen(next), Vec::new());

    let mut outputs = Vec::new();
    for (batch, incoming) in (0..).zip(activations) {
        let output = apply(incoming.map_or(Ok(vec![batch as f32; WIDTH]), |request| request.wait())?);
        sends.extend(next.map(|next| worker.send(output.clone(), next, batch)));
        outputs.push(output);
    }
    // The loss is half the square of the last stage's output, so its gradient is that output.
    for (batch, (incoming, output)) in (0..MICRO_BATCHES).zip(gradients.into_iter().zip(outputs)).rev() {
        let gradient = apply(incoming.map_or(Ok(output), |request| request.wait())?);
        match previous {
            Some(previous) => sends.push(worker.send(gradient, previous, batch)),
            None => {
                assert_eq!(gradient, vec![batch as f32 * (0..stages).map(weight).product::<f32>().powi(2); WIDTH]);
                println!("micro-batch {batch}: input gradient {}", gradient[0]);
            }
        }
    }
    sends.into_iter().try_for_each(|request| Ok(request.wait().map(drop)?))
}
