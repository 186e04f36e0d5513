//! How the survivors of a failure agree on who they are. This is pure: `shrink` brings the messages and the time.
//!
//! It is Paxos with a rotating leader. The leader collects a ballot from each rank, proposes those who voted, and
//! commits once they have all accepted. A later leader must propose again what any voter has accepted, so a leader's
//! death cannot lead to two decisions. A majority is counted among the ranks that are not known to be gone.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Past the deadline, a leader waits this long for answers, and its successor twice as long for the leader. With
/// each such stretch twice as many ranks may take over, so that a whole silent host costs only a few.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long past the deadline a rank goes on following others. Its own turn to lead comes well before that.
const OVERTIME: Duration = Duration::from_secs(60);
const FIRST_REPEAT_AFTER: Duration = Duration::from_millis(20);

/// What one rank brings to the vote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ballot {
    pub exclude: Vec<usize>,
    /// Where this rank would sit in the new group.
    pub seat: u64,
    /// Whether it has connected the group that the last decision made.
    pub is_ready: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// Ranks and their seats, in rank order.
    pub members: Vec<(usize, u64)>,
    /// Every candidate is still here and is ready, so the last decision stands.
    pub is_settled: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Motion {
    /// Asks for a vote in this round, to be sent to its leader.
    Summon {
        round: u64,
    },
    Vote {
        round: u64,
        ballot: Ballot,
        accepted: Option<(u64, Decision)>,
    },
    Propose {
        round: u64,
        decision: Decision,
    },
    Accept {
        round: u64,
    },
    Commit(Decision),
}

impl Motion {
    pub fn is_decision(&self) -> bool {
        matches!(self, Self::Commit(_))
    }

