//! `anyccl status`: shows what the ranks of this user's running jobs are doing.
//!
//! The library asks the ranks. `view` arranges their answers by group, which is also the JSON form. `verdict` says who
//! waits for whom, and `table` makes the text.

mod table;
mod verdict;
mod view;

use std::fs;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyccl::status::{Answer, Inspector, Survey};
use anyhow::{Context, Result, ensure};

use self::view::View;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(clap::Args)]
pub struct Options {
    /// Show only the job with this id
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    #[arg(long, value_enum, default_value = "table")]
    format: Format,
    /// Ask again at this interval, until interrupted [default: 2]
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "2", value_parser = interval)]
    watch: Option<Duration>,
    /// Save every rank's trace in this folder, for `anyccl trace`
    #[arg(long, value_name = "FOLDER", conflicts_with = "watch")]
    write_traces: Option<PathBuf>,
}

fn interval(text: &str) -> Result<Duration> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).context("expected 0.1 to 86400 seconds")
}

/// Returns how many files it has written.
fn write_traces(survey: &Survey, folder: &Path) -> io::Result<usize> {
    fs::create_dir_all(folder)?;
    let traces = survey.jobs.iter().flat_map(|job| job.ranks.iter().flatten()).filter_map(|(_, answer)| match answer {
        // A rank must not be able to choose the folder.
        Answer::Report(report) => {
            report.trace.as_ref().and_then(|(name, text)| Some((Path::new(name).file_name()?, text)))
        }
        _ => None,
    });
    traces.map(|(name, text)| fs::write(folder.join(name), text).map(|()| 1)).sum()
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let (mut inspector, mut out) = (Inspector::default(), io::stdout().lock());
    loop {
        let (start, mut survey) = (Instant::now(), inspector.survey(options.write_traces.is_some()));
        if let Some(wanted) = &options.job {
            survey.jobs.retain(|job| job.label == *wanted);
            ensure!(!survey.jobs.is_empty(), "no job {wanted} has a rank on this host; `anyccl status` lists them");
        }
        let view = View::new(&survey);
        match options.format {
            Format::Json => writeln!(out, "{}", serde_json::to_string(&view)?)?,
            Format::Table => {
                let before = match (options.watch, out.is_terminal()) {
                    (None, _) => "",
                    (_, true) => CLEAR_SCREEN,
                    (_, false) => "\n",
                };
                write!(out, "{before}{}", table::render(&view))?;
            }
        }
        if let Some(folder) = &options.write_traces {
            let count =
                write_traces(&survey, folder).with_context(|| format!("cannot write to {}", folder.display()))?;
            eprintln!("wrote {count} traces to {}", folder.display());
        }
        let Some(interval) = options.watch else { return Ok(ExitCode::SUCCESS) };
        std::thread::sleep(interval.saturating_sub(start.elapsed()));
    }
}
