//! One process: its machine, what its control thread does, and a program that shrinks once. In a job that has
//! grown, the program first links up and votes on keeping the job.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::network::{Input, Network};
use super::{HOST_TIMEOUT, TIMEOUT};
use crate::group::consensus::{Attempts, Decision, Next, Outcome, ShrinkInput};
use crate::group::failure::{Action, Awaited, LinkUpdate, Machine, Member, Members, Message, Payload};
use crate::types::error::{Error, error};

/// How a rank's `shrink` has ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The rank goes on in a new group, after this many votes and with these members.
    GoesOn(u32, Vec<usize>),
    LeftOut,
    GaveUp(Option<Outcome>),
    /// The rank has not kept the grown job, and so has nothing to shrink.
    NotGrown,
}

enum Step {
    /// The grown job connects, until `deadline`.
    Linking {
        deadline: Duration,
    },
    Confirming,
    /// The program is in a call that waits for `peer` until `deadline`.
    Calling {
        peer: usize,
        deadline: Duration,
        has_asked: bool,
    },
    Voting {
        context_id: u64,
    },
    Connecting {
        context_id: u64,
        deadline: Duration,
    },
    /// The `shrink` is over, and the program drops the old communicator at `drop_at`.
    Done {
        drop_at: Duration,
    },
    Idle,
}

pub struct Rank {
    rank: usize,
    machine: Machine,
    /// The link that is read, from each node.
    incoming: BTreeMap<usize, usize>,
    /// The context id and the sending node of each step of an exchange that has arrived.
    exchanged: BTreeSet<(u64, usize)>,
    step: Step,
    attempts: Attempts,
    first_vote: u32,
    /// The call that the program makes once it has kept a grown job.
    first_call: Option<Step>,
    /// Whether the rank has kept the grown job. It is `None` if the rank cannot tell what the others did.
    pub has_grown: Option<bool>,
    /// The context id of the group that the last decision made, and whether that has connected.
    child: Option<(u64, bool)>,
    /// The candidates of each vote, and what was decided.
    pub decisions: Vec<(Vec<usize>, Decision)>,
    pub ending: Option<Ending>,
    pub has_called: bool,
    pub due: Option<Duration>,
}

const JOB: u64 = 0;

impl Rank {
    pub fn new(rank: usize, size: usize) -> Self {
        let mut machine = Machine::new(rank, size, HOST_TIMEOUT);
        assert_eq!(machine.reserve(), JOB);
        let members = (0..size).map(|node| Member { node, context_id: JOB }).collect();
        machine.join(Arc::new(Members::new(members)), rank, Arc::default());
        let (incoming, exchanged, child, decisions, ending, has_called) = Default::default();
        let (step, attempts, due) = (Step::Idle, Attempts::new(rank, size), Some(Duration::ZERO));
        let (first_vote, first_call, has_grown) = Default::default();
        Self {
            rank,
            machine,
            incoming,
            exchanged,
            step,
            attempts,
            first_vote,
            first_call,
            has_grown,
            child,
            decisions,
            ending,
            has_called,
            due,
        }
    }

    pub fn call(&mut self, peer: usize, deadline: Duration) {
        (self.step, self.has_called) = (Step::Calling { peer, deadline, has_asked: false }, true);
    }

    /// Makes the job one that has just been formed by `grow`.
    pub fn grow_first(&mut self) {
        for node in self.attempts.candidates.clone().into_iter().filter(|&node| node != self.rank) {
            let exchange = Payload::Exchange { serial: 0, items: Vec::new() };
            self.machine.write(JOB, Member { node, context_id: JOB }, Message::Payload(exchange));
        }
        self.first_call = Some(std::mem::replace(&mut self.step, Step::Linking { deadline: TIMEOUT }));
        self.first_vote = 1;
    }

    /// Drops all its communicators and says goodbye, in its next run.
    pub fn exit(&mut self, now: Duration) {
        self.machine.advance(now);
        [Some(JOB), self.child.map(|child| child.0)]
            .into_iter()
            .flatten()
            .for_each(|context_id| self.leave(context_id));
        self.machine.tick();
        self.machine.say_goodbye();
        self.step = Step::Idle;
    }

