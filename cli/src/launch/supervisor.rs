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
/// After a rank has ended, the launcher first looks this often whether the others can still get anywhere. It looks ever
/// more rarely, since that means a search through all of the user's processes.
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
    ranks: usize,
    /// The process of each rank that has not ended.
    running: BTreeMap<usize, u32>,
    /// When a rank last ended.
    last_exit: Instant,
    /// The ranks that were stopped then. The others have done without them, which is not so for one that is stopped later.
    stopped: BTreeSet<usize>,
    /// The ranks that have failed and have not since run to a good end, each with the number of its failure.
    failed: BTreeMap<usize, (usize, Failure)>,
    failures: usize,
    /// Why the launcher is ending the job, once it is.
    ending: Option<Failure>,
    /// The next signal for the ranks, and when it is due.
    next_step: Option<(Instant, Signal)>,
}

impl<'a> Supervisor<'a> {
    pub fn new(processes: &'a RankProcesses, pids: Vec<u32>, on_failure: OnFailure, master_port: u16) -> Self {
        Self {
            processes,
            on_failure,
            master_port,
            ranks: pids.len(),
            running: (0..).zip(pids).collect(),
            last_exit: Instant::now(),
            stopped: BTreeSet::new(),
            failed: BTreeMap::new(),
            failures: 0,
            ending: None,
            next_step: None,
        }
    }

    /// Returns once all ranks have ended, with the first failure that no restart has made good.
    pub fn run(mut self, events: &Receiver<Event>, mut restart: impl FnMut(usize) -> Result<u32>) -> Option<Failure> {
        while !self.running.is_empty() {
            let is_whole = self.failed.is_empty() && self.stopped.is_empty();
            let idle = if is_whole { Duration::MAX } else { CHECK_EVERY.max(self.last_exit.elapsed() / 4) };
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
                (Err(_), None) => {
                    let Some(reason) = self.why_none_can_go_on() else { continue };
                    self.ending = Some(reason);
                    Signal::TERM
                }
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

    /// Finds out whether the ranks that are left would only wait, for their timeout or for ever.
    fn why_none_can_go_on(&mut self) -> Option<Failure> {
        self.stopped.retain(|rank| self.running.get(rank).is_some_and(|&pid| os::is_stopped(pid)));
        let waiting = anyccl::status::waiting_processes();
        let count = |size| {
            waiting.iter().filter(|it| (it.master_port, it.world_size) == (Some(self.master_port), size)).count()
        };
        let (newcomers, is_forming) = (count(None), count(Some(self.ranks)) > 0);
        let first_failure = |is_running: bool, note: &str| {
            let failed = self.failed.iter().filter(|(rank, _)| self.running.contains_key(rank) == is_running);
            failed.map(|(_, failure)| failure).min().map(|(_, (what, code))| (format!("{what}{note}"), *code))
        };
        if is_forming {
            // A restarted rank that does not ask to join may be taking its old place.
            let note = " before the job had formed";
            return first_failure(false, note).or(first_failure(true, note).filter(|_| newcomers > 0));
        }
        let stopped =
            self.stopped.first().map(|rank| (format!("rank {rank} was stopped, and the others ended without it"), 1));
        let reason = stopped.or(first_failure(true, ", and the job ended without admitting it again"));
        reason.filter(|_| newcomers + self.stopped.len() >= self.running.len())
    }

    fn note_exit(&mut self, rank: usize, status: io::Result<ExitStatus>, restart: impl FnOnce(usize) -> Result<u32>) {
        self.running.remove(&rank);
        self.failed.remove(&rank);
        self.last_exit = Instant::now();
        self.stopped = self.running.iter().filter(|&(_, &pid)| os::is_stopped(pid)).map(|(&rank, _)| rank).collect();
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
                    Ok(pid) => _ = self.running.insert(rank, pid),
                    Err(error) => eprintln!("anyccl: {error:#}"),
                }
            }
        }
    }
}
