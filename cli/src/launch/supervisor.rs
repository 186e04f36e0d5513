//! Waits for the ranks of a job, and decides what follows a rank's failure or a signal.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::ExitStatus;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::os::{self, RankProcesses, Signal};

/// After a failure, the other ranks get this long to report it themselves.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);
/// After a signal, ranks get this long to end before they are killed.
const TIME_TO_END: Duration = Duration::from_secs(3);
/// While only restarted ranks are running, this is how often the launcher asks whether any of them is in a job.
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// What has gone wrong, and the exit code that stands for it.
pub type Failure = (String, u8);

/// What a rank's failure means for the others.
#[derive(Clone, Copy)]
pub enum OnFailure {
    EndJob,
    /// They run on, and a failed rank is started again, this many times in all.
    KeepGoing {
        restarts: u32,
    },
}

pub(super) enum Event {
    Exited(usize, io::Result<ExitStatus>),
    Signalled(Signal),
}

pub(super) struct Supervisor<'a> {
    processes: &'a RankProcesses,
    on_failure: OnFailure,
    master_port: u16,
    running: BTreeSet<usize>,
    restarted: BTreeSet<usize>,
    /// The ranks that have failed and have not since run to a good end, each with the number of its failure.
    failed: BTreeMap<usize, (usize, Failure)>,
    failures: usize,
    /// Why the launcher is ending the job, once it is.
    ending: Option<Failure>,
    /// The next signal for the ranks, and when it is due.
    next_step: Option<(Instant, Signal)>,
}

impl<'a> Supervisor<'a> {
    pub fn new(processes: &'a RankProcesses, ranks: usize, on_failure: OnFailure, master_port: u16) -> Self {
        let (running, (restarted, failed, failures, ending, next_step)) = ((0..ranks).collect(), Default::default());
        Self { processes, on_failure, master_port, running, restarted, failed, failures, ending, next_step }
    }

    /// Returns once all ranks have ended, with the first failure that no restart has made good.
    pub fn run(mut self, events: &Receiver<Event>, mut restart: impl FnMut(usize) -> Result<()>) -> Option<Failure> {
        while !self.running.is_empty() {
            let idle = if self.running.is_subset(&self.restarted) { CHECK_EVERY } else { Duration::MAX };
            let wait = self.next_step.map_or(idle, |(due, _)| due.saturating_duration_since(Instant::now()));
            let signal = match (events.recv_timeout(wait), self.next_step) {
                (Ok(Event::Exited(rank, status)), _) => {
                    self.note_exit(rank, status, &mut restart);
                    continue;
                }
                // A second signal means that the user will not wait.
                (Ok(Event::Signalled(_)), _) if self.ending.is_some() => Signal::KILL,
                (Ok(Event::Signalled(signal)), _) => {
                    let (name, code) = os::describe_signal(signal);
                    self.ending = Some((format!("ended by {name}"), code));
                    signal
                }
                (Err(_), Some((_, signal))) => signal,
                (Err(_), None) if self.are_all_waiting() => {
                    let note = |(what, code)| (format!("{what}, and the job ended without admitting it again"), code);
                    let waiting = self.running.iter().filter_map(|rank| self.failed.get(rank));
                    self.ending = waiting.min().map(|(_, failure)| note(failure.clone()));
                    Signal::TERM
                }
                (Err(_), None) => continue,
            };
            if self.next_step.is_some_and(|(_, last)| last == Signal::KILL) && self.processes.was_killed() {
                // Only a rank that moved to a process group of its own is left, and it dies with us.
                break;
            }
            self.processes.signal(signal);
            self.next_step = Some((Instant::now() + TIME_TO_END, Signal::KILL));
        }
        self.ending.or(self.failed.into_values().min().map(|(_, failure)| failure))
    }

    /// Whether every running rank waits to join, which leaves none to admit them.
    fn are_all_waiting(&self) -> bool {
        let waiting = anyccl::status::waiting_processes();
        waiting.iter().filter(|process| process.master_port == Some(self.master_port)).count() >= self.running.len()
    }

    fn note_exit(&mut self, rank: usize, status: io::Result<ExitStatus>, restart: impl FnOnce(usize) -> Result<()>) {
        self.running.remove(&rank);
        self.failed.remove(&rank);
        let Some((how, code)) = os::describe_failure(status).filter(|_| self.ending.is_none()) else { return };
        let what = format!("rank {rank} {how}");
        self.failures += 1;
        self.failed.insert(rank, (self.failures, (what.clone(), code)));
        match &mut self.on_failure {
            _ if self.running.is_empty() => {}
            OnFailure::EndJob => {
                self.ending = Some((what, code));
                self.next_step = Some((Instant::now() + TIME_TO_REPORT, Signal::TERM));
            }
            OnFailure::KeepGoing { restarts: 0 } => eprintln!("anyccl: {what}; the others go on"),
            OnFailure::KeepGoing { restarts } => {
                *restarts -= 1;
                eprintln!("anyccl: {what}; starting it again to join");
                match restart(rank) {
                    Ok(()) => _ = (self.running.insert(rank), self.restarted.insert(rank)),
                    Err(error) => eprintln!("anyccl: {error:#}"),
                }
            }
        }
    }
}
