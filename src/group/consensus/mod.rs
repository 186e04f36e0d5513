//! How the survivors of a failure agree on who they are. This module has no sockets and no clock. The failure machine
//! supplies the time and the messages, which it delivers in order and never loses.
//!
//! A *vote* is one instance of Paxos with a rotating leader, and [`Consensus`] is one rank's part in it. A `shrink`
//! takes several votes, which [`Attempts`] counts.
//!
//! The leader collects a [`Promise`] from each rank, proposes the ranks that sent one, and decides once a majority has
//! accepted. A later leader must propose again what any of those ranks has accepted, so a leader's death cannot lead to
//! two decisions. A majority is counted among the ranks that are not known to be gone. That is safe because the last
//! [`AcceptorState`] of a rank that is gone counts as its promise.

mod attempts;
mod leader;
mod message;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub(crate) use self::attempts::{Attempts, Next};
#[cfg(test)]
pub(crate) use self::leader::is_majority;
pub(crate) use self::message::{AcceptorState, Decision, PaxosMessage, Promise, Reachability, ShrinkInput};

/// Past the deadline, a leader that has not called `shrink` is given this long. With each such interval twice as many
/// ranks may take over, so that many such leaders in a row cost only a few intervals.
const TAKEOVER_AFTER: Duration = Duration::from_secs(2);
/// How long past the deadline a rank goes on at most. Its own turn to lead comes well before that.
const LONGEST_OVERRUN: Duration = Duration::from_secs(60);

/// Whether another rank answers this one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contact {
    /// No answer is overdue. The rank has acknowledged all that was sent to it up to the given time.
    Responsive(Option<Duration>),
    /// An answer is overdue, or the rank's host does not answer.
    Silent,
    /// The rank's port is closed, because its process has ended or by a firewall.
    Refusing,
    /// The rank is gone, or has been out of reach for the host timeout.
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
    pub reply_timeout: Duration,
    /// The ranks that will never send again, each with its last known state.
    pub gone: BTreeMap<usize, AcceptorState>,
    pub contact: &'a dyn Fn(usize) -> Contact,
}

/// How a vote has ended for this rank.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Decided(Decision),
    /// No majority was found in time. This rank must take no further part.
    NoQuorum {
        missing: usize,
    },
    /// This rank cannot reach another, and no majority agrees to leave that one out. It must take no further part.
    CutOff {
        from: usize,
    },
    /// No leader has finished within [`LONGEST_OVERRUN`] of the deadline. This rank must take no further part.
    Undecided {
        leader: usize,
    },
}

/// The state of the current round, which is reset when another round begins.
#[derive(Default)]
struct Round {
    /// When the round, or its second phase, began.
    since: Duration,
    /// Whether other ranks are known to be in this round too.
    is_shared: bool,
    has_heard_leader: bool,
    /// When each rank was last sent a `Prepare`.
    prepared: BTreeMap<usize, Duration>,
    /// What a follower has last told the leader.
    reported: Option<Reachability>,
    /// The promises that this rank has collected as the leader, by sender.
    promises: BTreeMap<usize, Promise>,
    /// The followers that have accepted this rank's proposal.
    acceptors: BTreeSet<usize>,
    /// When the leader last had a promise from a new rank, or a new rank to suspect.
    changed_at: Duration,
}

/// One rank's part in one vote, as a follower and perhaps as the leader.
pub(crate) struct Consensus {
    rank: usize,
    /// The ranks that take part, in rank order.
    candidates: Vec<usize>,
    input: ShrinkInput,
    deadline: Duration,
    state: AcceptorState,
    round: Round,
    /// The ranks that are gone, as seen by this rank or by any that has sent it a promise.
    gone: BTreeMap<usize, AcceptorState>,
    /// The ranks whose reachability this one reports, and since when each has been suspected.
    suspected: BTreeMap<usize, Duration>,
    /// How many leaders this rank has given up for their silence.
    leaders_dropped: u32,
    /// Messages and their destination ranks. The caller sends them once it has published the [`state`](Self::state).
    pub outbox: Vec<(usize, PaxosMessage)>,
}

