//! A group's votes on who goes on. A rank keeps what it hears of them even before it has called `shrink`.

use std::collections::BTreeMap;

use super::group::To;
use super::message::{Message, Voting};
use crate::group::consensus::{Consensus, Decision, Motion, Outcome, Record, View};

#[derive(Default)]
pub(super) struct Shrinking {
    /// The latest of each kind that has not been acted on, by vote, kind and sender.
    motions: BTreeMap<(u32, u8, usize), Motion>,
    /// The latest of each neighbour, and the vote that it is of.
    records: BTreeMap<usize, (u32, Record)>,
    published: Option<(u32, Record)>,
    running: Option<(u32, Consensus)>,
    decided: Option<(u32, Decision)>,
    given_up: Option<Outcome>,
}

impl Shrinking {
    pub fn begin(&mut self, vote: u32, consensus: Consensus) {
        self.running = (!self.is_decided(vote)).then_some((vote, consensus));
    }

    pub fn stop(&mut self) {
        (self.running, self.motions, self.records) = Default::default();
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    fn is_decided(&self, vote: u32) -> bool {
        self.decided.as_ref().is_some_and(|decided| decided.0 >= vote)
    }

    pub fn outcome(&self, vote: u32) -> Option<Outcome> {
        self.given_up.clone().or_else(|| match self.decided.as_ref().filter(|_| self.is_decided(vote))? {
            (decided, decision) if *decided == vote => Some(Outcome::Decided(decision.clone())),
            // Only a rank that was left out can miss a whole vote.
            _ => Some(Outcome::Decided(Decision { members: Vec::new(), is_settled: false })),
        })
    }

    pub fn has_record_of(&self, peer: usize) -> bool {
        self.records.contains_key(&peer)
    }

    /// What `peer` has done in the running vote.
    pub fn record_of(&self, peer: usize) -> Record {
        let current = self.running.as_ref().map(|running| running.0);
        self.records
            .get(&peer)
            .filter(|record| Some(record.0) == current)
            .map(|record| record.1.clone())
            .unwrap_or_default()
    }

    /// What this rank has done in all the votes, as far as that still matters.
    pub fn summary(&self) -> impl Iterator<Item = Message> {
        let record = self.published.clone().map(|(vote, record)| Message::Shrink(vote, Voting::Record(record)));
        let commit = self.decided.clone().map(|(vote, decision)| Message::Shrink(vote, Voting::Commit(decision)));
        commit.into_iter().chain(record)
    }

    pub fn hear(&mut self, from: usize, vote: u32, voting: Voting, outbox: &mut Vec<(To, Message)>) {
        match voting {
            Voting::Record(record) => drop(self.records.insert(from, (vote, record))),
            _ if self.is_decided(vote) => {}
            Voting::Motion(motion) => drop(self.motions.insert((vote, motion.kind(), from), motion)),
            Voting::Commit(decision) => self.commit(vote, decision, outbox),
        }
    }

    fn commit(&mut self, vote: u32, decision: Decision, outbox: &mut Vec<(To, Message)>) {
        outbox.push((To::Neighbours, Message::Shrink(vote, Voting::Commit(decision.clone()))));
        self.decided = Some((vote, decision));
        self.running.take_if(|running| running.0 <= vote);
        self.motions.retain(|key, _| key.0 > vote);
    }

    pub fn step(&mut self, view: &View<'_>, outbox: &mut Vec<(To, Message)>) {
        let Some((vote, consensus)) = &mut self.running else { return };
        let (vote, inbox) = (*vote, self.motions.extract_if(.., |key, _| key.0 == *vote));
        let outcome = consensus.step(view, inbox.map(|(key, motion)| (key.2, motion)));
        if self.published.as_ref().is_none_or(|(last, record)| *last != vote || record != consensus.record()) {
            self.published = Some((vote, consensus.record().clone()));
            outbox.push((To::Neighbours, Message::Shrink(vote, Voting::Record(consensus.record().clone()))));
        }
        // A leader has written to every candidate by the time it decides, so all of them are its neighbours.
        let motions = consensus.outbox.drain(..);
        outbox.extend(motions.map(|(peer, motion)| (To::Rank(peer), Message::Shrink(vote, Voting::Motion(motion)))));
        match outcome {
            Some(Outcome::Decided(decision)) => self.commit(vote, decision, outbox),
            Some(given_up) => (self.given_up, self.running) = (Some(given_up), None),
            None => {}
        }
    }
}
