//! One rank's log of device calls, and the state machine that compares it with the others'. It has no clock and does no
//! I/O.
//!
//! A sender tells the receiver of each message. Collectives are compared along a tree: a rank tells its parent of each,
//! and of how many its whole subtree agrees on, and the root's count comes back down. The counts of calls that the
//! devices have finished travel the same ways, and tell a rank that is closing when nobody needs its data any more.

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;

use serde::{Deserialize, Serialize};

use super::entry::{Collective, Entry, Message};
use crate::types::error::Result;

const FAN_OUT: usize = 4;
/// The capacity of the inbox. The caller allocates only if the control thread falls this many entries behind.
const INBOX_CAPACITY: usize = 4096;

/// The counters that one rank reports to another. All of them only grow.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Counts {
    /// How many collectives are agreed on, and how many are finished. A parent is told the counts for the subtree, and
    /// a child those for all ranks.
    agreed: u64,
    finished: u64,
    /// How many of the other rank's messages have matched a receive, and how many the device has received.
    matched: u64,
    received: u64,
    /// How many collectives, and how many of the other rank's messages, some caller is waiting to have verified.
    awaited_collectives: u64,
    awaited_messages: u64,
}

/// A control message to one peer: the entries that are new since the last report, and the latest counts.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Report {
    collectives: Vec<Collective>,
    messages: Vec<Message>,
    counts: Counts,
}

/// Compares two sequences that must be equal. It keeps only the items by which one of them is ahead.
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
    /// Drops the pairs that are equal. Returns the first pair that differs, and never gets past it.
    fn advance(&mut self) -> Option<(T, T)> {
        while let (Some(&ours), Some(&theirs)) = (self.ours.front(), self.theirs.front()) {
            if ours != theirs {
                return Some((ours, theirs));
            }
            (_, _, self.matched) = (self.ours.pop_front(), self.theirs.pop_front(), self.matched + 1);
        }
        None
    }

    /// How many items our sequence has had.
    fn made(&self) -> u64 {
        self.matched + self.ours.len() as u64
    }
}

/// The state of the comparison with one other rank.
#[derive(Default)]
struct Peer {
    /// This is used only if the peer is a child in the tree.
    collectives: Matcher<Collective>,
    receives: Matcher<Message>,
    /// How many sends this rank has made to the peer, and how many receives from it the device has finished.
    sends: u64,
    received: u64,
    awaited_messages: u64,
    /// The entries that the peer has yet to be told of, with the counts that it was told last.
    next: Report,
    /// The counts in the peer's latest report.
    heard: Counts,
}

/// A collective or a receive, whose result is valid only once other ranks have confirmed it.
#[derive(Clone, Copy)]
pub(crate) struct Dependency {
    /// The number of the device call on this rank that it belongs to.
    pub call: u64,
    /// The rank that a receive is from, or `None` for a collective.
    pub sender: Option<usize>,
    /// Its position, from 1, among the collectives or among the receives from that sender.
    ordinal: u64,
}

#[derive(Default)]
pub(crate) struct CallLog {
    rank: usize,
    ranks: usize,
    /// The entries that the caller has recorded since the control thread last looked, with their call numbers.
    inbox: Vec<(u64, Entry)>,
    /// Whether the control thread has been asked for a step that it has not taken yet.
    is_step_requested: bool,
    /// Whether a caller on this rank is waiting for the outcome of the next step.
    has_waiter: bool,
    /// Whether another rank is waiting for a call that this one has not made yet.
    is_behind: bool,
    finished_calls: u64,
    peers: BTreeMap<usize, Peer>,
    /// Everything from the first receive that has not matched. A later collective waits here too, since this rank's
    /// input to it may depend on that receive.
    unmatched: VecDeque<Dependency>,
    /// The collectives that are out of `unmatched`, and wait for the other ranks to agree.
    unagreed: VecDeque<Dependency>,
    /// The collectives and receives that the device has not finished.
    unfinished: VecDeque<Dependency>,
    /// How many collectives this rank has made, how many of them are out of `unmatched`, and how many are out of
    /// `unfinished`.
    made: u64,
    ready: u64,
    finished: u64,
    /// The counts of collectives for the whole group.
    group_wide: Counts,
}

