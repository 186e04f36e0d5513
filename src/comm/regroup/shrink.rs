//! The calling thread's part of a `shrink`: it starts each vote, waits for the outcome, and connects the group that was
//! decided. [`Attempts`] says what follows each vote.

use super::connect_child;
use super::vote::await_decision;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::group::consensus::{Attempts, Next, ShrinkInput};
use crate::types::error::{Error, ErrorKind, Result, error, require};

pub(crate) fn shrink<C: Communicator + ?Sized>(parent: &mut C, exclude: &[usize]) -> Result<Box<dyn Communicator>> {
    let (size, aborts) = (parent.size(), parent.group().context.control().aborts());
    parent.group().context.check_process()?;
    for &rank in exclude {
        require!(rank < size, "shrink: exclude has rank {rank}; expected ranks below {size}");
    }
    parent.group().context.control().begin_shrinking()?;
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
        // The others must not wait for this rank, and one of them may need the master port to grow.
        control.leave();
        group.connector().close_wait_list();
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
        let (mut attempts, membership) = (Attempts::new(rank, group.size()), &group.context.control().membership);
        let mut blamed: Vec<_> =
            [health.own_failure(), health.fatal()].iter().flatten().flat_map(|cause| self.blamed_by(cause)).collect();
        let mut connected = Err(error!(Backend, "the ranks cannot connect"));
        loop {
            let (reservation, vote) = (group.context.reserve_context_id(), membership.first_vote + attempts.number);
            let input = ShrinkInput {
                exclude: self.exclude.to_vec(),
                blamed,
                context_id: reservation.context_id,
                is_ready: connected.is_ok(),
            };
            health.begin_vote(vote, attempts.candidates.clone(), input, group.context.timeout());
            let decision = await_decision(group, vote, || group.context.control().aborts() != self.aborts)?;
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
            connected = connect_child(
                group,
                reservation,
                (membership.name_after_shrink(vote - membership.first_vote), membership.generation + 1),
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
}
