//! The leader's part: whom to wait for, whom to leave out, and when to give up.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Consensus, Contact, Decision, Motion, OVERTIME, Outcome, View, Vote};

/// Even past its deadline, a leader waits this long for the answers to a phase.
const SHORTEST_PHASE: Duration = Duration::from_secs(1);
/// A report on a rank takes a summons to the voter, the voter's own wait for that rank, and the vote's way back.
const PATIENCES_FOR_A_REPORT: u32 = 3;

/// How long a leader that is past its deadline may take to end a phase, or to give up.
pub(super) fn longest_phase(patience: Duration) -> Duration {
    SHORTEST_PHASE + (2 * PATIENCES_FOR_A_REPORT + 2) * patience
}

/// Whether the chosen are most of `ranks`, or half of them with the first.
pub(crate) fn is_majority(ranks: &[usize], is_chosen: impl Fn(usize) -> bool) -> bool {
    let chosen = ranks.iter().filter(|&&rank| is_chosen(rank)).count();
    2 * chosen + usize::from(ranks.first().is_some_and(|&first| is_chosen(first))) > ranks.len()
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Kept,
    LeftOut,
    Awaited,
}

impl Consensus {
    pub(super) fn lead(&mut self, view: &View<'_>) -> Option<Outcome> {
        let present: Vec<_> = self.candidates.iter().copied().filter(|rank| !self.gone.contains_key(rank)).collect();
        let mut awaited = None;
        if self.proposal().is_none() {
            self.raise_doubts(&present, view);
            let fates = self.fates(&present, view);
            awaited = fates.iter().find(|(_, fate)| *fate == Fate::Awaited).map(|entry| entry.0);
            if awaited.is_none() && is_majority(&present, |rank| self.round.votes.contains_key(&rank)) {
                self.propose(&present, &fates, view.now);
            }
        }
        let proposal = self.proposal().cloned();
        let has_answered = |rank| match proposal {
            Some(_) => rank == self.rank || self.round.acceptors.contains(&rank),
            None => self.round.votes.contains_key(&rank),
        };
        let has_majority = is_majority(&present, has_answered);
        let may_get_one = is_majority(&present, |rank| has_answered(rank) || (view.contact)(rank) != Contact::Expired);
        let missing: Vec<_> = present.iter().copied().filter(|&rank| !has_answered(rank)).collect();
        if let Some(decision) = proposal.filter(|_| has_majority) {
            return Some(Outcome::Decided(decision));
        }
        missing.iter().for_each(|&rank| self.watch(rank, view));

        let late_at = self.deadline.max(self.round.since + SHORTEST_PHASE).min(self.deadline.saturating_add(OVERTIME));
        if !has_majority {
            return (view.now >= late_at || !may_get_one).then(|| Outcome::Outnumbered { missing: missing[0] });
        }
        let from = awaited?;
        // The answer to a summons may have to be overdue before its rank is in doubt at all.
        let waited = view.now.saturating_sub(late_at.max(self.round.changed_at));
        (waited >= (PATIENCES_FOR_A_REPORT + 2) * view.patience).then_some(Outcome::CutOff { from })
    }

    /// Asks all voters about each rank that any of them has a reason to leave out.
    fn raise_doubts(&mut self, present: &[usize], view: &View<'_>) {
        let is_overdue = |rank: &usize| view.now >= self.deadline && !(view.contact)(*rank).is_responsive();
        let mut doubted: BTreeSet<_> = present.iter().copied().filter(is_overdue).collect();
        self.round.votes.insert(self.rank, self.vote(view));
        for vote in self.round.votes.values() {
            doubted.extend(vote.ballot.blamed.iter().chain(&vote.report.lost));
        }
        let is_news = self.doubt(doubted, view.now);
        if is_news {
            self.round.changed_at = view.now;
        }
        // A voter that came of its own accord has not been told of the doubts yet.
        for &rank in present {
            let is_untold = !self.doubted.is_empty() && !self.round.summoned.contains_key(&rank);
            if rank != self.rank && (is_news || is_untold) {
                self.summon(rank, view.now);
            }
        }
    }

    fn fates(&self, present: &[usize], view: &View<'_>) -> Vec<(usize, Fate)> {
        let votes = &self.round.votes;
        let excluded: BTreeSet<_> = votes.values().flat_map(|vote| &vote.ballot.exclude).collect();
        let most = |says: &dyn Fn(usize, &Vote) -> bool| {
            is_majority(present, |voter| votes.get(&voter).is_some_and(|vote| says(voter, vote)))
        };
        let are_reports_due = view.now < self.round.changed_at + PATIENCES_FOR_A_REPORT * view.patience;
        let fate = |rank: usize| {
            let is_doubted = self.doubted.contains_key(&rank);
            if excluded.contains(&rank) || (is_doubted && most(&|_, vote| vote.report.unheard.contains(&rank))) {
                return Fate::LeftOut;
            }
            if votes.contains_key(&rank) {
                // A rank that cannot receive may still have sent its vote.
                let may_be_unheard = || most(&|voter, vote| voter != rank && !vote.report.heard.contains(&rank));
                return if is_doubted && are_reports_due && may_be_unheard() { Fate::Awaited } else { Fate::Kept };
            }
            // A rank that is in `shrink` votes before it acknowledges the summons.
            let is_absent = (view.contact)(rank).has_answered_since(self.deadline.max(self.round.since));
            if is_absent { Fate::LeftOut } else { Fate::Awaited }
        };
        present.iter().map(|&rank| (rank, fate(rank))).collect()
    }

    fn propose(&mut self, present: &[usize], fates: &[(usize, Fate)], now: Duration) {
        let votes = &self.round.votes;
        let accepted = votes.values().map(|vote| &vote.accepted).chain(self.gone.values().map(|gone| &gone.accepted));
        let decision = match accepted.flatten().max_by_key(|(round, _)| *round) {
            Some((_, earlier)) => earlier.clone(),
            None => {
                let kept = fates.iter().filter(|(_, fate)| *fate == Fate::Kept);
                let members: Vec<_> = kept.map(|(rank, _)| (*rank, votes[rank].ballot.context_id)).collect();
                let is_whole = members.len() == self.candidates.len();
                Decision { members, is_settled: is_whole && votes.values().all(|vote| vote.ballot.is_ready) }
            }
        };
        let motion = Motion::Propose { round: self.record.round, decision: decision.clone() };
        self.outbox.extend(present.iter().filter(|&&rank| rank != self.rank).map(|&rank| (rank, motion.clone())));
        self.accept(decision, now);
    }
}
