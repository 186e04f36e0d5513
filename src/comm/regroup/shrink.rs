//! The calling thread's part of a `shrink`: it starts each vote, waits for the outcome, and connects the group that was
//! decided. [`Attempts`] says what follows each vote.

use std::thread;
use std::time::{Duration, Instant};

use super::connect_child;
use crate::bootstrap::config::Interrupt;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::group::consensus::{Attempts, Decision, Next, Outcome, ShrinkInput};
use crate::types::error::{Error, ErrorKind, Result, error, require};

pub(crate) fn shrink<C: Communicator + ?Sized>(parent: &mut C, exclude: &[usize]) -> Result<Box<dyn Communicator>> {
    let (size, aborts) = (parent.size(), parent.group().context.control().aborts());
    parent.group().context.check_process()?;
    for &rank in exclude {
        require!(rank < size, "shrink: exclude has rank {rank}; expected ranks below {size}");
    }
    require!(
        parent.group().context.begin_shrinking(),
        "shrink: it has been called before; expected it once a communicator"
    );
    let failure_cause = parent.group().context.control().failure_cause();
    // Work that can still finish does so first, or it would be aborted. An error is ignored, since a failure is what
    // the shrink is for.
    let _ = parent.synchronize();

    let (group, control) = (parent.group(), parent.group().context.control());
    let rank = group.rank();
    control
        .health
        .withdraw(failure_cause.unwrap_or_else(|| error!(Aborted by rank, "rank {rank} has begun to shrink")));
    let shrunk = Shrink { group, aborts, exclude }.run().inspect(|_| control.forget_failure_causes());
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
    exclude: &'a [usize],
}

impl Shrink<'_> {
    fn run(self) -> Result<Box<dyn Communicator>> {
        let (group, health, rank) = (self.group, &self.group.context.control().health, self.group.rank());
        let mut attempts = Attempts::new(rank, group.size());
        let mut blamed: Vec<_> =
            [health.own_failure(), health.fatal()].iter().flatten().flat_map(|cause| self.blamed_by(cause)).collect();
        let mut connected = Err(error!(Backend, "the ranks cannot connect"));
        loop {
            let (reservation, vote) = (group.context.reserve_context_id(), attempts.number);
            let input = ShrinkInput {
                exclude: self.exclude.to_vec(),
                blamed,
                context_id: reservation.context_id,
                is_ready: connected.is_ok(),
            };
            health.begin_vote(vote, attempts.candidates.clone(), input, group.context.timeout());
            let decision = self.await_decision(vote)?;
            match attempts.conclude(&decision) {
                Next::Connect => drop(connected),
                Next::Keep => return connected,
                Next::GiveUp => {
                    let tries = Attempts::TRIES;
                    return connected.and(Err(error!(Backend, "another rank has failed to connect {tries} times")));
                }
                Next::LeftOut => {
                    return Err(
                        error!(Aborted by rank, "rank {rank} is excluded, or came too late; the others go on without it"),
                    );
                }
                Next::Malformed => return Err(error!(Backend, "the ranks have agreed on a malformed group")),
            }
            let membership = &group.context.control().membership;
            connected = connect_child(
                group,
                reservation,
                (membership.name_after_shrink(vote), membership.generation + 1),
                &decision.members,
                None,
            );
            blamed = connected.as_ref().err().map(|cause| self.blamed_by(cause)).unwrap_or_default();
        }
    }

    /// Returns the ranks whose silence may have caused `error`: the rank at fault and, if it is on another host, all
    /// the others there.
    fn blamed_by(&self, error: &Error) -> Vec<usize> {
        let hosts = &self.group.context.control().hosts;
        let may_be_silent = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost);
        let Some(culprit) = error.peer().filter(|&peer| may_be_silent && peer < hosts.len()) else { return Vec::new() };
        let is_remote = hosts[culprit] != hosts[self.group.rank()];
        (0..hosts.len()).filter(|&peer| peer == culprit || (is_remote && hosts[peer] == hosts[culprit])).collect()
    }

    fn await_decision(&self, vote: u32) -> Result<Decision> {
        let (control, rank, start) = (self.group.context.control(), self.group.rank(), Instant::now());
        let mut last_interrupt_check = start;
        loop {
            if control.aborts() != self.aborts {
                return Err(error!(Aborted by rank, "rank {rank} aborted the communicator"));
            }
            if last_interrupt_check.elapsed() >= Interrupt::POLL_INTERVAL {
                control.node.interrupt.check(rank)?;
                last_interrupt_check = Instant::now();
            }
            let waited = start.elapsed();
            match control.health.outcome(vote) {
                Some(Outcome::Decided(decision)) => return Ok(decision),
                Some(Outcome::NoQuorum { missing }) => {
                    return Err(error!(
                        Timeout by missing,
                        "rank {rank} gave up after {waited:.1?}: it has no word from rank {missing}, which is not \
                         known to be dead, and only a majority may go on without such a rank"
                    ));
                }
                Some(Outcome::CutOff { from }) => {
                    return Err(error!(
                        Timeout by from,
                        "rank {rank} gave up after {waited:.1?}: it is cut off from rank {from}, which most ranks can \
                         still reach, so they go on without rank {rank}"
                    ));
                }
                Some(Outcome::Undecided { leader }) => {
                    return Err(error!(
                        Timeout by leader,
                        "rank {rank} gave up after {waited:.1?}: no agreement under rank {leader}, as happens when \
                         many pairs of ranks cannot reach each other"
                    ));
                }
                None => thread::sleep((waited / 4).clamp(Duration::from_micros(100), Duration::from_millis(10))),
            }
        }
    }
}
