//! Asks the ranks of this user's jobs for their [reports](RankReport), from a process that is no rank.
//!
//! It calls every rank itself, so no rank does any work for another, and one that is silent hides no other.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::control::{Hello, Purpose};
use super::status::{Notice, RankNotice, RankReport, Waiting};
use super::trace::job_label;
use crate::bootstrap::net::{Authenticator, FramedStream};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;
use crate::types::error::Result;

const ANSWER_WITHIN: Duration = Duration::from_millis(1500);

pub enum Answer {
    Report(RankReport),
    /// The rank's host takes the connection, but its process says nothing.
    Stopped,
    /// The rank's host does not answer.
    Unreachable,
    /// The rank's port is closed, or belongs to another program now.
    Gone,
    /// This process had no descriptor to spare in time.
    NotAsked,
}

pub struct JobAnswers {
    /// The job's id, as its trace files have it.
    pub label: String,
    /// Each rank's host and answer. The error says why none could be asked.
    pub ranks: Result<Vec<(IpAddr, Answer)>>,
    /// The process of each rank on this host. It is known even if the rank does not answer.
    pub local_pids: HashMap<usize, u32>,
}

pub struct Survey {
    pub jobs: Vec<JobAnswers>,
    pub waiting: Vec<Waiting>,
    /// How many ranks are left out because another release has started them.
    pub foreign_ranks: usize,
}

/// A job's id and a rank of that job.
type Key = (u128, usize);

#[derive(Default)]
pub struct Inspector {
    /// The connections to stopped ranks. A new one for each survey would fill the queue of the rank's listener, and the
    /// other ranks could then not reach it either.
    unanswered: HashMap<Key, FramedStream>,
}

fn classify(cause: &io::Error) -> Answer {
    match cause.kind() {
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => Answer::Unreachable,
        _ => Answer::Gone,
    }
}

impl Inspector {
    /// Finds the jobs that have a rank on this host, and asks all their ranks at once. It takes at most 1.5 s.
    pub fn survey(&mut self, with_traces: bool) -> Survey {
        let (deadline, (notices, foreign_ranks)) = (Instant::now() + ANSWER_WITHIN, Notice::list());
        let (mut jobs, mut pids, mut waiting) = (BTreeMap::new(), HashMap::<_, HashMap<_, _>>::new(), Vec::new());
        for notice in notices {
            match notice {
                Notice::Rank(RankNotice { job, rank, pid, addresses, secret, tls }) => {
                    pids.entry(job).or_default().insert(rank, pid);
                    let tls = tls.as_ref().map(|files| files.each_ref().map(|file| &**file));
                    let auth = || Authenticator::new(None, tls).map(|auth| (auth.with_secret(&secret), addresses));
                    jobs.entry(job).or_insert_with(auth);
                }
                Notice::Waiting(process) => waiting.push(process),
            }
        }
        let mut targets = Vec::new();
        for (&job, (auth, addresses)) in jobs.iter().filter_map(|(job, found)| Some((job, found.as_ref().ok()?))) {
            targets.extend(addresses.iter().enumerate().map(|(rank, &address)| ((job, rank), address, auth)));
        }
        let mut answers = self.ask(targets, with_traces, deadline);
        let mut answer = |key, address: SocketAddr| (address.ip(), answers.remove(&key).unwrap_or(Answer::NotAsked));
        let jobs = jobs.into_iter().map(|(job, found)| JobAnswers {
            label: job_label(job),
            local_pids: pids.remove(&job).unwrap_or_default(),
            ranks: found.map(|(_, addresses)| (0..).zip(addresses).map(|(rank, at)| answer((job, rank), at)).collect()),
        });
        Survey { jobs: jobs.collect(), waiting, foreign_ranks }
    }

    fn ask(
        &mut self,
        mut targets: Vec<(Key, SocketAddr, &Authenticator)>,
        with_trace: bool,
        deadline: Instant,
    ) -> HashMap<Key, Answer> {
        let (mut answers, mut earlier, mut poll) =
            (HashMap::new(), std::mem::take(&mut self.unanswered), PollSet::default());
        loop {
            while let Some(target @ (key @ (job, to), address, auth)) = targets.pop() {
                let dial = || {
                    let mut stream = FramedStream::dial(address, auth)?;
                    stream.send(&Hello { job, from: to, to, purpose: Purpose::Report { with_trace } });
                    Ok(stream)
                };
                match earlier.remove(&key).map_or_else(dial, Ok) {
                    Ok(stream) => drop(self.unanswered.insert(key, stream)),
                    Err(cause) if socket::is_exhaustion(&cause) => {
                        targets.push(target);
                        break;
                    }
                    Err(cause) => drop(answers.insert(key, classify(&cause))),
                }
            }
            let asked = self.unanswered.len();
            self.unanswered.retain(|&key, stream| {
                let answer = stream.receive(FramedStream::MEMBER_LIMIT).transpose();
                let answer = answer.map(|answer| answer.map_or_else(|cause| classify(&cause), Answer::Report));
                answer.map(|answer| answers.insert(key, answer)).is_none()
            });
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() || asked == 0 {
                break;
            }
            if self.unanswered.len() == asked {
                poll.clear();
                self.unanswered.values().for_each(|stream| _ = stream.watch(&mut poll));
                poll.wait(Some(left));
            }
        }
        self.unanswered.retain(|&key, stream| {
            let is_stopped = socket::is_connected(stream.stream());
            answers.insert(key, if is_stopped { Answer::Stopped } else { Answer::Unreachable });
            is_stopped
        });
        answers
    }
}