    /// A rank that `is_dying` carries out only some of its actions.
    pub fn run(&mut self, network: &mut Network, is_dying: bool) {
        self.machine.advance(network.now);
        for input in std::mem::take(&mut network.inputs[self.rank]) {
            match input {
                Input::Connect { from, link, header } if self.machine.accept_link(from, header) => {
                    self.incoming.insert(from, link);
                    network.answer(link, LinkUpdate::Accepted);
                }
                Input::Connect { link, .. } => network.answer(link, LinkUpdate::Reset),
                Input::Frame { from, link, .. } | Input::Fin { from, link }
                    if self.incoming.get(&from) != Some(&link) => {}
                Input::Frame { from, frame, .. } => self.machine.receive(from, frame),
                Input::Fin { from, .. } => self.machine.hang_up(from),
                Input::LinkUpdate { to, serial, update } => self.machine.update_link(to, serial, update),
            }
        }
        let mut budget = if is_dying { network.rng.below(30) } else { usize::MAX };
        loop {
            self.machine.tick();
            for action in std::mem::take(&mut self.machine.actions).into_iter().take(budget) {
                budget -= 1;
                match action {
                    Action::Dial { node, header } => network.dial(self.rank, node, header),
                    Action::Write { node, frame } => network.write(self.rank, node, frame),
                    Action::Close { node } => network.abort(self.rank, node),
                    Action::Deliver { from, context_id, .. } => drop(self.exchanged.insert((context_id, from.node))),
                    _ => {}
                }
            }
            if budget == 0 || !self.take_step(network) {
                break;
            }
        }
        let own_due = match self.step {
            Step::Calling { deadline, has_asked: false, .. } => Some(deadline.saturating_sub(TIMEOUT / 2)),
            Step::Calling { deadline, .. }
            | Step::Linking { deadline }
            | Step::Connecting { deadline, .. }
            | Step::Done { drop_at: deadline } => Some(deadline),
            Step::Confirming | Step::Voting { .. } | Step::Idle => None,
        };
        self.due = self.machine.due().into_iter().chain(own_due).min();
    }

    /// Returns whether the program has done anything.
    fn take_step(&mut self, network: &mut Network) -> bool {
        let now = network.now;
        match self.step {
            Step::Linking { deadline } => match self.first_missing(JOB) {
                None => {
                    let input = ShrinkInput { is_ready: true, ..ShrinkInput::default() };
                    self.machine.begin_vote(JOB, 0, self.attempts.candidates.clone(), input, TIMEOUT);
                    self.step = Step::Confirming;
                }
                Some(peer) => {
                    let Some(error) = self.failure(JOB, (peer, peer), now >= deadline) else { return false };
                    self.machine.fail(JOB, error, 1);
                    self.end_growth(Some(false), now);
                }
            },
            Step::Confirming => match self.machine.outcome(JOB, 0) {
                None => return false,
                Some(Outcome::Decided(decision)) if !decision.members.is_empty() => {
                    self.end_growth(Some(decision.is_settled), now)
                }
                Some(_) => self.end_growth(None, now),
            },
            Step::Calling { peer, deadline, has_asked: false } if now + TIMEOUT / 2 >= deadline => {
                self.machine.ping(peer);
                self.step = Step::Calling { peer, deadline, has_asked: true };
            }
            Step::Calling { peer, deadline, .. } => {
                let Some(error) = self.failure(JOB, (peer, peer), now >= deadline) else { return false };
                self.machine.fail(JOB, error.clone(), 1);
                self.vote(error.peer());
            }
            Step::Voting { context_id } => {
                let Some(outcome) = self.machine.outcome(JOB, self.first_vote + self.attempts.number) else {
                    return false;
                };
                self.conclude(outcome, context_id, network);
            }
            Step::Connecting { context_id, deadline } => {
                let members = &self.attempts.candidates;
                let Some(peer) = self.first_missing(context_id) else {
                    self.child = Some((context_id, true));
                    self.vote(None);
                    return true;
                };
                let Some(error) = self.failure(context_id, (peer, members[peer]), now >= deadline) else {
                    return false;
                };
                let culprit = error.peer().map(|peer| members[peer]);
                self.machine.fail(context_id, error, 1);
                self.drop_child();
                self.vote(culprit);
            }
            Step::Done { drop_at } if now >= drop_at => {
                self.leave(JOB);
                self.machine.forget(JOB);
                self.step = Step::Idle;
            }
            Step::Done { .. } | Step::Idle => return false,
        }
        true
    }