impl Consensus {
    /// `candidates` must be the same on all ranks, and include this one.
    pub fn new(rank: usize, candidates: Vec<usize>, input: ShrinkInput, now: Duration, timeout: Duration) -> Self {
        let is_wanted = |candidate: &usize| !input.exclude.contains(candidate) && !input.blamed.contains(candidate);
        let state = AcceptorState { round: candidates.iter().position(is_wanted).unwrap_or(0) as u64, accepted: None };
        let (deadline, round) = (now.saturating_add(timeout), Round { since: now, ..Round::default() });
        let (blamed, (gone, suspected, leaders_dropped, outbox)) = (input.blamed.clone(), Default::default());
        let mut consensus =
            Self { rank, candidates, input, deadline, state, round, gone, suspected, leaders_dropped, outbox };
        consensus.suspect(blamed, now);
        consensus
    }

    pub fn state(&self) -> &AcceptorState {
        &self.state
    }

    fn is_candidate(&self, rank: usize) -> bool {
        self.candidates.binary_search(&rank).is_ok()
    }

    fn leader_of(&self, round: u64) -> usize {
        self.candidates[(round % self.candidates.len() as u64) as usize]
    }

    fn leader(&self) -> usize {
        self.leader_of(self.state.round)
    }

    /// Returns the decision that this rank has accepted in the current round, if any.
    fn proposal(&self) -> Option<&Decision> {
        self.state.accepted.as_ref().filter(|(round, _)| *round == self.state.round).map(|(_, decision)| decision)
    }

    /// Moves on to a later round.
    fn enter(&mut self, round: u64, now: Duration, is_shared: bool) {
        (self.state.round, self.round) = (round, Round { since: now, is_shared, ..Round::default() });
    }

    fn accept(&mut self, decision: Decision, now: Duration) {
        (self.state.accepted, self.round.since) = (Some((self.state.round, decision)), now);
    }

    /// Marks `ranks` as suspected, and returns whether any of them is newly so.
    fn suspect(&mut self, ranks: impl IntoIterator<Item = usize>, now: Duration) -> bool {
        let before = self.suspected.len();
        for rank in ranks {
            if self.is_candidate(rank) {
                self.suspected.entry(rank).or_insert(now);
            }
        }
        self.suspected.len() > before
    }

    fn note_gone(&mut self, gone: &BTreeMap<usize, AcceptorState>, now: Duration) {
        for (&rank, state) in gone {
            if rank != self.rank && self.is_candidate(rank) && !self.gone.contains_key(&rank) {
                self.gone.insert(rank, state.clone());
                // The rank that is gone may have made a promise in that later round, and could then not have accepted a
                // proposal in ours.
                if state.round > self.state.round {
                    self.enter(state.round, now, true);
                }
            }
        }
    }

    /// Handles the messages in `inbox` and the passing of time. Returns the outcome once the vote is over for this
    /// rank.
    pub fn step(&mut self, view: &View<'_>, inbox: impl IntoIterator<Item = (usize, PaxosMessage)>) -> Option<Outcome> {
        for (from, message) in inbox {
            if self.is_candidate(from) {
                self.receive(from, message, view.now);
            }
        }
        self.note_gone(&view.gone, view.now);
        self.replace_leader(view);
        let outcome = if self.leader() == self.rank { self.lead(view) } else { self.follow(view) };
        self.suspected.clone().into_keys().for_each(|rank| self.probe(rank, view));
        outcome
    }

    fn receive(&mut self, from: usize, message: PaxosMessage, now: Duration) {
        if message.round() > self.state.round {
            self.enter(message.round(), now, true);
        }
        if let PaxosMessage::Promise { promise, .. } = &message {
            self.note_gone(&promise.reachability.gone, now);
        }
        if message.round() < self.state.round {
            if !self.round.prepared.contains_key(&from) {
                self.prepare(from, now);
            }
            return;
        }
        self.round.is_shared = true;
        self.round.has_heard_leader |= from == self.leader();
        match message {
            PaxosMessage::Prepare { suspected, .. } => drop(self.suspect(suspected, now)),
            PaxosMessage::Promise { promise, .. } => {
                if self.round.promises.insert(from, promise).is_none() {
                    self.round.changed_at = now;
                }
            }
            PaxosMessage::Accept { decision, .. } if self.proposal().is_none() && from == self.leader() => {
                self.accept(decision, now);
                self.outbox.push((from, PaxosMessage::Accepted { round: self.state.round }));
            }
            PaxosMessage::Accept { .. } => {}
            PaxosMessage::Accepted { .. } => drop(self.round.acceptors.insert(from)),
        }
    }

    fn prepare(&mut self, rank: usize, now: Duration) {
        let suspected = self.suspected.keys().copied().filter(|_| self.leader() == self.rank).collect();
        self.outbox.push((rank, PaxosMessage::Prepare { round: self.state.round, suspected }));
        self.round.prepared.insert(rank, now);
    }

