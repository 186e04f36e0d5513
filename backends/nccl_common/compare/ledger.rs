//! One rank's side of the comparison. It has no clock and does no I/O.
//!
//! A sender tells the receiver of each message. Collectives are compared along a tree: a rank tells its parent of each,
//! and how many its whole subtree agrees on, and the root's count comes back down. How many the devices have finished
//! travels the same ways, which tells a rank that is closing when nobody needs its data any more.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use serde::{Deserialize, Serialize};

use super::entry::{Collective, Entry, Message};
use crate::types::error::Result;

const FAN_OUT: usize = 4;
/// The caller allocates only if the control thread falls this many entries behind.
const JOURNAL: usize = 4096;

/// All of these only grow.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Counts {
    /// Collectives that are agreed, and finished: to a parent those of the subtree, and to a child those of all ranks.
    agreed: u64,
    finished: u64,
    /// Messages of the other rank that have matched a receive, and that the device has received.
    matched: u64,
    received: u64,
    /// The collectives, and the messages of the other rank, that some caller is waiting to hear of.
    awaited_collectives: u64,
    awaited_messages: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    collectives: Vec<Collective>,
    messages: Vec<Message>,
    counts: Counts,
}

/// Two sequences that must be equal. Only what one of them is ahead by is kept.
struct Matcher<T> {
    ours: VecDeque<T>,
    theirs: VecDeque<T>,
    matched: u64,
}

impl<T> Default for Matcher<T> {
    fn default() -> Self {
        Self { ours: VecDeque::new(), theirs: VecDeque::new(), matched: 0 }
    }
}

impl<T: Copy + PartialEq> Matcher<T> {
    /// Stops for good at the first two that differ, and gives them.
    fn advance(&mut self) -> Option<(T, T)> {
        while let (Some(&ours), Some(&theirs)) = (self.ours.front(), self.theirs.front()) {
            if ours != theirs {
                return Some((ours, theirs));
            }
            (_, _, self.matched) = (self.ours.pop_front(), self.theirs.pop_front(), self.matched + 1);
        }
        None
    }

    fn made(&self) -> u64 {
        self.matched + self.ours.len() as u64
    }
}

#[derive(Default)]
struct Peer {
    /// Only for a child.
    collectives: Matcher<Collective>,
    receives: Matcher<Message>,
    sends: u64,
    received: u64,
    awaited_messages: u64,
    /// What it has yet to be told, with the counts that it was told last.
    next: Report,
    heard: Counts,
}

/// A collective, or a receive with its sender, by the number of its call on this rank.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub call: u64,
    pub sender: Option<usize>,
    /// How many such steps there have been, with this one.
    ordinal: u64,
}

#[derive(Default)]
pub(crate) struct Ledger {
    rank: usize,
    ranks: usize,
    /// What the caller has noted since the control thread last looked.
    journal: Vec<(u64, Entry)>,
    /// Whether a step has been asked for, and whether a caller on this rank is waiting for its outcome.
    is_due: bool,
    is_hurried: bool,
    /// Whether another rank is waiting for a call that this one has not made yet.
    is_behind: bool,
    finished_calls: u64,
    peers: BTreeMap<usize, Peer>,
    /// Steps from the first receive that has not matched. What a rank gives to a collective may depend on that receive.
    unmatched: VecDeque<Step>,
    /// The collectives before it, which wait for the other ranks.
    unagreed: VecDeque<Step>,
    unfinished: VecDeque<Step>,
    /// Collectives on this rank: made, out of `unmatched`, and out of `unfinished`.
    made: u64,
    ready: u64,
    finished: u64,
    /// For all ranks.
    everywhere: Counts,
}

/// For the caller and the watchdog. Those that return a bool say whether to ask the control thread for a step.
impl Ledger {
    pub fn new(rank: usize, ranks: usize) -> Self {
        let mut ledger = Self { rank, ranks, journal: Vec::with_capacity(JOURNAL.max(8 * ranks)), ..Self::default() };
        ledger.peers = ledger.neighbours().map(|peer| (peer, Peer::default())).collect();
        ledger
    }

    #[inline]
    pub fn note(&mut self, call: u64, entry: Entry) {
        if self.ranks > 1 {
            self.journal.push((call, entry));
        }
    }

