//! The `anyccl` command. It is a library so that the Python package can carry it, and has no stable API.

mod bench;
mod doctor;
mod launch;
mod os;
mod rank_list;
mod status;
mod trace;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::launch::{Job, OnFailure, Output};

/// Launches, benchmarks and checks anyccl jobs.
#[derive(Parser)]
#[command(name = "anyccl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start the ranks of a program on this machine
    Run {
        /// Number of ranks
        #[arg(short = 'n', long, value_parser = launch::rank_count())]
        ranks: u16,
        /// Give each rank a core of its own, if there are enough. On Linux, spread the ranks over the NUMA nodes
        #[arg(long)]
        pin: bool,
        /// When a rank fails, let the others run on
        #[arg(long)]
        keep_going: bool,
        /// As --keep-going, and start a failed rank again with ANYCCL_JOIN=1, up to N times in all
        #[arg(long, value_name = "N")]
        restart: Option<u32>,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        program: Vec<OsString>,
    },
    /// Show what the ranks of this user's running jobs are doing, and who waits for whom
    Status(status::Options),
    /// Time collectives and check their results
    Bench(bench::Options),
    /// Search for the fastest methods ahead of time, and save them for later jobs
    Tune(bench::tune::Options),
    /// Say which backends work here, and test each on two ranks
    Doctor,
    /// Say from a job's trace files where its ranks diverged or who was slow
    Trace(trace::Options),
    #[command(hide = true)]
    SelfTest,
    #[command(hide = true)]
    Guard,
}

/// Runs the command. `own_command` is the command line that starts it again in a child process. That is needed where
/// running this process's executable is not enough, as under Python.
#[doc(hidden)]
pub fn main(arguments: &[OsString], own_command: Option<Vec<OsString>>) -> ExitCode {
    let command = Cli::parse_from(arguments).command;
    if let Some(words) = own_command {
        launch::OWN_COMMAND.get_or_init(|| words);
    }
    anyccl::log_to_stderr();

    let outcome = match command {
        Command::Run { ranks, pin, keep_going, restart, program } => {
            let restarts = restart.or(keep_going.then_some(0));
            let on_failure = restarts.map_or(OnFailure::EndJob, |restarts| OnFailure::KeepGoing { restarts });
            let (ranks, output) = (ranks.into(), Output::Labelled);
            Job { ranks, command: program, settings: Vec::new(), pin, output, on_failure }
                .run()
                .map(launch::Outcome::report)
        }
        Command::Status(options) => status::main(&options),
        Command::Bench(options) => bench::main(&options, &arguments[1..]),
        Command::Tune(options) => bench::tune::main(&options, &arguments[1..]),
        Command::Doctor => doctor::main(),
        Command::Trace(options) => trace::main(&options),
        Command::SelfTest => doctor::self_test(),
        Command::Guard => os::guard(),
    };
    outcome.unwrap_or_else(|error| {
        let reader_left =
            error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe);
        if !reader_left {
            eprintln!("anyccl: {error:#}");
        }
        ExitCode::FAILURE
    })
}
