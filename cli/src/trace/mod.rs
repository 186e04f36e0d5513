//! `anyccl trace`: reads the ranks' trace files, and says what happened.
//!
//! `files` loads a `Trace` for each rank, within the memory limits of `bounded`. `findings` makes the report from them, and
//! `timeline` the file for Perfetto.

mod bounded;
mod files;
mod findings;
mod timeline;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct Options {
    /// The folder that ANYCCL_TRACE_DIR named
    folder: PathBuf,
    /// Which job, if the folder has several [default: the latest]
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Where to write the timeline [default: timeline.json in the folder]
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let (job, mut out) = (files::read_job(&options.folder, options.job.as_deref())?, std::io::stdout().lock());
    for line in job.notes.iter().cloned().chain(findings::describe(&job.ranks)) {
        // A trace file must not be able to send escape sequences to the terminal.
        writeln!(out, "{}", line.replace(char::is_control, " "))?;
    }
    let path = options.timeline.clone().unwrap_or_else(|| options.folder.join("timeline.json"));
    std::fs::File::create(&path)
        .and_then(|file| timeline::write(&job.ranks, file))
        .with_context(|| format!("cannot write {}; choose another place with --timeline", path.display()))?;
    writeln!(out, "timeline: {} (open it in Perfetto)", path.display())?;
    Ok(ExitCode::SUCCESS)
}
