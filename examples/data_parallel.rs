//! Trains a small network with the samples shared out among the ranks. The loss is that of a run on one process.
//!
//! ```sh
//! cargo build --release --example data_parallel
//! anyccl run -n 4 -- target/release/examples/data_parallel
//! ```

use anyccl::{BufMut, Config, Io, ReduceOp};

const SAMPLES: usize = 256;
const HIDDEN: usize = 16;
const LEARNING_RATE: f32 = 0.05;

/// For each hidden unit: its input weight, its bias and its output weight.
type Parameters = [[f32; 3]; HIDDEN];

fn sample(index: usize) -> (f32, f32) {
    let x = 4.0 * index as f32 / SAMPLES as f32 - 2.0;
    (x, (1.5 * x).sin())
}

/// Adds one sample's share of the mean gradient, and returns its share of the mean squared error.
fn backward(parameters: &Parameters, (x, y): (f32, f32), gradients: &mut Parameters) -> f32 {
    let hidden = parameters.map(|[weight, bias, _]| (weight * x + bias).tanh());
    let error = hidden.iter().zip(parameters).map(|(h, [.., out])| h * out).sum::<f32>() - y;
    let slope = 2.0 * error / SAMPLES as f32;
    for ((gradient, [.., out]), h) in gradients.iter_mut().zip(parameters).zip(hidden) {
        let inner = slope * out * (1.0 - h * h);
        *gradient = [gradient[0] + inner * x, gradient[1] + inner, gradient[2] + slope * h];
    }
    error * error / SAMPLES as f32
}

fn main() -> anyccl::Result<()> {
    let mut comm = anyccl::connect(&Config::from_env()?)?;
    let (rank, size) = (comm.rank(), comm.size());

    // Each rank initialises its parameters differently, so all take rank 0's parameters.
    let mut parameters: Parameters =
        std::array::from_fn(|unit| [1, 2, 3].map(|k| ((7 * unit * k + k + rank) as f32).sin()));
    comm.broadcast(BufMut::new(parameters.as_flattened_mut()), 0)?;

    for step in 0..=300 {
        let mut gradients = Parameters::default();
        let mut loss = [(rank..SAMPLES)
            .step_by(size)
            .map(|index| backward(&parameters, sample(index), &mut gradients))
            .sum::<f32>()];
        comm.all_reduce(Io::in_place(gradients.as_flattened_mut()), ReduceOp::Sum)?;
        comm.all_reduce(Io::in_place(&mut loss), ReduceOp::Sum)?;

        for (parameter, gradient) in parameters.as_flattened_mut().iter_mut().zip(gradients.as_flattened()) {
            *parameter -= LEARNING_RATE * gradient;
        }
        if rank == 0 && step % 50 == 0 {
            println!("step {step:3}: loss {:.6e}", loss[0]);
        }
    }
    Ok(())
}
