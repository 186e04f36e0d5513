//! The calling thread's part in a vote, which the control thread carries out.

use std::thread;
use std::time::{Duration, Instant};

use crate::bootstrap::config::Interrupt;
use crate::comm::group::Group;
use crate::group::consensus::{Decision, Outcome, ShrinkInput};
use crate::types::error::{Result, error};

/// Has the ranks of a grown job agree on whether all of them have connected, and so keep it. A rank that has not
/// connected leaves instead of voting. After an error, this rank does not know what the others have agreed.
pub(crate) fn confirm_growth(group: &Group, is_aborted: impl Fn() -> bool) -> Result<bool> {
    let (context, input) = (&group.context, ShrinkInput { is_ready: true, ..ShrinkInput::default() });
    context.control().health.begin_vote(0, (0..group.size()).collect(), input, context.timeout());
    let (decision, rank) = (await_decision(group, 0, is_aborted)?, group.rank());
    match decision.members.is_empty() {
        true => Err(error!(Aborted by rank, "rank {rank} came too late; the others go on without it")),
        false => Ok(decision.is_settled),
    }
}

pub(super) fn await_decision(group: &Group, vote: u32, is_aborted: impl Fn() -> bool) -> Result<Decision> {
    let (control, rank, start) = (group.context.control(), group.rank(), Instant::now());
    let mut last_interrupt_check = start;
    loop {
        if is_aborted() {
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