    /// A sender's motion outdates its earlier ones of the same kind.
    pub fn kind(&self) -> u8 {
        match self {
            Self::Commit(_) => 0,
            Self::Summon { .. } => 1,
            Self::Vote { .. } => 2,
            Self::Propose { .. } => 3,
            Self::Accept { .. } => 4,
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Outcome {
    Decided(Decision),
    /// No majority was found in time. This rank must take no further part.
    Abandoned {
        missing: usize,
    },
}

pub(crate) struct Consensus {
    rank: usize,
    /// In rank order.
    candidates: Vec<usize>,
    ballot: Ballot,
    deadline: Duration,
    round: u64,
    accepted: Option<(u64, Decision)>,
    /// When the round, or its second phase, began.
    since: Duration,
    repeat_at: Duration,
    /// What a leader has heard in this round.
    ballots: BTreeMap<usize, (Ballot, Option<(u64, Decision)>)>,
    acceptors: BTreeSet<usize>,
    /// For the caller to send.
    pub outbox: Vec<(usize, Motion)>,
}

impl Consensus {
    /// Times count from now. `candidates` must be the same on all ranks, and include this one.
    pub fn new(rank: usize, candidates: Vec<usize>, ballot: Ballot, deadline: Duration) -> Self {
        let is_wanted = |candidate: &usize| !ballot.exclude.contains(candidate);
        let round = candidates.iter().position(is_wanted).unwrap_or(0) as u64;
        let (accepted, since, repeat_at, ballots, acceptors, outbox) = Default::default();
        Self { rank, candidates, ballot, deadline, round, accepted, since, repeat_at, ballots, acceptors, outbox }
    }

    fn leader_of(&self, round: u64) -> usize {
        self.candidates[(round % self.candidates.len() as u64) as usize]
    }

    /// The rank that this one is waiting for, unless it leads.
    pub fn leader(&self) -> usize {
        self.leader_of(self.round)
    }

    fn proposal(&self) -> Option<&Decision> {
        self.accepted.as_ref().filter(|(round, _)| *round == self.round).map(|(_, decision)| decision)
    }

    fn enter(&mut self, round: u64, now: Duration) {
        (self.round, self.since, self.repeat_at) = (round, now, now);
        self.ballots.clear();
        self.acceptors.clear();
    }

    fn accept(&mut self, decision: Decision, now: Duration) {
        if self.proposal().is_none() {
            (self.accepted, self.since) = (Some((self.round, decision)), now);
        }
        self.repeat_at = now;
    }

    /// `gone` holds the ranks that will never send again. It must have been read before `inbox` was.
    pub fn step(&mut self, now: Duration, gone: &BTreeSet<usize>, inbox: Vec<(usize, Motion)>) -> Option<Outcome> {
        for (from, motion) in inbox {
            if let Motion::Commit(decision) = motion {
                return Some(Outcome::Decided(decision));
            }
            if self.candidates.contains(&from) {
                self.hear(from, motion, now);
            }
        }
        self.replace_leader(now, gone);
        let outcome = if self.leader() == self.rank { self.lead(now, gone) } else { self.follow(now) };
        if now >= self.repeat_at {
            self.repeat_at = now + (now - self.since).max(FIRST_REPEAT_AFTER);
        }
        outcome
    }

    fn hear(&mut self, from: usize, motion: Motion, now: Duration) {
        use Motion::*;
        let (Summon { round } | Vote { round, .. } | Propose { round, .. } | Accept { round }) = motion else { return };
        if round < self.round {
            return self.outbox.push((from, Summon { round: self.round }));
        }
        if round > self.round {
            self.enter(round, now);
        }
        match motion {
            Vote { ballot, accepted, .. } => drop(self.ballots.insert(from, (ballot, accepted))),
            Propose { decision, .. } => self.accept(decision, now),
            Accept { .. } => drop(self.acceptors.insert(from)),
            Summon { .. } | Commit(_) => {}
        }
    }

    fn replace_leader(&mut self, now: Duration, gone: &BTreeSet<usize>) {
        let may_lead = |rank| rank == self.rank || !(gone.contains(&rank) || self.ballot.exclude.contains(&rank));
        let later = (1..=self.candidates.len() as u64).map(|step| self.round.saturating_add(step));
        let mut successors = later.filter(|&round| may_lead(self.leader_of(round)));
        let next = match self.leader() {
            leader if leader == self.rank => None,
            leader if gone.contains(&leader) => successors.next(),
            _ => {
                let overdue = now.saturating_sub(self.deadline.max(self.since));
                let stretches = (overdue.as_millis() / (2 * PATIENCE).as_millis()).min(30);
                successors.take((1 << stretches) - 1).find(|&round| self.leader_of(round) == self.rank)
            }
        };
        next.into_iter().for_each(|round| self.enter(round, now));
    }

    fn follow(&mut self, now: Duration) -> Option<Outcome> {
        if now >= self.repeat_at {
            let (round, ballot, accepted) = (self.round, self.ballot.clone(), self.accepted.clone());
            let has_accepted = self.proposal().is_some();
            let motion = if has_accepted { Motion::Accept { round } } else { Motion::Vote { round, ballot, accepted } };
            self.outbox.push((self.leader(), motion));
        }
        (now >= self.deadline.saturating_add(OVERTIME)).then(|| Outcome::Abandoned { missing: self.leader() })
    }

    fn lead(&mut self, now: Duration, gone: &BTreeSet<usize>) -> Option<Outcome> {
        self.ballots.entry(self.rank).or_insert_with(|| (self.ballot.clone(), self.accepted.clone()));
        self.acceptors.insert(self.rank);
        let (round, proposal) = (self.round, self.proposal().cloned());
        let present = self.candidates.iter().copied().filter(|rank| !gone.contains(rank));
        let has_answered = |rank: &usize| {
            if proposal.is_some() { self.acceptors.contains(rank) } else { self.ballots.contains_key(rank) }
        };
        let (answered, missing): (Vec<_>, Vec<_>) = present.partition(has_answered);
        let is_majority = (answered.len(), missing.first()) > (missing.len(), answered.first());

        let excluded: BTreeSet<_> = self.ballots.values().flat_map(|(ballot, _)| ballot.exclude.clone()).collect();
        let is_awaited =
            |rank: &usize| if proposal.is_some() { self.ballots.contains_key(rank) } else { !excluded.contains(rank) };
        let is_late = now >= self.deadline.max(self.since + PATIENCE);
        if !is_majority && is_late {
            return Some(Outcome::Abandoned { missing: missing[0] });
        }
        if !is_majority || (missing.iter().any(is_awaited) && !is_late) {
            if now >= self.repeat_at {
                let motion = proposal.map_or(Motion::Summon { round }, |decision| Motion::Propose { round, decision });
                self.outbox.extend(missing.into_iter().map(|rank| (rank, motion.clone())));
            }
            return None;
        }
        let Some(decision) = proposal else {
            self.accept(self.draft(answered, &excluded), now);
            return self.lead(now, gone);
        };
        let others = answered.into_iter().chain(missing).filter(|&rank| rank != self.rank);
        self.outbox.extend(others.map(|rank| (rank, Motion::Commit(decision.clone()))));
        Some(Outcome::Decided(decision))
    }

    fn draft(&self, voters: Vec<usize>, excluded: &BTreeSet<usize>) -> Decision {
        let accepted = self.ballots.values().filter_map(|(_, accepted)| accepted.as_ref());
        if let Some((_, decision)) = accepted.max_by_key(|(round, _)| *round) {
            return decision.clone();
        }
        let kept = voters.into_iter().filter(|rank| !excluded.contains(rank));
        let members: Vec<_> = kept.map(|rank| (rank, self.ballots[&rank].0.seat)).collect();
        let is_whole = members.len() == self.candidates.len();
        Decision { members, is_settled: is_whole && self.ballots.values().all(|(ballot, _)| ballot.is_ready) }
    }
}