    /// Keeps a `Prepare` on its way to a rank, since only an overdue answer shows that the rank is silent.
    fn probe(&mut self, rank: usize, view: &View<'_>) {
        let is_due =
            |&at: &Duration| view.now >= at + view.reply_timeout && (view.contact)(rank).has_answered_since(at);
        if rank != self.rank && !self.gone.contains_key(&rank) && self.round.prepared.get(&rank).is_none_or(is_due) {
            self.prepare(rank, view.now);
        }
    }

    /// Returns the later rounds whose leaders are worth following, up to the one that this rank leads.
    fn successors(&self, view: &View<'_>) -> Vec<u64> {
        let mut rounds = Vec::new();
        for round in (1..=self.candidates.len() as u64).map(|step| self.state.round.saturating_add(step)) {
            let leader = self.leader_of(round);
            let is_out = self.gone.contains_key(&leader) || self.input.exclude.contains(&leader);
            rounds
                .extend((leader == self.rank || (!is_out && (view.contact)(leader).is_responsive())).then_some(round));
            if leader == self.rank {
                break;
            }
        }
        rounds
    }

    /// Moves on to another leader's round if the current leader is gone, silent or overdue.
    fn replace_leader(&mut self, view: &View<'_>) {
        let (leader, now, doubling) = (self.leader(), view.now, 1 << self.leaders_dropped.min(5));
        if leader == self.rank {
            return;
        }
        let successors = self.successors(view);
        // Each round is allowed some time, or ranks that cannot reach each other's leaders would let no round finish.
        // Past the deadline the allowance is enough for a leader to find that it is cut off, and to give up.
        let began_past_deadline = self.round.is_shared && self.round.since >= self.deadline;
        let allowance = if began_past_deadline {
            leader::longest_phase(view.reply_timeout)
        } else {
            view.reply_timeout * doubling.min(8)
        };
        let has_had_time = !self.round.is_shared || now >= self.round.since + allowance;
        let is_silent = !(view.contact)(leader).is_responsive() && has_had_time;
        if let Some(&next) = successors.first().filter(|_| is_silent || self.gone.contains_key(&leader)) {
            self.leaders_dropped += u32::from(is_silent);
            self.enter(next, now, false);
            // Probing several successors at once gets past a whole silent host in a few steps.
            for &round in successors.iter().take(2 * doubling as usize).filter(|_| is_silent) {
                self.probe(self.leader_of(round), view);
            }
            return;
        }
        let may_be_leading = self.round.has_heard_leader || !(view.contact)(leader).is_responsive();
        let grace = if may_be_leading { leader::longest_phase(view.reply_timeout) } else { Duration::ZERO };
        let overdue = now.saturating_sub(self.deadline.max(self.round.since).saturating_add(grace));
        let intervals = (overdue.as_millis() / TAKEOVER_AFTER.as_millis()).min(30);
        if let Some(&own) = successors.last().filter(|_| successors.len() < 1 << intervals) {
            self.enter(own, now, false);
        }
    }

    fn promise(&self, view: &View<'_>) -> Promise {
        let mut reachability = Reachability { gone: self.gone.clone(), ..Reachability::default() };
        for &rank in self.candidates.iter().filter(|&&rank| rank != self.rank && !self.gone.contains_key(&rank)) {
            match ((view.contact)(rank), self.suspected.get(&rank)) {
                (Contact::Refusing | Contact::Expired, _) => {
                    reachability.lost.insert(rank);
                    reachability.unreachable.insert(rank);
                }
                (Contact::Silent, Some(_)) => drop(reachability.unreachable.insert(rank)),
                (contact, Some(&since)) if contact.has_answered_since(since) => {
                    reachability.reachable.insert(rank);
                }
                _ => {}
            }
        }
        Promise { input: self.input.clone(), reachability, accepted: self.state.accepted.clone() }
    }

    /// Takes a follower's next step: it sends its promise again whenever the reachability in it has changed.
    fn follow(&mut self, view: &View<'_>) -> Option<Outcome> {
        let (leader, promise) = (self.leader(), self.promise(view));
        if self.round.reported.as_ref() != Some(&promise.reachability) {
            self.round.reported = Some(promise.reachability.clone());
            self.round.prepared.entry(leader).or_insert(view.now);
            self.outbox.push((leader, PaxosMessage::Promise { round: self.state.round, promise }));
        }
        self.probe(leader, view);
        (view.now >= self.deadline.saturating_add(LONGEST_OVERRUN)).then_some(Outcome::Undecided { leader })
    }
}
