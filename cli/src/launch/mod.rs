//! Starts the ranks of a job on this machine, and makes sure that none outlives the launcher.
//!
//! A [`Job`] says what to run, and running it gives an [`Outcome`]. The `supervisor` waits for the ranks, and `relay`
//! forwards their output, which `lines` labels.

mod lines;
mod relay;
mod supervisor;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Sender};
use std::{env, thread};

use anyhow::{Context, Result};
use clap::builder::RangedI64ValueParser;

use self::relay::Relay;
pub use self::supervisor::OnFailure;
use self::supervisor::{Event, Failure, Supervisor};
use crate::os::{self, RankProcesses};

/// The parser for the option `-n`, the number of ranks.
pub fn rank_count() -> RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..=1024)
}

/// Where the ranks' standard output and standard error go.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    /// Each line goes to the launcher's stream of the same kind, prefixed with its rank.
    Labelled,
    /// Rank 0 writes directly to the launcher's streams, with no prefix. The other ranks' lines are labelled.
    RankZeroPlain,
    /// Nothing is printed, and the labelled lines are returned in [`Outcome::captured`].
    Captured,
}

pub struct Job {
    pub ranks: usize,
    pub command: Vec<OsString>,
    /// Further environment variables for every rank.
    pub settings: Vec<(&'static str, String)>,
    pub pin: bool,
    pub output: Output,
    pub on_failure: OnFailure,
}

pub struct Outcome {
    pub failure: Option<Failure>,
    pub captured: String,
}

impl Outcome {
    pub fn report(self) -> ExitCode {
        let Some((what, code)) = self.failure else { return ExitCode::SUCCESS };
        eprintln!("anyccl: {what}");
        code.into()
    }
}

/// The command line that starts this program, if that is more than the path of the running executable.
pub static OWN_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

/// Returns the command line that runs this program again with the given arguments.
pub fn own_command(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Result<Vec<OsString>> {
    let program = match OWN_COMMAND.get() {
        Some(words) => words.clone(),
        None => vec![env::current_exe().context("cannot find this program's own file")?.into()],
    };
    Ok(program.into_iter().chain(arguments.into_iter().map(Into::into)).collect())
}

impl Job {
    pub fn run(&self) -> Result<Outcome> {
        let (_reservation, port) = os::reserve_port().context("cannot reserve a port on 127.0.0.1")?;
        let secret = match env::var("ANYCCL_SECRET") {
            Ok(secret) if !secret.trim().is_empty() => secret,
            _ => (0..4).map(|_| getrandom::u64().map(|word| format!("{word:016x}"))).collect::<Result<_, _>>()?,
        };
        let (events, received) = mpsc::channel();
        let signals = events.clone();
        let _signals = os::watch_signals(move |signal| _ = signals.send(Event::Signalled(signal)))?;
        let processes = RankProcesses::new(&own_command(["guard"])?)?;
        let mut relay = Relay::new(self.output == Output::Captured);
        let placement = if self.pin { os::place_ranks(self.ranks) } else { None };
        let mut start = |rank: usize, joins| {
            let cpus = placement.as_ref().map(|placement| placement[rank].as_slice());
            self.start(rank, cpus, (port, &secret, joins), &processes, &mut relay, &events)
        };
        let started = (0..self.ranks).map(|rank| start(rank, false)).collect::<Result<_>>();
        let supervisor = started.map(|pids| Supervisor::new(&processes, pids, self.on_failure, port));
        let failure = supervisor.map(|supervisor| supervisor.run(&received, |rank| start(rank, true)));
        drop(processes);
        let captured = relay.finish();
        Ok(Outcome { failure: failure?, captured })
    }

    /// Returns the id of the rank's process.
    fn start(
        &self,
        rank: usize,
        cpus: Option<&[usize]>,
        (port, secret, joins): (u16, &str, bool),
        processes: &RankProcesses,
        relay: &mut Relay,
        events: &Sender<Event>,
    ) -> Result<u32> {
        let (program, arguments) = self.command.split_first().context("there is no program to run")?;
        let mut command = Command::new(program);
        command.args(arguments).envs(self.settings.iter().cloned());
        let identity = [
            ("RANK", rank.to_string()),
            ("LOCAL_RANK", rank.to_string()),
            ("WORLD_SIZE", self.ranks.to_string()),
            ("LOCAL_WORLD_SIZE", self.ranks.to_string()),
            ("MASTER_ADDR", "127.0.0.1".into()),
            ("MASTER_PORT", port.to_string()),
        ];
        for (name, value) in identity {
            command.env(name, value).env_remove(format!("ANYCCL_{name}"));
        }
        // This job must not use the rendezvous of an outer launcher.
        command.env("ANYCCL_SECRET", secret).env_remove("TORCHELASTIC_USE_AGENT_STORE").env_remove("ANYCCL_RENDEZVOUS");
        command.env_remove("ANYCCL_JOIN").envs(joins.then_some(("ANYCCL_JOIN", "1")));
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        // Ranks are not in the terminal's foreground, so reading from it would stop them.
        if rank != 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if rank != 0 || self.output != Output::RankZeroPlain {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }

        let child = processes.spawn(&mut command, cpus);
        let mut child = child.with_context(|| format!("cannot start {}", program.display()))?;
        relay.attach(rank, &mut child)?;
        let (events, pid) = (events.clone(), child.id());
        thread::Builder::new().spawn(move || events.send(Event::Exited(rank, child.wait())).is_ok())?;
        Ok(pid)
    }
}
