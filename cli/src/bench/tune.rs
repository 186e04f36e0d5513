//! `anyccl tune`: lets the tuner search on calls made for the purpose, and saves what it finds as a profile.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyccl::{Communicator, Config, DType, Operation, ReduceOp};
use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::{HumanBytes, ProgressBar};
use serde::Deserialize;

use super::case::{self, Spec};
use super::measure::mean_time;
use super::operation::Op;
use super::options::bytes;
use super::{Launch, stream_for};
use crate::launch;

/// How long one timed run of calls should take.
const TARGET_MICROS: f64 = 5_000.0;

/// It starts its own ranks, unless a launcher has. Give it the ranks and settings of the real job.
#[derive(Args)]
pub struct Options {
    /// Operations to tune
    #[arg(long = "op", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "all_reduce,reduce,broadcast,all_gather,reduce_scatter,gather,scatter,all_to_all,send_recv")]
    ops: Vec<Op>,
    /// Smallest size, in bytes of the larger buffer; K, M and G are powers of 1024
    #[arg(short = 'b', long, default_value = "4K", value_parser = bytes)]
    min_bytes: usize,
    /// Largest size
    #[arg(short = 'e', long, default_value = "64M", value_parser = bytes)]
    max_bytes: usize,
    /// Number of ranks to start [default: 2]
    #[arg(short = 'n', long, value_parser = launch::rank_count())]
    ranks: Option<u16>,
}

/// The parts of a profile that are shown.
#[derive(Deserialize)]
struct Profile {
    choices: Vec<Choice>,
}

/// What the tuner chose for one operation, for blocks from `from_bytes` up to twice that size.
#[derive(Deserialize)]
struct Choice {
    operation: String,
    from_bytes: usize,
    method: String,
    segment_bytes: Option<u64>,
    depth: Option<u64>,
    streams_result: bool,
}

pub fn main(options: &Options, arguments: &[OsString]) -> Result<ExitCode> {
    let &Options { min_bytes, max_bytes, ranks, .. } = options;
    ensure!((1..=max_bytes).contains(&min_bytes), "-b is {min_bytes}; expected 1 to -e, which is {max_bytes}");
    let config = Config::from_env()?;
    let folder = config.profile_dir().context("there is no folder for profiles; set ANYCCL_PROFILE_DIR")?;
    let launch = Launch { ranks, max_bytes, pin: true, arguments };
    if launch.is_rank(&config)? {
        // The search uses an empty folder, so that no earlier profile affects it.
        let draft = folder.join(format!("draft-{:x}", getrandom::u64()?));
        let outcome = run_rank(options, folder, &draft);
        let _ = fs::remove_dir_all(&draft);
        return outcome;
    }
    launch.start(&[Config::builder().rank(0).world_size(1).build()?])
}

fn run_rank(options: &Options, folder: &Path, draft: &Path) -> Result<ExitCode> {
    let config = Config::builder().set("profile_dir", draft.to_str().context("profile_dir is not UTF-8")?).build()?;
    let (mut tuned, stream) = (anyccl::connect(&config)?, stream_for(&config)?);
    let mut untuned = anyccl::connect(&Config::builder().set("tune", "off").build()?)?;
    let (ranks, is_first) = (tuned.size(), tuned.rank() == 0);
    if is_first {
        // A folder that cannot be written is reported before the search, rather than after it.
        fs::create_dir_all(draft).with_context(|| format!("cannot write to {}", folder.display()))?;
    }

    let ops = Op::expand(&options.ops);
    let sizes = std::iter::successors(Some(options.min_bytes), |size| size.checked_mul(2));
    let sizes = sizes.take_while(|&size| size <= options.max_bytes);
    let of_op = |&op: &Op| sizes.clone().map(move |size| Spec::new(op, DType::F32, ReduceOp::Sum, size, ranks, false));
    let specs: Vec<_> = ops.iter().flat_map(of_op).collect();
    let bar = if is_first { ProgressBar::new(specs.len() as u64) } else { ProgressBar::hidden() };
    let measure = |&spec: &Spec| {
        let mut case = case::new(spec, &*tuned, stream.as_ref())?;
        // These first calls let the tuner search. Large sizes get fewer, since the search needs fewer for them.
        let calls = ((1 << 30) / (spec.count * size_of::<f32>()).max(1)).clamp(30, 200);
        let calls = ((TARGET_MICROS / mean_time(&mut *tuned, &mut *case, calls)?) as usize).clamp(2, 10_000);
        let mut time = |comm: &mut dyn Communicator| mean_time(comm, &mut *case, calls);
        let pairs = (0..3).map(|_| Ok((time(&mut *untuned)?, time(&mut *tuned)?))).collect::<Result<Vec<_>>>()?;
        Ok(pairs.into_iter().fold((f64::MAX, f64::MAX), |least, pair| (least.0.min(pair.0), least.1.min(pair.1))))
    };
    let times = bar.wrap_iter(specs.iter()).map(measure).collect::<Result<Vec<_>>>()?;
    bar.finish_and_clear();
    if !is_first {
        return Ok(ExitCode::SUCCESS);
    }

    let written = tuned.group().write_profile()?;
    let profile: Profile = serde_json::from_slice(&fs::read(&written)?)?;
    ensure!(!profile.choices.is_empty(), "there was nothing to choose at these sizes and settings; is tune off?");
    let path = folder.join(written.file_name().unwrap_or_default());
    fs::rename(&written, &path).with_context(|| format!("cannot write {}", path.display()))?;
    report(&profile, &specs, &times, ranks)?;
    writeln!(io::stdout(), "Saved {}", path.display())?;
    Ok(ExitCode::SUCCESS)
}

fn report(profile: &Profile, specs: &[Spec], times: &[(f64, f64)], ranks: usize) -> Result<()> {
    let mut out = io::stdout();
    writeln!(
        out,
        "{:16} {:>11}  {:52} {:>12} {:>12} {:>6}",
        "operation", "size", "choice", "untuned us", "tuned us", "gain"
    )?;
    for (spec, (untuned, tuned)) in specs.iter().zip(times) {
        let (name, bytes) = (spec.op.name(), spec.count * size_of::<f32>());
        let block = if spec.op.has_blocks() == (false, false) { bytes } else { bytes / ranks };
        let operation = spec.op.operation().map_or("", Operation::name);
        let fits = |choice: &&Choice| {
            choice.operation == operation && (choice.from_bytes..2 * choice.from_bytes).contains(&block)
        };
        let choice = profile.choices.iter().find(fits).map_or("the only one".into(), |choice| {
            let result = if choice.streams_result { ", result streamed" } else { "" };
            let segment = choice.segment_bytes.map_or(String::new(), |bytes| format!(", {}", HumanBytes(bytes)));
            let depth =
                choice.depth.filter(|&depth| depth > 1).map_or(String::new(), |depth| format!(", {depth} at once"));
            format!("{}{segment}{depth}{result}", choice.method)
        });
        let size = HumanBytes(bytes as u64).to_string();
        writeln!(out, "{name:16} {size:>11}  {choice:52} {untuned:12.2} {tuned:12.2} {:5.2}x", untuned / tuned)?;
    }
    let mean = times.iter().map(|(untuned, tuned)| (untuned / tuned).ln()).sum::<f64>() / times.len() as f64;
    Ok(writeln!(out, "Gain over tune=off: {:.2}x (geometric mean)", mean.exp())?)
}