/// These methods are for the caller and the watchdog. Each `request_` method returns whether to wake the control
/// thread.
impl CallLog {
    pub fn new(rank: usize, ranks: usize) -> Self {
        let mut log = Self { rank, ranks, inbox: Vec::with_capacity(INBOX_CAPACITY.max(8 * ranks)), ..Self::default() };
        log.peers = log.neighbours().map(|peer| (peer, Peer::default())).collect();
        log
    }

    #[inline]
    pub fn record(&mut self, call: u64, entry: Entry) {
        if self.ranks > 1 {
            self.inbox.push((call, entry));
        }
    }

    /// Requests a step if another rank is waiting, or if the inbox is filling up. Call it after recording a call's
    /// entries.
    #[inline]
    pub fn request_step_if_urgent(&mut self) -> bool {
        (self.is_behind || self.inbox.len() >= self.inbox.capacity() / 4) && self.request_step()
    }

    /// Requests a step, unless one has been requested already.
    pub fn request_step(&mut self) -> bool {
        !std::mem::replace(&mut self.is_step_requested, true)
    }

    /// Requests a step for a caller that is waiting until its calls are verified. The other ranks will then answer at
    /// once.
    pub fn request_verification(&mut self) -> bool {
        let is_new = !self.inbox.is_empty()
            || self.group_wide.awaited_collectives < self.made
            || self.peers.values().any(|peer| peer.awaited_messages < peer.receives.made());
        self.has_waiter |= is_new;
        is_new && self.request_step()
    }

    /// Records that the device has finished this rank's first `calls` calls.
    pub fn record_finished(&mut self, calls: u64) {
        self.finished_calls = self.finished_calls.max(calls);
    }

    /// Whether there are new entries or finished calls that the other ranks have yet to be told of.
    pub fn has_unreported(&self) -> bool {
        !self.inbox.is_empty()
            || self.unfinished.front().is_some_and(|dependency| dependency.call <= self.finished_calls)
    }

    /// The oldest collective or receive that other ranks have yet to confirm.
    pub fn first_unverified(&self) -> Option<Dependency> {
        self.unagreed.front().or(self.unmatched.front()).copied()
    }

    /// Whether the other ranks have confirmed this rank's first `calls` calls.
    pub fn has_verified(&self, calls: u64) -> bool {
        let unread = self.inbox.first().map(|&(call, _)| call);
        self.first_unverified().map(|dependency| dependency.call).or(unread).is_none_or(|call| call > calls)
    }

    /// With `is_send`, whether `peer` has made a receive for each of our sends. Otherwise, whether it has made a send
    /// for each of our receives.
    pub fn is_matched(&self, peer: usize, is_send: bool) -> bool {
        let is_matched =
            |peer: &Peer| if is_send { peer.heard.matched >= peer.sends } else { peer.receives.ours.is_empty() };
        self.inbox.is_empty() && self.peers.get(&peer).is_none_or(is_matched)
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

    /// If some rank has not finished all of this rank's collectives, returns the neighbour in the tree that will report
    /// when it has.
    pub fn late_neighbour(&self) -> Option<usize> {
        let late_child = self.children().find(|child| self.peers[child].heard.finished < self.made);
        late_child.or(self.parent()).filter(|_| self.group_wide.finished < self.made)
    }
}

/// These methods are for the control thread.
impl CallLog {
    fn parent(&self) -> Option<usize> {
        Some(self.rank.checked_sub(1)? / FAN_OUT)
    }

    fn children(&self) -> std::ops::Range<usize> {
        FAN_OUT * self.rank + 1..self.ranks.min(FAN_OUT * (self.rank + 1) + 1)
    }

    fn neighbours(&self) -> impl Iterator<Item = usize> + use<> {
        self.children().chain(self.parent())
    }

    /// Takes in a peer's report or, if there is none, the entries that the caller has recorded. Returns the reports to
    /// send, or the first mismatch.
    pub fn step(&mut self, received: Option<(usize, Report)>) -> Result<Vec<(usize, Report)>> {
        self.is_step_requested &= received.is_some();
        let is_own = received.is_none();
        // A report that nobody waits on leaves the inbox alone, or two busy ranks would answer each other without
        // pause.
        let is_awaited = received.is_some_and(|(peer, report)| self.read_report(peer, report));
        if is_own || is_awaited {
            self.read_inbox();
        }
        let has_waiter = take(&mut self.has_waiter);
        if has_waiter {
            self.group_wide.awaited_collectives = self.group_wide.awaited_collectives.max(self.made);
        }
        self.is_behind = self.group_wide.awaited_collectives > self.made;
        for (&rank, peer) in &mut self.peers {
            if let Some((ours, theirs)) = peer.collectives.advance() {
                return Err(ours.mismatch(self.rank, rank, theirs));
            }
            if let Some((ours, theirs)) = peer.receives.advance() {
                return Err(ours.mismatch(self.rank, rank, theirs));
            }
            if has_waiter || is_awaited {
                peer.awaited_messages = peer.receives.made();
            }
            self.is_behind |= peer.heard.awaited_messages > peer.sends;
        }
        let subtree = self.count();
        Ok(self.reports(subtree))
    }