    /// A rank of a group that is connecting, from which this one has not heard or to which it has no link.
    fn first_missing(&self, context_id: u64) -> Option<usize> {
        let is_missing = |&node: &usize| node != self.rank && !self.exchanged.contains(&(context_id, node));
        self.attempts.candidates.iter().position(is_missing).or_else(|| self.machine.first_unlinked(context_id))
    }

    fn end_growth(&mut self, has_grown: Option<bool>, now: Duration) {
        self.has_grown = has_grown;
        match self.first_call.take().filter(|_| has_grown == Some(true)) {
            Some(call) => self.step = call,
            None => {
                self.exit(now);
                self.ending = Some(Ending::NotGrown);
            }
        }
    }

    fn failure(&self, context_id: u64, (peer, node): (usize, usize), is_late: bool) -> Option<Error> {
        let obstacle = self.machine.group(context_id)?.obstacle(Awaited::Rank(peer), Some(1), |_, _| None);
        obstacle.or_else(|| is_late.then(|| error!(Timeout by peer, "node {node} does not answer")))
    }

    fn vote(&mut self, blamed: Option<usize>) {
        let (context_id, is_ready) = (self.machine.reserve(), self.child.is_some_and(|child| child.1));
        let input = ShrinkInput { exclude: Vec::new(), blamed: blamed.into_iter().collect(), context_id, is_ready };
        self.machine.begin_vote(
            JOB,
            self.first_vote + self.attempts.number,
            self.attempts.candidates.clone(),
            input,
            TIMEOUT,
        );
        self.step = Step::Voting { context_id };
    }

    fn conclude(&mut self, outcome: Outcome, context_id: u64, network: &mut Network) {
        let Outcome::Decided(decision) = outcome else {
            return self.end(Ending::GaveUp(Some(outcome)), context_id, network);
        };
        self.decisions.push((self.attempts.candidates.clone(), decision.clone()));
        match self.attempts.conclude(&decision) {
            Next::Connect => self.connect(&decision, context_id, network.now),
            Next::Keep => {
                self.end(Ending::GoesOn(self.attempts.number, self.attempts.candidates.clone()), context_id, network)
            }
            Next::GiveUp => self.end(Ending::GaveUp(None), context_id, network),
            Next::LeftOut => self.end(Ending::LeftOut, context_id, network),
            Next::Malformed => panic!("rank {} was given {decision:?}", self.rank),
        }
    }

    fn connect(&mut self, decision: &Decision, context_id: u64, now: Duration) {
        self.drop_child();
        let members: Vec<_> = decision.members.iter().map(|&(node, context_id)| Member { node, context_id }).collect();
        let own = members.iter().position(|&member| member == Member { node: self.rank, context_id }).unwrap();
        self.machine.join(Arc::new(Members::new(members.clone())), own, Arc::default());
        for member in members.into_iter().filter(|member| member.node != self.rank) {
            self.machine.write(
                context_id,
                member,
                Message::Payload(Payload::Exchange { serial: 0, items: Vec::new() }),
            );
        }
        (self.child, self.step) = (Some((context_id, false)), Step::Connecting { context_id, deadline: now + TIMEOUT });
    }

    fn end(&mut self, ending: Ending, unused_context_id: u64, network: &mut Network) {
        self.machine.release(unused_context_id);
        if matches!(ending, Ending::GoesOn(..)) {
            assert_eq!(self.child.map(|child| child.1), Some(true), "rank {} goes on unconnected", self.rank);
        } else {
            self.drop_child();
            self.leave(JOB);
        }
        (self.ending, self.step) = (Some(ending), Step::Done { drop_at: network.now + network.rng.delay(TIMEOUT) });
    }

    fn leave(&mut self, context_id: u64) {
        self.machine.group_mut(context_id).into_iter().for_each(|group| group.leave(Vec::new()));
    }

    fn drop_child(&mut self) {
        if let Some((context_id, _)) = self.child.take() {
            self.leave(context_id);
            self.machine.forget(context_id);
        }
    }
}