    /// After the entries of a call.
    #[inline]
    pub fn is_pressing(&mut self) -> bool {
        (self.is_behind || self.journal.len() >= self.journal.capacity() / 4) && self.ask()
    }

    pub fn ask(&mut self) -> bool {
        !std::mem::replace(&mut self.is_due, true)
    }

    /// For a caller that waits until its calls are verified.
    pub fn hurry(&mut self) -> bool {
        let is_new = !self.journal.is_empty()
            || self.everywhere.awaited_collectives < self.made
            || self.peers.values().any(|peer| peer.awaited_messages < peer.receives.made());
        self.is_hurried |= is_new;
        is_new && self.ask()
    }

    pub fn note_finished(&mut self, calls: u64) {
        self.finished_calls = self.finished_calls.max(calls);
    }

    pub fn has_news(&self) -> bool {
        !self.journal.is_empty() || self.unfinished.front().is_some_and(|step| step.call <= self.finished_calls)
    }

    /// The oldest collective or receive that other ranks have yet to confirm.
    pub fn first_unverified(&self) -> Option<Step> {
        self.unagreed.front().or(self.unmatched.front()).copied()
    }

    pub fn has_verified(&self, calls: u64) -> bool {
        let unread = self.journal.first().map(|&(call, _)| call);
        self.first_unverified().map(|step| step.call).or(unread).is_none_or(|call| call > calls)
    }

    /// Whether `peer` has made a receive for each of our sends, or else a send for each of our receives.
    pub fn is_matched(&self, peer: usize, is_send: bool) -> bool {
        let is_matched =
            |peer: &Peer| if is_send { peer.heard.matched >= peer.sends } else { peer.receives.ours.is_empty() };
        self.journal.is_empty() && self.peers.get(&peer).is_none_or(is_matched)
    }

    /// The ranks that have yet to make their side of a transfer.
    pub fn absent_peers(&self) -> impl Iterator<Item = usize> {
        let is_absent = |peer: &Peer| peer.heard.matched < peer.sends || !peer.receives.ours.is_empty();
        self.peers.iter().filter(move |(_, peer)| is_absent(peer)).map(|(&rank, _)| rank)
    }

    /// The ranks whose devices have not received all that was sent to them.
    pub fn receivers(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().filter(|(_, peer)| peer.heard.received < peer.sends).map(|(&rank, _)| rank)
    }

    /// If some rank has not finished all of this one's collectives, the neighbour in the tree that will say when it has.
    pub fn late_neighbour(&self) -> Option<usize> {
        let late_child = self.children().find(|child| self.peers[child].heard.finished < self.made);
        late_child.or(self.parent()).filter(|_| self.everywhere.finished < self.made)
    }
}

/// For the control thread.
impl Ledger {
    fn parent(&self) -> Option<usize> {
        Some(self.rank.checked_sub(1)? / FAN_OUT)
    }

    fn children(&self) -> std::ops::Range<usize> {
        FAN_OUT * self.rank + 1..self.ranks.min(FAN_OUT * (self.rank + 1) + 1)
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        self.children().chain(self.parent())
    }

    /// Takes in a report, or with none what the caller has noted. Returns the reports to send, or the first mismatch.
    pub fn step(&mut self, received: Option<(usize, Report)>) -> Result<Vec<(usize, Report)>> {
        self.is_due &= received.is_some();
        let is_own = received.is_none();
        // A report that nobody waits on leaves the journal alone, or two busy ranks would answer each other without pause.
        let is_awaited = received.is_some_and(|(peer, report)| self.read_report(peer, report));
        if is_own || is_awaited {
            self.read_journal();
        }
        let is_hurried = take(&mut self.is_hurried);
        if is_hurried {
            self.everywhere.awaited_collectives = self.everywhere.awaited_collectives.max(self.made);
        }
        self.is_behind = self.everywhere.awaited_collectives > self.made;
        for (&rank, peer) in &mut self.peers {
            if let Some((ours, theirs)) = peer.collectives.advance() {
                return Err(ours.mismatch(self.rank, rank, theirs));
            }
            if let Some((ours, theirs)) = peer.receives.advance() {
                return Err(ours.mismatch(self.rank, rank, theirs));
            }
            if is_hurried || is_awaited {
                peer.awaited_messages = peer.receives.made();
            }
            self.is_behind |= peer.heard.awaited_messages > peer.sends;
        }
        let subtree = self.count();
        Ok(self.reports(subtree))
    }

