//! The leader's part: whom to wait for, whom to leave out, and when to give up.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Consensus, Contact, Decision, LONGEST_OVERRUN, Outcome, PaxosMessage, Promise, View};

/// Even past its deadline, a leader waits this long for the answers to a phase.
const SHORTEST_PHASE: Duration = Duration::from_secs(1);
/// A report on a suspected rank takes a `Prepare` to the follower, the follower's own wait for that rank, and the way
/// back of its `Promise`.
const REPLY_TIMEOUTS_PER_REPORT: u32 = 3;

/// How long a leader that is past its deadline may take to end a phase, or to give up.
pub(super) fn longest_phase(reply_timeout: Duration) -> Duration {
    SHORTEST_PHASE + (2 * REPLY_TIMEOUTS_PER_REPORT + 2) * reply_timeout
}

/// Whether the chosen ranks are more than half of `ranks`, or exactly half and include the first.
pub(crate) fn is_majority(ranks: &[usize], is_chosen: impl Fn(usize) -> bool) -> bool {
    let chosen = ranks.iter().filter(|&&rank| is_chosen(rank)).count();
    2 * chosen + usize::from(ranks.first().is_some_and(|&first| is_chosen(first))) > ranks.len()
}

/// What the leader has concluded about one candidate.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Kept,
    LeftOut,
    Awaited,
}

impl Consensus {
    /// Takes the leader's next step in the current round. Returns the outcome once the vote is over for this rank.
    pub(super) fn lead(&mut self, view: &View<'_>) -> Option<Outcome> {
        let present: Vec<_> = self.candidates.iter().copied().filter(|rank| !self.gone.contains_key(rank)).collect();
        let mut awaited = None;
        if self.proposal().is_none() {
            self.spread_suspicions(&present, view);
            let verdicts = self.verdicts(&present, view);
            awaited = verdicts.iter().find(|(_, verdict)| *verdict == Verdict::Awaited).map(|entry| entry.0);
            if awaited.is_none() && is_majority(&present, |rank| self.round.promises.contains_key(&rank)) {
                self.propose(&present, &verdicts, view.now);
            }
        }
        let proposal = self.proposal().cloned();
        let has_answered = |rank| match proposal {
            Some(_) => rank == self.rank || self.round.acceptors.contains(&rank),
            None => self.round.promises.contains_key(&rank),
        };
        let has_majority = is_majority(&present, has_answered);
        let may_get_one = is_majority(&present, |rank| has_answered(rank) || (view.contact)(rank) != Contact::Expired);
        let missing: Vec<_> = present.iter().copied().filter(|&rank| !has_answered(rank)).collect();
        if let Some(decision) = proposal.filter(|_| has_majority) {
            return Some(Outcome::Decided(decision));
        }
        missing.iter().for_each(|&rank| self.probe(rank, view));

        let late_at =
            self.deadline.max(self.round.since + SHORTEST_PHASE).min(self.deadline.saturating_add(LONGEST_OVERRUN));
        if !has_majority {
            return (view.now >= late_at || !may_get_one).then(|| Outcome::NoQuorum { missing: missing[0] });
        }
        let from = awaited?;
        // Allow for more than a report, since the reply to a `Prepare` may have to be overdue before its rank is
        // suspected at all.
        let waited = view.now.saturating_sub(late_at.max(self.round.changed_at));
        (waited >= (REPLY_TIMEOUTS_PER_REPORT + 2) * view.reply_timeout).then_some(Outcome::CutOff { from })
    }

    /// Asks all followers about each rank that any of them has a reason to leave out.
    fn spread_suspicions(&mut self, present: &[usize], view: &View<'_>) {
        let is_overdue = |rank: &usize| view.now >= self.deadline && !(view.contact)(*rank).is_responsive();
        let mut suspected: BTreeSet<_> = present.iter().copied().filter(is_overdue).collect();
        self.round.promises.insert(self.rank, self.promise(view));
        for promise in self.round.promises.values() {
            suspected.extend(promise.input.blamed.iter().chain(&promise.reachability.lost));
        }
        let is_new = self.suspect(suspected, view.now);
        if is_new {
            self.round.changed_at = view.now;
        }
        // A follower that sent its promise unasked has not been told of the suspected ranks yet.
        for &rank in present {
            let is_untold = !self.suspected.is_empty() && !self.round.prepared.contains_key(&rank);
            if rank != self.rank && (is_new || is_untold) {
                self.prepare(rank, view.now);
            }
        }
    }

    fn verdicts(&self, present: &[usize], view: &View<'_>) -> Vec<(usize, Verdict)> {
        let promises = &self.round.promises;
        let excluded: BTreeSet<_> = promises.values().flat_map(|promise| &promise.input.exclude).collect();
        let most = |says: &dyn Fn(usize, &Promise) -> bool| {
            is_majority(present, |sender| promises.get(&sender).is_some_and(|promise| says(sender, promise)))
        };
        let are_reports_due = view.now < self.round.changed_at + REPLY_TIMEOUTS_PER_REPORT * view.reply_timeout;
        let verdict = |rank: usize| {
            let is_suspected = self.suspected.contains_key(&rank);
            if excluded.contains(&rank)
                || (is_suspected && most(&|_, promise| promise.reachability.unreachable.contains(&rank)))
            {
                return Verdict::LeftOut;
            }
            if promises.contains_key(&rank) {
                // A rank that cannot receive may still have sent its promise.
                let may_be_unreachable =
                    || most(&|sender, promise| sender != rank && !promise.reachability.reachable.contains(&rank));
                return if is_suspected && are_reports_due && may_be_unreachable() {
                    Verdict::Awaited
                } else {
                    Verdict::Kept
                };
            }
            // A rank that is in `shrink` sends its promise before it acknowledges the `Prepare`.
            let is_absent = (view.contact)(rank).has_answered_since(self.deadline.max(self.round.since));
            if is_absent { Verdict::LeftOut } else { Verdict::Awaited }
        };
        present.iter().map(|&rank| (rank, verdict(rank))).collect()
    }

    /// Begins the second phase. As Paxos requires, a decision that any rank has accepted takes precedence over a new
    /// one.
    fn propose(&mut self, present: &[usize], verdicts: &[(usize, Verdict)], now: Duration) {
        let promises = &self.round.promises;
        let accepted =
            promises.values().map(|promise| &promise.accepted).chain(self.gone.values().map(|gone| &gone.accepted));
        let decision = match accepted.flatten().max_by_key(|(round, _)| *round) {
            Some((_, earlier)) => earlier.clone(),
            None => {
                let kept = verdicts.iter().filter(|(_, verdict)| *verdict == Verdict::Kept);
                let members: Vec<_> = kept.map(|(rank, _)| (*rank, promises[rank].input.context_id)).collect();
                let is_whole = members.len() == self.candidates.len();
                Decision { members, is_settled: is_whole && promises.values().all(|promise| promise.input.is_ready) }
            }
        };
        let message = PaxosMessage::Accept { round: self.state.round, decision: decision.clone() };
        self.outbox.extend(present.iter().filter(|&&rank| rank != self.rank).map(|&rank| (rank, message.clone())));
        self.accept(decision, now);
    }
}
