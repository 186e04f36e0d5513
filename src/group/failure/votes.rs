//! A group's votes on who goes on. A rank keeps what it hears of them even before it has called `shrink`.

use std::collections::BTreeMap;

use super::message::{Destination, Message, VoteMessage};
use crate::group::consensus::{AcceptorState, Consensus, Decision, Outcome, PaxosMessage, View};

#[derive(Default)]
pub(super) struct Votes {
    /// The latest Paxos messages that have not been acted on, by vote, kind and sender.
    inbox: BTreeMap<(u32, u8, usize), PaxosMessage>,
    /// The latest acceptor state of each neighbour, with the number of its vote.
    states: BTreeMap<usize, (u32, AcceptorState)>,
    /// The acceptor state that this rank last sent its neighbours, with the number of its vote.
    published: Option<(u32, AcceptorState)>,
    running: Option<(u32, Consensus)>,
    decided: Option<(u32, Decision)>,
    /// Why this rank takes no further part, if a vote has ended for it with no decision.
    given_up: Option<Outcome>,
}

impl Votes {
    pub fn begin(&mut self, vote: u32, consensus: Consensus) {
        self.running = (!self.is_decided(vote)).then_some((vote, consensus));
    }

    pub fn stop(&mut self) {
        (self.running, self.inbox, self.states) = Default::default();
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

    pub fn has_state_of(&self, peer: usize) -> bool {
        self.states.contains_key(&peer)
    }

    /// Returns what `peer` has promised and accepted in the running vote.
    pub fn state_of(&self, peer: usize) -> AcceptorState {
        let current = self.running.as_ref().map(|running| running.0);
        self.states.get(&peer).filter(|state| Some(state.0) == current).map(|state| state.1.clone()).unwrap_or_default()
    }

    /// Returns the messages that tell what this rank has done in all the votes, as far as that still matters.
    pub fn summary(&self) -> impl Iterator<Item = Message> {
        let state = self.published.clone().map(|(vote, state)| Message::Shrink(vote, VoteMessage::State(state)));
        let commit = self.decided.clone().map(|(vote, decision)| Message::Shrink(vote, VoteMessage::Commit(decision)));
        commit.into_iter().chain(state)
    }

    pub fn receive(&mut self, from: usize, vote: u32, message: VoteMessage, outbox: &mut Vec<(Destination, Message)>) {
        match message {
            VoteMessage::State(state) => drop(self.states.insert(from, (vote, state))),
            _ if self.is_decided(vote) => {}
            VoteMessage::Paxos(paxos) => drop(self.inbox.insert((vote, paxos.kind(), from), paxos)),
            VoteMessage::Commit(decision) => self.commit(vote, decision, outbox),
        }
    }

    fn commit(&mut self, vote: u32, decision: Decision, outbox: &mut Vec<(Destination, Message)>) {
        outbox.push((Destination::Neighbours, Message::Shrink(vote, VoteMessage::Commit(decision.clone()))));
        self.decided = Some((vote, decision));
        self.running.take_if(|running| running.0 <= vote);
        self.inbox.retain(|key, _| key.0 > vote);
    }

    pub fn step(&mut self, view: &View<'_>, outbox: &mut Vec<(Destination, Message)>) {
        let Some((vote, consensus)) = &mut self.running else { return };
        let (vote, inbox) = (*vote, self.inbox.extract_if(.., |key, _| key.0 == *vote));
        let outcome = consensus.step(view, inbox.map(|(key, paxos)| (key.2, paxos)));
        if self.published.as_ref().is_none_or(|(last, state)| *last != vote || state != consensus.state()) {
            self.published = Some((vote, consensus.state().clone()));
            outbox
                .push((Destination::Neighbours, Message::Shrink(vote, VoteMessage::State(consensus.state().clone()))));
        }
        // A leader has written to every candidate by the time it decides, so all of them are its neighbours.
        let queued = consensus.outbox.drain(..);
        outbox.extend(
            queued.map(|(peer, paxos)| (Destination::Rank(peer), Message::Shrink(vote, VoteMessage::Paxos(paxos)))),
        );
        match outcome {
            Some(Outcome::Decided(decision)) => self.commit(vote, decision, outbox),
            Some(given_up) => (self.given_up, self.running) = (Some(given_up), None),
            None => {}
        }
    }
}
