//! The survivors agree on who they are, connect, and then agree that all of them did. If one died in between, they go
//! round again without it. So either all of them return the same communicator, or none does.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use super::found;
use crate::communicator::Communicator;
use crate::config::Interrupt;
use crate::consensus::{Ballot, Consensus, Decision, Outcome};
use crate::error::{Error, Result, error, require};
use crate::group::Group;

/// How often the same ranks try to connect.
const TRIES: u32 = 3;

pub(crate) fn shrink<C: Communicator + ?Sized>(parent: &mut C, exclude: &[usize]) -> Result<Box<dyn Communicator>> {
    let (size, aborts) = (parent.size(), parent.group().control().aborts());
    parent.group().check_process()?;
    for &rank in exclude {
        require!(rank < size, "shrink: exclude has rank {rank}; expected ranks below {size}");
    }
    require!(parent.group().begin_shrinking(), "shrink: it has been called before; expected it once a communicator");
    let excuse = parent.group().control().excuse();
    // Otherwise work that could still finish would be aborted. A failure here is what the shrink is for.
    let _ = parent.synchronize();

    let (group, control) = (parent.group(), parent.group().control());
    let rank = group.rank();
    control.withdraw(excuse.unwrap_or_else(|| error!(Aborted by rank, "rank {rank} has begun to shrink")));
    let causes = [group.own_failure(), control.health.fatal()].into_iter().flatten();
    let suspects: BTreeMap<_, _> = causes.map(|cause| (cause.peer(), cause)).collect();
    let exclude =
        exclude.iter().copied().chain(suspects.values().filter_map(|cause| group.silent_culprit(cause))).collect();
    let shrunk = Shrink { group, aborts, exclude }.run().inspect(|_| control.node.forget_excuses());
    shrunk.map_err(|error| {
        // The others must not wait for this rank.
        control.leave();
        control.export(error).during("shrink")
    })
}

struct Shrink<'a> {
    group: &'a Group,
    /// The count of aborts before the call.
    aborts: usize,
    exclude: Vec<usize>,
}

impl Shrink<'_> {
    fn run(mut self) -> Result<Box<dyn Communicator>> {
        let (group, rank) = (self.group, self.group.rank());
        let mut candidates: Vec<_> = (0..group.size()).collect();
        let (mut connected, mut attempt, mut tries) = (Err(error!(Backend, "the ranks cannot connect")), 0, 0);
        loop {
            let reservation = group.reserve_seat();
            let ballot = Ballot { exclude: self.exclude.clone(), seat: reservation.seat, is_ready: connected.is_ok() };
            let Decision { members, is_settled } = self.decide(attempt, candidates.clone(), ballot)?;
            if members.iter().any(|member| candidates.binary_search(&member.0).is_err()) || !members.is_sorted() {
                return Err(error!(Backend, "the ranks have agreed on a malformed group"));
            }
            if !members.iter().any(|member| member.0 == rank) {
                return Err(
                    error!(Aborted by rank, "rank {rank} is excluded, or came too late; the others go on without it"),
                );
            }
            tries = if attempt > 0 && members.len() == candidates.len() { tries + 1 } else { 0 };
            if is_settled {
                return connected;
            }
            if tries == TRIES {
                return connected.and(Err(error!(Backend, "another rank has failed to connect {TRIES} times")));
            }
            drop(connected);
            candidates = members.iter().map(|member| member.0).collect();
            let generation = group.control().charter.generation + 1;
            connected = found(group, reservation, (format!("shrunk:{attempt}"), generation), &members);
            self.exclude.extend(connected.as_ref().err().and_then(|error| group.silent_culprit(error)));
            attempt += 1;
        }
    }

    fn decide(&self, attempt: u32, candidates: Vec<usize>, ballot: Ballot) -> Result<Decision> {
        let (control, rank, start) = (self.group.control(), self.group.rank(), Instant::now());
        let mut consensus = Consensus::new(rank, candidates, ballot, self.group.timeout());
        let (mut last_news, mut last_offer) = (start, start);
        loop {
            if control.aborts() != self.aborts {
                return Err(error!(Aborted by rank, "rank {rank} aborted the communicator"));
            }
            if last_offer.elapsed() >= Interrupt::ASK_EVERY {
                control.node.interrupt.check(rank)?;
                last_offer = Instant::now();
            }
            let gone: BTreeSet<_> = control.health.leavers();
            let mut inbox = Vec::new();
            for (their_attempt, from, motion) in control.take_motions(attempt) {
                // Only a rank that was left out can miss a whole attempt.
                if their_attempt > attempt {
                    return Ok(Decision { members: Vec::new(), is_settled: false });
                }
                inbox.extend((their_attempt == attempt).then_some((from, motion)));
                last_news = Instant::now();
            }
            let outcome = consensus.step(start.elapsed(), &gone, inbox);
            if let Some(Outcome::Decided(decision)) = &outcome {
                control.publish_decision(attempt, decision.clone());
            }
            consensus.outbox.drain(..).for_each(|(peer, motion)| control.send_motion(peer, attempt, motion));
            match outcome {
                Some(Outcome::Decided(decision)) => return Ok(decision),
                Some(Outcome::Abandoned { missing }) => return Err(self.no_majority(missing)),
                None => thread::sleep(
                    (last_news.elapsed() / 4).clamp(Duration::from_micros(100), Duration::from_millis(10)),
                ),
            }
        }
    }

    fn no_majority(&self, missing: usize) -> Error {
        error!(
            Timeout by missing,
            "timed out on rank {} after {:?}: rank {missing} takes no part, but is not known to be dead, and only a \
             majority may go on without such a rank",
            self.group.rank(),
            self.group.timeout()
        )
    }
}
