//! The timing method. The root moves on with every call, so that a rooted operation cannot run ahead of its receivers.

use std::time::Instant;

use anyccl::{Communicator, Compression, Io, ReduceOp, Stream};
use anyhow::Result;
use serde::Serialize;

use super::case::{self, Case, Spec};
use super::options::Options;
use super::pattern::Accuracy;

/// How long the timed calls at one size should take together, unless `--iters` is given.
const TARGET_MICROS: f64 = 40_000.0;

/// One line of results. Times are on the slowest rank.
#[derive(Serialize)]
pub struct Row {
    pub backend: String,
    pub op: String,
    pub dtype: &'static str,
    pub reduce_op: Option<&'static str>,
    pub ranks: usize,
    pub in_place: bool,
    pub on_device: bool,
    pub bytes: usize,
    pub count: usize,
    pub iters: usize,
    pub time_us: f64,
    pub algbw_gbs: f64,
    pub busbw_gbs: f64,
    pub wrong: u64,
    pub min_us: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compress: Option<&'static str>,
    /// With compression, the norm of all ranks' errors divided by that of the exact results.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<f64>,
}

fn micros_since(start: Instant) -> f64 {
    start.elapsed().as_nanos() as f64 / 1e3
}

/// The mean time of back-to-back calls on the slowest rank, in microseconds. The clock is not read between them.
pub fn mean_time(comm: &mut dyn Communicator, case: &mut dyn Case, calls: usize) -> Result<f64> {
    comm.barrier()?;
    let (ranks, start) = (comm.size(), Instant::now());
    (0..calls).try_for_each(|call| case.call(comm, call % ranks))?;
    case.finish(comm)?;
    let mut mean = [micros_since(start) / calls.max(1) as f64];
    comm.all_reduce(Io::in_place(&mut mean), ReduceOp::Max)?;
    Ok(mean[0])
}

/// The time of each call on its slowest rank, sorted, and the highest of the ranks' mean times.
fn each_time(comm: &mut dyn Communicator, case: &mut dyn Case, calls: usize, rewrite: bool) -> Result<(Vec<f64>, f64)> {
    let mut times = vec![0.0; calls];
    comm.barrier()?;
    for (call, time) in times.iter_mut().enumerate() {
        if rewrite {
            case.rewrite()?;
            // Without a barrier, one rank's time would include waiting for another to write its input.
            comm.barrier()?;
        }
        let (root, start) = (call % comm.size(), Instant::now());
        case.call(comm, root)?;
        case.finish(comm)?;
        *time = micros_since(start);
    }
    times.push(times.iter().sum::<f64>() / calls.max(1) as f64);
    comm.all_reduce(Io::in_place(&mut times), ReduceOp::Max)?;
    let mean = times.pop().unwrap_or_default();
    times.sort_by(f64::total_cmp);
    Ok((times, mean))
}

pub fn measure(comm: &mut dyn Communicator, stream: Option<&Stream>, spec: Spec, options: &Options) -> Result<Row> {
    let (mut case, ranks) = (case::new(spec, comm, stream)?, comm.size());
    let before = case.check(comm, 0)?;
    let iters = match options.iters {
        Some(iters) => iters as usize,
        None => ((TARGET_MICROS / mean_time(comm, &mut *case, 2)?) as usize).clamp(6, 100_000),
    };
    each_time(comm, &mut *case, options.warmup.map_or(iters, |calls| calls as usize), options.rewrite)?;
    let (times, mean) = each_time(comm, &mut *case, iters, options.rewrite)?;
    let time_us = if options.rewrite { mean } else { mean_time(comm, &mut *case, iters)? };
    // The result is checked again, since the tuner may have settled on another method during the timing.
    let Accuracy { wrong, squares } = [before, case.check(comm, 1)?].into_iter().sum();
    let mut totals = [wrong as f64, squares[0], squares[1]];
    comm.all_reduce(Io::in_place(&mut totals), ReduceOp::Sum)?;

    let (bytes, rounded) = (spec.count * spec.dtype.size(), |value: f64| (value * 1e4).round() / 1e4);
    let algbw = bytes as f64 / time_us.max(1e-3) / 1e3;
    let percentile = |percent: usize| times[(iters * percent).div_ceil(100).max(1) - 1];
    Ok(Row {
        backend: comm.group().backend().into(),
        op: spec.op.name(),
        dtype: spec.dtype.name(),
        reduce_op: spec.reduction.map(ReduceOp::name),
        ranks,
        in_place: spec.in_place,
        on_device: stream.is_some(),
        bytes,
        count: spec.count,
        iters,
        time_us: rounded(time_us),
        algbw_gbs: rounded(algbw),
        busbw_gbs: rounded(algbw * spec.op.bus_factor(ranks)),
        wrong: totals[0] as u64,
        min_us: percentile(0),
        p50_us: percentile(50),
        p99_us: percentile(99),
        max_us: percentile(100),
        compress: spec.compression.map(Compression::name),
        error: spec.compression.map(|_| (totals[1] / totals[2].max(f64::MIN_POSITIVE)).sqrt()),
    })
}

impl Row {
    /// What the rows of one table, or one line of the plot, have in common.
    pub fn series(&self) -> String {
        let reduction = self.reduce_op.map(|op| format!(" {op}")).unwrap_or_default();
        let compression = self.compress.map(|name| format!(" as {name}")).unwrap_or_default();
        format!("{} {}{reduction}{compression} on {}", self.op, self.dtype, self.backend)
    }
}
