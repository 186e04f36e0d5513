//! How the survivors of a failure agree on who they are. This is pure: the failure machine brings the messages, which it
//! delivers in order and never loses, and the time.
//!
//! It is Paxos with a rotating leader. The leader collects a vote from each rank, proposes those who voted, and decides
//! once a majority has accepted. A later leader must propose again what any voter has accepted, so a leader's death cannot
//! lead to two decisions. A majority is counted among the ranks that are not known to be gone. That is safe because the
//! last [`Record`] of a rank that is gone counts as its vote.

mod attempts;
mod leader;
mod motion;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(crate) use self::attempts::{Attempts, Next};
#[cfg(test)]
pub(crate) use self::leader::is_majority;
pub(crate) use self::motion::{Ballot, Decision, Motion, Record, Report, Vote};

/// Past the deadline, a leader that has not called `shrink` is given this long. With each such stretch twice as many
/// ranks may take over, so that many such leaders cost only a few.
const TAKEOVER_AFTER: Duration = Duration::from_secs(2);
/// How long past the deadline a rank goes on at most. Its own turn to lead comes well before that.
const OVERTIME: Duration = Duration::from_secs(60);

/// How things stand between this rank and another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contact {
    /// No answer is overdue. It has acknowledged all that was sent to it up to the given time.
    Responsive(Option<Duration>),
    Silent,
    /// Its port is closed, by its own end or by a firewall.
    Refusing,
    /// It has been out of reach for the host timeout.
    Expired,
}

impl Contact {
    pub fn is_responsive(self) -> bool {
        matches!(self, Self::Responsive(_))
    }

    pub fn has_answered_since(self, time: Duration) -> bool {
        matches!(self, Self::Responsive(Some(answered)) if answered >= time)
    }
}

/// What this rank can see at one moment.
pub(crate) struct View<'a> {
    pub now: Duration,
    /// How long an answer may take.
    pub patience: Duration,
    /// The ranks that will never send again.
    pub gone: BTreeMap<usize, Record>,
    pub contact: &'a dyn Fn(usize) -> Contact,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Decided(Decision),
    /// No majority was found in time. This rank must take no further part.
    Outnumbered {
        missing: usize,
    },
    /// This rank cannot reach another, and no majority agrees to leave that one out. It must take no further part.
    CutOff {
        from: usize,
    },
    /// No leader has finished by the end of the [`OVERTIME`]. This rank must take no further part.
    Undecided {
        leader: usize,
    },
}

/// What is forgotten when another round begins.
#[derive(Default)]
struct Round {
    /// When the round, or its second phase, began.
    since: Duration,
    /// Whether other ranks are known to be in it too.
    is_shared: bool,
    has_heard_leader: bool,
    /// When each rank was last sent a summons.
    summoned: BTreeMap<usize, Duration>,
    /// What a follower has last told the leader.
    reported: Option<Report>,
    /// What a leader has heard, and when it last had a new voter or a new doubt.
    votes: BTreeMap<usize, Vote>,
    acceptors: BTreeSet<usize>,
    changed_at: Duration,
}

pub(crate) struct Consensus {
    rank: usize,
    /// In rank order.
    candidates: Vec<usize>,
    ballot: Ballot,
    deadline: Duration,
    record: Record,
    round: Round,
    /// As seen by this rank or by any that has sent it a vote.
    gone: BTreeMap<usize, Record>,
    /// The ranks that this one reports on, and since when.
    doubted: BTreeMap<usize, Duration>,
    /// How many leaders this rank has given up for their silence.
    leaders_dropped: u32,
    /// For the caller to send, once it has published the [`record`](Self::record).
    pub outbox: Vec<(usize, Motion)>,
}

