//! Training that goes on when ranks are killed, takes them back, and reaches the same result as if none had been.
//!
//! ```sh
//! anyccl run -n 4 --restart 3 -- target/release/examples/survive 5000    # and then kill any rank
//! ```

use std::time::Duration;

use anyccl::{BufMut, Communicator, Config, ErrorKind, Io, ReduceOp};

const SAMPLES: usize = 240;

/// A straight line, and the number of training steps so far.
#[derive(Default)]
struct Model {
    weights: [f64; 2],
    step: u64,
}

/// Trains until the last step, or until the job has grown, in which case it returns the new communicator.
fn train(comm: &mut dyn Communicator, model: &mut Model, steps: u64) -> anyccl::Result<Option<Box<dyn Communicator>>> {
    // A failed step may have finished on some ranks only, and a newcomer knows nothing. So all take rank 0's state.
    let (mut weights, mut step) = (model.weights, [model.step]);
    comm.broadcast(BufMut::new(&mut weights), 0)?;
    comm.broadcast(BufMut::new(&mut step), 0)?;
    *model = Model { weights, step: step[0] };

    while model.step < steps {
        // The samples are shared out among whichever ranks there are now.
        let mut gradient = [0.0; 2];
        for x in (comm.rank()..SAMPLES).step_by(comm.size()).map(|index| index as f64 / SAMPLES as f64) {
            let error = model.weights[0] * x + model.weights[1] - (3.0 * x - 1.0);
            gradient = [gradient[0] + error * x, gradient[1] + error];
        }
        std::thread::sleep(Duration::from_millis(2));
        // After an error the buffer may hold anything, so the model changes only once the call has succeeded.
        comm.all_reduce(Io::in_place(&mut gradient), ReduceOp::Sum)?;
        model.weights = [0, 1].map(|index| model.weights[index] - 0.1 * gradient[index] / SAMPLES as f64);
        model.step += 1;
        if comm.rank() == 0 && model.step.is_multiple_of(50) {
            println!("step {} on {} ranks: weights {:.6?}", model.step, comm.size(), model.weights);
        }
        if let Some(grown) = comm.grow(Duration::ZERO)? {
            return Ok(Some(grown));
        }
    }
    Ok(None)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let steps = std::env::args().nth(1).map_or(Ok(100), |steps| steps.parse())?;
    let (mut comm, mut model) = (anyccl::connect(&Config::from_env()?)?, Model::default());
    loop {
        comm = match train(&mut *comm, &mut model, steps) {
            Ok(None) => return Ok(()),
            Ok(Some(grown)) => grown,
            Err(error) if matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Timeout) => {
                eprintln!("going on after: {error}");
                comm.shrink(&[])?
            }
            Err(error) => return Err(error.into()),
        };
    }
}
