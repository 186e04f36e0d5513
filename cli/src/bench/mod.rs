//! `anyccl bench`: times operations and checks their results, in the manner of nccl-tests.
//!
//! [`Options`] expands to a list of [`Spec`]s. Each becomes a `Case` with buffers, which `measure` turns into a `Row`
//! for the [`Report`]. `anyccl tune` and the self-test of `anyccl doctor` use the same cases.

mod case;
mod measure;
mod operation;
mod options;
mod pattern;
mod plot;
mod report;
pub mod tune;

use std::ffi::OsString;
use std::process::ExitCode;

use anyccl::{Communicator, Config, DType, ReduceOp, Stream};
use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::case::Spec;
use self::operation::Op;
pub use self::options::Options;
use self::report::Report;
use crate::launch::{self, Job, OnFailure, Output};
use crate::os;

pub fn main(options: &Options, arguments: &[OsString]) -> Result<ExitCode> {
    options.check()?;
    let config = Config::from_env()?;
    let launch = Launch { ranks: options.ranks, max_bytes: options.max_bytes, pin: !options.no_pin, arguments };
    if launch.is_rank(&config)? {
        return run_rank(options, config.rank());
    }
    launch.start(&options.configs(Config::builder().rank(0).world_size(1))?)
}

/// Starts a command's ranks as copies of this process, for when no launcher has started it as a rank.
struct Launch<'a> {
    ranks: Option<u16>,
    max_bytes: usize,
    pin: bool,
    arguments: &'a [OsString],
}

impl Launch<'_> {
    /// Whether a launcher has started this process as one rank of a job.
    fn is_rank(&self, config: &Config) -> Result<bool> {
        let is_set = |name: &&str| std::env::var_os(name).is_some_and(|rank| !rank.is_empty());
        let size = config.world_size();
        let is_rank = ["RANK", "ANYCCL_RANK"].iter().any(is_set) || size > 1;
        let agrees = self.ranks.is_none_or(|ranks| usize::from(ranks) == size);
        ensure!(!is_rank || agrees, "-n disagrees with the launcher's {size} ranks");
        Ok(is_rank)
    }

    /// Starts the ranks and waits for them. `single_rank_configs` has the job's settings, with a world size of one.
    fn start(&self, single_rank_configs: &[Config]) -> Result<ExitCode> {
        let ranks = self.ranks.unwrap_or(2).into();
        let (needed, present) = (2 * self.max_bytes as u64 * ranks as u64, os::memory_bytes());
        ensure!(
            needed <= present,
            "the buffers need {} MiB, but this machine has {} MiB; lower -e or -n",
            needed >> 20,
            present >> 20
        );
        // Connecting here first reports a wrong setting once, rather than once from every rank.
        for config in single_rank_configs {
            anyccl::connect(config)?;
        }
        let command = launch::own_command(self.arguments)?;
        Ok(Job {
            ranks,
            command,
            settings: Vec::new(),
            pin: self.pin,
            output: Output::RankZeroPlain,
            on_failure: OnFailure::EndJob,
        }
        .run()?
        .report())
    }
}

fn stream_for(config: &Config) -> Result<Option<Stream>> {
    Ok(config.has_device().then(|| Stream::new(config)).transpose()?)
}

fn run_rank(options: &Options, rank: usize) -> Result<ExitCode> {
    let (configs, mut report) = (options.configs(Config::builder())?, None);
    let mut wrong = 0;
    for config in &configs {
        let mut comm = anyccl::connect(config)?;
        let stream = stream_for(config)?;
        let specs = options.specs(comm.size());
        if rank == 0 && report.is_none() {
            report = Some(Report::start(options, specs.len() * configs.len())?);
        }
        for spec in specs {
            let row = measure::measure(&mut *comm, stream.as_ref(), spec, options)?;
            wrong += row.wrong;
            report.as_mut().map_or(Ok(()), |report| report.add(row))?;
        }
    }
    if let Some(report) = report {
        report.finish()?;
        ensure!(wrong == 0, "{wrong} elements were wrong");
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs every operation at a small and a large size, and returns how many of this rank's elements were wrong.
pub fn check_every_operation(comm: &mut dyn Communicator, config: &Config) -> Result<u64> {
    let stream = stream_for(config)?;
    let mut wrong = 0;
    for (&op, bytes) in
        Op::value_variants().iter().filter(|&&op| op != Op::All).flat_map(|op| [(op, 64), (op, 1 << 20)])
    {
        let spec = Spec::new(op, DType::F32, ReduceOp::Sum, bytes, comm.size(), false);
        wrong += case::new(spec, comm, stream.as_ref())?.check(comm, 0)?.wrong;
    }
    Ok(wrong)
}
