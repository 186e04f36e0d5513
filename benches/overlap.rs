//! Times a 64 MiB all_reduce alone, compute of equal length alone, and the two together. `docs/performance.md` has the
//! command that runs it over a rate-limited link.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyccl::{Config, ReduceOp, Result, Worker};

const ELEMENTS: usize = 16 << 20;
const ROUNDS: usize = 7;

fn compute(steps: u64) {
    black_box((0..steps).fold(1u64, |state, step| black_box(state.rotate_left(7) ^ step).wrapping_mul(3)));
}

/// Runs `body` once in each round, and returns the median of the slowest rank's times.
fn time(worker: &Worker, mut body: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut times = [0.0; ROUNDS];
    for time in &mut times {
        worker.barrier().wait()?;
        let start = Instant::now();
        body()?;
        *time = start.elapsed().as_secs_f64();
    }
    times = worker.all_reduce(times, ReduceOp::Max).wait()?;
    times.sort_by(f64::total_cmp);
    Ok(Duration::from_secs_f64(times[ROUNDS / 2]))
}

fn main() -> Result<()> {
    let (worker, mut data) = (Worker::new(anyccl::connect(&Config::from_env()?)?)?, vec![1.0f32; ELEMENTS]);
    let mut reduce_beside = |steps| {
        let request = worker.all_reduce(std::mem::take(&mut data), ReduceOp::Avg);
        compute(steps);
        data = request.wait()?;
        Ok(())
    };
    let compute_alone = |steps| time(&worker, || Ok(steps).map(compute));
    let reducing = time(&worker, || reduce_beside(0))?;
    let steps = (1e8 * reducing.div_duration_f64(compute_alone(100_000_000)?)) as u64;
    let (computing, both) = (compute_alone(steps)?, time(&worker, || reduce_beside(steps))?);
    if worker.rank() == 0 {
        let ratio = both.div_duration_f64(reducing.max(computing));
        println!("all_reduce {reducing:.3?}, compute {computing:.3?}, together {both:.3?}: {ratio:.2}x the longer");
    }
    Ok(())
}