    /// Takes in a report from `rank`. Returns whether it shows that a caller on another rank has begun to wait.
    fn read_report(&mut self, rank: usize, report: Report) -> bool {
        let (peer, counts) = (self.peers.entry(rank).or_default(), report.counts);
        peer.collectives.theirs.extend(report.collectives);
        peer.receives.theirs.extend(report.messages);
        let before = std::mem::replace(&mut peer.heard, counts);
        let awaited = self.group_wide.awaited_collectives;
        self.group_wide.awaited_collectives = awaited.max(counts.awaited_collectives);
        counts.awaited_collectives > awaited || counts.awaited_messages > before.awaited_messages.max(peer.sends)
    }

    fn read_inbox(&mut self) {
        let mut inbox = take(&mut self.inbox);
        for (call, entry) in inbox.drain(..) {
            let dependency = match entry {
                Entry::Send(rank, message) => {
                    let peer = self.peers.entry(rank).or_default();
                    peer.sends += 1;
                    peer.next.messages.push(message);
                    continue;
                }
                Entry::Receive(rank, message) => {
                    let receives = &mut self.peers.entry(rank).or_default().receives;
                    receives.ours.push_back(message);
                    Dependency { call, sender: Some(rank), ordinal: receives.made() }
                }
                Entry::Collective(collective) => {
                    for rank in self.neighbours() {
                        match self.peers.entry(rank).or_default() {
                            parent if rank < self.rank => parent.next.collectives.push(collective),
                            child => child.collectives.ours.push_back(collective),
                        }
                    }
                    self.made += 1;
                    Dependency { call, sender: None, ordinal: self.made }
                }
            };
            self.unmatched.push_back(dependency);
            self.unfinished.push_back(dependency);
        }
        self.inbox = inbox;
    }

    /// Brings the counts up to date, and returns those of this rank's subtree.
    fn count(&mut self) -> Counts {
        while let Some(&dependency) = self.unmatched.front()
            && dependency.sender.is_none_or(|rank| self.peers[&rank].receives.matched >= dependency.ordinal)
        {
            self.unmatched.pop_front();
            if dependency.sender.is_none() {
                self.ready = dependency.ordinal;
                self.unagreed.push_back(dependency);
            }
        }
        let finished = self.unfinished.partition_point(|dependency| dependency.call <= self.finished_calls);
        for dependency in self.unfinished.drain(..finished) {
            match dependency.sender {
                Some(rank) => self.peers.entry(rank).or_default().received = dependency.ordinal,
                None => self.finished = dependency.ordinal,
            }
        }
        let mut subtree = Counts { agreed: self.ready, finished: self.finished, ..self.group_wide };
        for child in self.children().map(|rank| &self.peers[&rank]) {
            subtree.agreed = subtree.agreed.min(child.heard.agreed).min(child.collectives.matched);
            subtree.finished = subtree.finished.min(child.heard.finished);
        }
        let Counts { agreed, finished, .. } = self.parent().map_or(subtree, |parent| self.peers[&parent].heard);
        self.group_wide = Counts { agreed, finished, ..self.group_wide };
        self.unagreed.drain(..self.unagreed.partition_point(|dependency| dependency.ordinal <= agreed));
        subtree
    }

    /// Returns a report for each peer for which something has changed.
    fn reports(&mut self, subtree: Counts) -> Vec<(usize, Report)> {
        let (parent, children, group_wide) = (self.parent(), self.children(), self.group_wide);
        let report = |(&rank, peer): (&usize, &mut Peer)| {
            let of_tree = match rank {
                _ if parent == Some(rank) => subtree,
                _ if children.contains(&rank) => group_wide,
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