    /// Returns whether a caller has begun to wait.
    fn read_report(&mut self, rank: usize, report: Report) -> bool {
        let (peer, counts) = (self.peers.entry(rank).or_default(), report.counts);
        peer.collectives.theirs.extend(report.collectives);
        peer.receives.theirs.extend(report.messages);
        let before = std::mem::replace(&mut peer.heard, counts);
        let awaited = self.everywhere.awaited_collectives;
        self.everywhere.awaited_collectives = awaited.max(counts.awaited_collectives);
        counts.awaited_collectives > awaited || counts.awaited_messages > before.awaited_messages.max(peer.sends)
    }

    fn read_journal(&mut self) {
        let mut journal = take(&mut self.journal);
        for (call, entry) in journal.drain(..) {
            let step = match entry {
                Entry::Send(rank, message) => {
                    let peer = self.peers.entry(rank).or_default();
                    peer.sends += 1;
                    peer.next.messages.push(message);
                    continue;
                }
                Entry::Receive(rank, message) => {
                    let receives = &mut self.peers.entry(rank).or_default().receives;
                    receives.ours.push_back(message);
                    Step { call, sender: Some(rank), ordinal: receives.made() }
                }
                Entry::Collective(collective) => {
                    for rank in self.neighbours() {
                        match self.peers.entry(rank).or_default() {
                            parent if rank < self.rank => parent.next.collectives.push(collective),
                            child => child.collectives.ours.push_back(collective),
                        }
                    }
                    self.made += 1;
                    Step { call, sender: None, ordinal: self.made }
                }
            };
            self.unmatched.push_back(step);
            self.unfinished.push_back(step);
        }
        self.journal = journal;
    }

    /// Brings the counts up to date, and returns those of this rank's subtree.
    fn count(&mut self) -> Counts {
        while let Some(&step) = self.unmatched.front()
            && step.sender.is_none_or(|rank| self.peers[&rank].receives.matched >= step.ordinal)
        {
            self.unmatched.pop_front();
            if step.sender.is_none() {
                self.ready = step.ordinal;
                self.unagreed.push_back(step);
            }
        }
        let finished = self.unfinished.partition_point(|step| step.call <= self.finished_calls);
        for step in self.unfinished.drain(..finished) {
            match step.sender {
                Some(rank) => self.peers.entry(rank).or_default().received = step.ordinal,
                None => self.finished = step.ordinal,
            }
        }
        let mut subtree = Counts { agreed: self.ready, finished: self.finished, ..self.everywhere };
        for child in self.children().map(|rank| &self.peers[&rank]) {
            subtree.agreed = subtree.agreed.min(child.heard.agreed).min(child.collectives.matched);
            subtree.finished = subtree.finished.min(child.heard.finished);
        }
        let Counts { agreed, finished, .. } = self.parent().map_or(subtree, |parent| self.peers[&parent].heard);
        self.everywhere = Counts { agreed, finished, ..self.everywhere };
        self.unagreed.drain(..self.unagreed.partition_point(|step| step.ordinal <= agreed));
        subtree
    }

    fn reports(&mut self, subtree: Counts) -> Vec<(usize, Report)> {
        let (parent, children, everywhere) = (self.parent(), self.children(), self.everywhere);
        let report = |(&rank, peer): (&usize, &mut Peer)| {
            let of_tree = match rank {
                _ if parent == Some(rank) => subtree,
                _ if children.contains(&rank) => everywhere,
                _ => Counts::default(),
            };
            let Peer { received, awaited_messages, .. } = *peer;
            let counts = Counts { matched: peer.receives.matched, received, awaited_messages, ..of_tree };
            let (collectives, messages) = (take(&mut peer.next.collectives), take(&mut peer.next.messages));
            let has_changed = std::mem::replace(&mut peer.next.counts, counts) != counts;
            (has_changed || !collectives.is_empty() || !messages.is_empty())
                .then_some((rank, Report { collectives, messages, counts }))
        };
        self.peers.iter_mut().filter_map(report).collect()
    }
}