impl Consensus {
    /// `candidates` must be the same on all ranks, and include this one.
    pub fn new(rank: usize, candidates: Vec<usize>, ballot: Ballot, now: Duration, timeout: Duration) -> Self {
        let is_wanted = |candidate: &usize| !ballot.exclude.contains(candidate) && !ballot.blamed.contains(candidate);
        let record = Record { round: candidates.iter().position(is_wanted).unwrap_or(0) as u64, accepted: None };
        let (deadline, round) = (now.saturating_add(timeout), Round { since: now, ..Round::default() });
        let (blamed, (gone, doubted, leaders_dropped, outbox)) = (ballot.blamed.clone(), Default::default());
        let mut consensus =
            Self { rank, candidates, ballot, deadline, record, round, gone, doubted, leaders_dropped, outbox };
        consensus.doubt(blamed, now);
        consensus
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    fn is_candidate(&self, rank: usize) -> bool {
        self.candidates.binary_search(&rank).is_ok()
    }

    fn leader_of(&self, round: u64) -> usize {
        self.candidates[(round % self.candidates.len() as u64) as usize]
    }

    fn leader(&self) -> usize {
        self.leader_of(self.record.round)
    }

    fn proposal(&self) -> Option<&Decision> {
        self.record.accepted.as_ref().filter(|(round, _)| *round == self.record.round).map(|(_, decision)| decision)
    }

    fn enter(&mut self, round: u64, now: Duration, is_shared: bool) {
        (self.record.round, self.round) = (round, Round { since: now, is_shared, ..Round::default() });
    }

    fn accept(&mut self, decision: Decision, now: Duration) {
        (self.record.accepted, self.round.since) = (Some((self.record.round, decision)), now);
    }

    /// Returns whether any of them is new.
    fn doubt(&mut self, ranks: impl IntoIterator<Item = usize>, now: Duration) -> bool {
        let before = self.doubted.len();
        for rank in ranks {
            if self.is_candidate(rank) {
                self.doubted.entry(rank).or_insert(now);
            }
        }
        self.doubted.len() > before
    }

    fn note_gone(&mut self, gone: &BTreeMap<usize, Record>, now: Duration) {
        for (&rank, record) in gone {
            if rank != self.rank && self.is_candidate(rank) && !self.gone.contains_key(&rank) {
                self.gone.insert(rank, record.clone());
                // It may have voted in that round, which it could not have done and accepted ours too.
                if record.round > self.record.round {
                    self.enter(record.round, now, true);
                }
            }
        }
    }

    pub fn step(&mut self, view: &View<'_>, inbox: impl IntoIterator<Item = (usize, Motion)>) -> Option<Outcome> {
        for (from, motion) in inbox {
            if self.is_candidate(from) {
                self.hear(from, motion, view.now);
            }
        }
        self.note_gone(&view.gone, view.now);
        self.replace_leader(view);
        let outcome = if self.leader() == self.rank { self.lead(view) } else { self.follow(view) };
        self.doubted.clone().into_keys().for_each(|rank| self.watch(rank, view));
        outcome
    }

    fn hear(&mut self, from: usize, motion: Motion, now: Duration) {
        if motion.round() > self.record.round {
            self.enter(motion.round(), now, true);
        }
        if let Motion::Vote { vote, .. } = &motion {
            self.note_gone(&vote.report.gone, now);
        }
        if motion.round() < self.record.round {
            if !self.round.summoned.contains_key(&from) {
                self.summon(from, now);
            }
            return;
        }
        self.round.is_shared = true;
        self.round.has_heard_leader |= from == self.leader();
        match motion {
            Motion::Summon { doubted, .. } => drop(self.doubt(doubted, now)),
            Motion::Vote { vote, .. } => {
                if self.round.votes.insert(from, vote).is_none() {
                    self.round.changed_at = now;
                }
            }
            Motion::Propose { decision, .. } if self.proposal().is_none() && from == self.leader() => {
                self.accept(decision, now);
                self.outbox.push((from, Motion::Accept { round: self.record.round }));
            }
            Motion::Propose { .. } => {}
            Motion::Accept { .. } => drop(self.round.acceptors.insert(from)),
        }
    }

    fn summon(&mut self, rank: usize, now: Duration) {
        let doubted = self.doubted.keys().copied().filter(|_| self.leader() == self.rank).collect();
        self.outbox.push((rank, Motion::Summon { round: self.record.round, doubted }));
        self.round.summoned.insert(rank, now);
    }

    /// Keeps a summons on its way to a rank, since only an overdue answer shows that it is silent.
    fn watch(&mut self, rank: usize, view: &View<'_>) {
        let is_due = |&at: &Duration| view.now >= at + view.patience && (view.contact)(rank).has_answered_since(at);
        if rank != self.rank && !self.gone.contains_key(&rank) && self.round.summoned.get(&rank).is_none_or(is_due) {
            self.summon(rank, view.now);
        }
    }

    /// The later rounds whose leaders are worth following, up to this rank's own.
    fn successors(&self, view: &View<'_>) -> Vec<u64> {
        let mut rounds = Vec::new();
        for round in (1..=self.candidates.len() as u64).map(|step| self.record.round.saturating_add(step)) {
            let leader = self.leader_of(round);
            let is_out = self.gone.contains_key(&leader) || self.ballot.exclude.contains(&leader);
            rounds
                .extend((leader == self.rank || (!is_out && (view.contact)(leader).is_responsive())).then_some(round));
            if leader == self.rank {
                break;
            }
        }
        rounds
    }

    fn replace_leader(&mut self, view: &View<'_>) {
        let (leader, now, doubling) = (self.leader(), view.now, 1 << self.leaders_dropped.min(5));
        if leader == self.rank {
            return;
        }
        let successors = self.successors(view);
        // Ranks that cannot reach each other's leaders would otherwise leave no round the time to finish.
        // Past the deadline that is time enough for a leader to find that it is cut off, and to make way.
        let is_overtime = self.round.is_shared && self.round.since >= self.deadline;
        let allowance =
            if is_overtime { leader::longest_phase(view.patience) } else { view.patience * doubling.min(8) };
        let has_had_time = !self.round.is_shared || now >= self.round.since + allowance;
        let is_silent = !(view.contact)(leader).is_responsive() && has_had_time;
        if let Some(&next) = successors.first().filter(|_| is_silent || self.gone.contains_key(&leader)) {
            self.leaders_dropped += u32::from(is_silent);
            self.enter(next, now, false);
            // Trying several at once gets past a whole silent host in a few steps.
            for &round in successors.iter().take(2 * doubling as usize).filter(|_| is_silent) {
                self.watch(self.leader_of(round), view);
            }
            return;
        }
        let may_be_leading = self.round.has_heard_leader || !(view.contact)(leader).is_responsive();
        let grace = if may_be_leading { leader::longest_phase(view.patience) } else { Duration::ZERO };
        let overdue = now.saturating_sub(self.deadline.max(self.round.since).saturating_add(grace));
        let stretches = (overdue.as_millis() / TAKEOVER_AFTER.as_millis()).min(30);
        if let Some(&own) = successors.last().filter(|_| successors.len() < 1 << stretches) {
            self.enter(own, now, false);
        }
    }

    fn vote(&self, view: &View<'_>) -> Vote {
        let mut report = Report { gone: self.gone.clone(), ..Report::default() };
        for &rank in self.candidates.iter().filter(|&&rank| rank != self.rank && !self.gone.contains_key(&rank)) {
            match ((view.contact)(rank), self.doubted.get(&rank)) {
                (Contact::Refusing | Contact::Expired, _) => {
                    report.lost.insert(rank);
                    report.unheard.insert(rank);
                }
                (Contact::Silent, Some(_)) => drop(report.unheard.insert(rank)),
                (contact, Some(&since)) if contact.has_answered_since(since) => drop(report.heard.insert(rank)),
                _ => {}
            }
        }
        Vote { ballot: self.ballot.clone(), report, accepted: self.record.accepted.clone() }
    }

    fn follow(&mut self, view: &View<'_>) -> Option<Outcome> {
        let (leader, vote) = (self.leader(), self.vote(view));
        if self.round.reported.as_ref() != Some(&vote.report) {
            self.round.reported = Some(vote.report.clone());
            self.round.summoned.entry(leader).or_insert(view.now);
            self.outbox.push((leader, Motion::Vote { round: self.record.round, vote }));
        }
        self.watch(leader, view);
        (view.now >= self.deadline.saturating_add(OVERTIME)).then_some(Outcome::Undecided { leader })
    }
}
