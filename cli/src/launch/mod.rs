//! Starts the ranks of a job on this machine, and makes sure that none outlives the launcher.
//!
//! A [`Job`] says what to run, and running it gives an [`Outcome`]. `relay` forwards the ranks' output.

mod relay;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use clap::builder::RangedI64ValueParser;

use self::relay::Relay;
use crate::os::{self, RankProcesses, Signal};

/// After a failure, the other ranks get this long to report it themselves.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);
/// After a signal, ranks get this long to end before they are killed.
const TIME_TO_END: Duration = Duration::from_secs(3);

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
}

pub struct Outcome {
    /// What went wrong first, and the exit code that stands for it.
    pub failure: Option<(String, u8)>,
    pub captured: String,
}

impl Outcome {
    pub fn report(self) -> ExitCode {
        let Some((what, code)) = self.failure else { return ExitCode::SUCCESS };
        eprintln!("anyccl: {what}");
        code.into()
    }
}

enum Event {
    Exited(usize, io::Result<ExitStatus>),
    Signalled(Signal),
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
        let started = (0..self.ranks).try_for_each(|rank| {
            let cpus = placement.as_ref().map(|placement| placement[rank].as_slice());
            self.start(rank, cpus, (port, &secret), &processes, &mut relay, &events)
        });
        let failure = started.map(|()| self.supervise(&processes, &received));
        drop(processes);
        let captured = relay.finish();
        Ok(Outcome { failure: failure?, captured })
    }

    fn start(
        &self,
        rank: usize,
        cpus: Option<&[usize]>,
        (port, secret): (u16, &str),
        processes: &RankProcesses,
        relay: &mut Relay,
        events: &Sender<Event>,
    ) -> Result<()> {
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
        let events = events.clone();
        thread::Builder::new().spawn(move || events.send(Event::Exited(rank, child.wait())).is_ok())?;
        Ok(())
    }

    /// Waits until all ranks have ended. After the first failure or signal, it signals the rest and finally kills them.
    /// Returns that first failure, with its exit code.
    fn supervise(&self, processes: &RankProcesses, received: &Receiver<Event>) -> Option<(String, u8)> {
        let mut running: BTreeSet<_> = (0..self.ranks).collect();
        let (mut failure, mut next_step): (_, Option<(Instant, Signal)>) = (None, None);
        while !running.is_empty() {
            let wait = next_step.map_or(Duration::MAX, |(due, _)| due.saturating_duration_since(Instant::now()));
            let signal = match received.recv_timeout(wait) {
                Ok(Event::Exited(rank, status)) => {
                    running.remove(&rank);
                    if failure.is_none()
                        && let Some((how, code)) = os::describe_failure(status)
                    {
                        failure = Some((format!("rank {rank} {how}"), code));
                        next_step = Some((Instant::now() + TIME_TO_REPORT, Signal::TERM));
                    }
                    continue;
                }
                // A second signal means that the user will not wait.
                Ok(Event::Signalled(_)) if failure.is_some() => Signal::KILL,
                Ok(Event::Signalled(signal)) => {
                    let (name, code) = os::describe_signal(signal);
                    failure = Some((format!("ended by {name}"), code));
                    signal
                }
                Err(_) => next_step.map_or(Signal::KILL, |(_, signal)| signal),
            };
            if next_step.is_some_and(|(_, last)| last == Signal::KILL) && processes.was_killed() {
                // Only a rank that moved to a process group of its own is left, and it dies with us.
                break;
            }
            processes.signal(signal);
            next_step = Some((Instant::now() + TIME_TO_END, Signal::KILL));
        }
        failure
    }
}
