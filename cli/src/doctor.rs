//! `anyccl doctor`: checks the settings, says which backends work here and why the others do not, and tests those that do.

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Instant;

use anyccl::{Config, ErrorKind};
use anyhow::{Result, ensure};

use crate::bench;
use crate::launch::{self, Job, OnFailure, Output};

/// The self-test's exit code where a backend works, but this machine cannot give it two ranks.
const NEEDS_TWO_DEVICES: u8 = 77;

pub fn main() -> Result<ExitCode> {
    let mut out = io::stdout();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    writeln!(
        out,
        "anyccl {} on {} {}, {cores} cores",
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    )?;

    // A job of one rank checks the settings without waiting for anyone.
    let alone = Config::from_env().and_then(|_| anyccl::connect(&Config::builder().rank(0).world_size(1).build()?));
    match &alone {
        Ok(_) => writeln!(out, "\nSettings\n  ok")?,
        Err(error) if error.kind() == ErrorKind::InvalidArgument => {
            writeln!(out, "\nSettings\n  FAILED  {error}")?;
            return Ok(ExitCode::FAILURE);
        }
        Err(error) => writeln!(out, "\nSettings\n  FAILED  {error}")?,
    }

    writeln!(out, "\nBackends")?;
    let mut usable = Vec::new();
    for backend in anyccl::backends() {
        match backend.probe(&Config::from_env()?) {
            Ok(found) => {
                writeln!(out, "  {:6} ok  {found}", backend.name())?;
                usable.push(backend.name().to_owned());
            }
            Err(error) => writeln!(out, "  {:6} no  {error}", backend.name())?,
        }
    }

    writeln!(out, "\nSelf-test on two processes")?;
    let mut passed = alone.is_ok() && !usable.is_empty();
    for backend in usable {
        let settings = vec![("ANYCCL_BACKEND", backend.clone()), ("ANYCCL_TIMEOUT", "20s".into())];
        let start = Instant::now();
        let outcome = Job {
            ranks: 2,
            command: launch::own_command(["self-test"])?,
            settings,
            pin: false,
            output: Output::Captured,
            on_failure: OnFailure::EndJob,
        }
        .run()?;
        match outcome.failure {
            None => {
                writeln!(out, "  {backend:6} ok  every operation gave the right result, in {:.2?}", start.elapsed())?
            }
            Some((_, NEEDS_TWO_DEVICES)) => writeln!(out, "  {backend:6} not run  it needs two devices")?,
            Some((what, _)) => {
                passed = false;
                writeln!(out, "  {backend:6} FAILED  {what}")?;
            }
        }
        outcome.captured.lines().try_for_each(|line| writeln!(out, "         {line}"))?;
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs one rank of the self-test, which [`main`] starts through the hidden command `self-test`.
pub fn self_test() -> Result<ExitCode> {
    let config = Config::from_env()?;
    let mut comm = match anyccl::connect(&config) {
        Err(error) if error.kind() == ErrorKind::Unavailable && config.has_device() => {
            eprintln!("{error}");
            return Ok(NEEDS_TWO_DEVICES.into());
        }
        comm => comm?,
    };
    let wrong = bench::check_every_operation(&mut *comm, &config)?;
    ensure!(wrong == 0, "{wrong} elements were wrong");
    Ok(ExitCode::SUCCESS)
}
