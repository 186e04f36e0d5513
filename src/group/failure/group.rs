//! The failures of one group: this rank's own, those that it has heard of, and who has left.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::members::Members;
use super::message::{Destination, Message, Notice, Scope};
use super::peer::Liveness;
use super::peers::Peers;
use super::votes::Votes;
use crate::group::consensus::{Contact, View};
use crate::types::error::{Error, ErrorKind, error};
use crate::types::signature::Signature;

/// The rank that a waiting call needs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Awaited {
    Any,
    Rank(usize),
    /// The given rank, over a data link. The link will itself tell when the rank has no more to send, which may be well
    /// after it has left.
    Link(usize),
    /// Any rank, while some data link of the kind in [`Link`](Self::Link) is open.
    AnyLink,
    /// The caller's own device, or a vendor's library, which may in turn be waiting for any rank.
    Device,
}

impl Awaited {
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Any | Self::AnyLink | Self::Device => None,
            Self::Rank(rank) | Self::Link(rank) => Some(rank),
        }
    }
}

/// A notice that takes effect only once its suspect, and those of all earlier notices, have been checked.
struct Pending {
    notice: Notice,
    /// When the suspect, and then the origin, were pinged.
    probed_at: [Option<Duration>; 2],
}

/// What the failure machine knows about one group.
pub(crate) struct GroupState {
    pub(super) rank: usize,
    pub(super) members: Arc<Members>,
    /// Whether any rank has failed or left. The data path reads only this flag.
    troubled: Arc<AtomicBool>,
    /// Why this rank's communicator is poisoned.
    own: Option<Error>,
    /// Whether this rank has poisoned its communicator by its own choice, between calls.
    has_withdrawn: bool,
    /// What the others have to be told about this rank's own failure, if that is not in `fatal`.
    own_notice: Option<Notice>,
    /// The failure that ends the group for every rank.
    fatal: Option<Notice>,
    pending: VecDeque<Pending>,
    /// The sequence number of the first collective that cannot complete, and the reason.
    first_failed_collective: Option<(u64, Error)>,
    /// Ranks that have left or died, with their last calls if they said so and still knew them.
    left: BTreeMap<usize, Option<Vec<Signature>>>,
    /// The ranks that are [`Liveness::Missing`].
    missing: BTreeSet<usize>,
    /// Ranks that make no more calls, why not, and the first collective that they miss.
    inactive: BTreeMap<usize, (Error, u64)>,
    /// This rank's last calls, once it has left.
    last_calls: Option<Vec<Signature>>,
    pub(super) votes: Votes,
    /// The messages that the machine has yet to send.
    pub(super) outbox: Vec<(Destination, Message)>,
    /// The nodes that the machine has yet to ping.
    pub(super) probes: Vec<usize>,
    /// The notices that have taken effect, which the machine has yet to report.
    pub(super) confirmed: Vec<Notice>,
}

/// What a caller can ask.
impl GroupState {
    pub fn own_failure(&self) -> Option<Error> {
        self.own.clone()
    }

    pub fn has_only_withdrawn(&self) -> bool {
        self.has_withdrawn
    }

    pub fn has_failed(&self) -> bool {
        self.own.is_some() || self.fatal.is_some()
    }

    /// Whether a failure has been heard of that is still being checked.
    pub fn is_checking(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The failure that ends the group for everyone, as this rank should report it.
    pub fn fatal(&self) -> Option<Error> {
        let Notice { origin, error, .. } = self.fatal.clone()?;
        Some(match error.kind() {
            // The refusal comes from another rank's `connect`. Here it ends a call that is under way, so it is no
            // refusal.
            _ if error.is_refusal() => error!(Backend by origin, "on rank {origin}: {error}"),
            _ if origin == self.rank => error,
            ErrorKind::Mismatch if error.peer() == Some(self.rank) => error.with_peer(origin),
            // We are not dead, so it is the link between the two that is.
            ErrorKind::PeerLost if error.peer() == Some(self.rank) && !error.has_job_peer() => {
                error!(PeerLost by origin, "rank {origin} lost its connection to rank {}", self.rank)
            }
            ErrorKind::Backend | ErrorKind::Unavailable if error.job_peer().is_none() => {
                error.with_peer(origin).during(format!("on rank {origin}"))
            }
            _ => error,
        })
    }

    /// Why a call that waits for `awaited`, in the given collective if any, cannot expect to finish. `compare` looks for a
    /// mismatch in the last calls of a rank that has left.
    pub fn obstacle(
        &self,
        awaited: Awaited,
        collective: Option<u64>,
        compare: impl Fn(usize, &[Signature]) -> Option<Error>,
    ) -> Option<Error> {
        if self.fatal.is_some() || self.is_checking() {
            return self.fatal();
        }
        let inactive = |peer: usize| {
            let (error, first_missed) = self.inactive.get(&peer)?;
            let is_needed = collective.is_none_or(|sequence| sequence >= *first_missed);
            is_needed.then(|| error.clone())
        };
        let departed = |peer: usize| {
            (self.left.get(&peer).and_then(|calls| compare(peer, calls.as_deref()?)))
                .or_else(|| self.inactive.get(&peer).map(|(error, _)| error.clone()))
                .unwrap_or_else(|| error!(PeerLost by peer, "rank {peer} has left, but this call needs it"))
        };
        let absent = |peer: usize| inactive(peer).or_else(|| self.has_left(peer).then(|| departed(peer)));
        let absence = match awaited {
            Awaited::Rank(peer) => absent(peer),
            Awaited::Link(peer) => inactive(peer),
            Awaited::AnyLink | Awaited::Device => None,
            Awaited::Any if self.first_present().is_some() => None,
            Awaited::Any => absent(usize::from(self.rank == 0)),
        };
        let first_failed_collective =
            self.first_failed_collective.as_ref().filter(|(first, _)| collective >= Some(*first));
        absence.or(first_failed_collective.map(|(_, error)| error.clone()))
    }

    /// The lowest other rank that, for all we know, could still send.
    pub fn first_present(&self) -> Option<usize> {
        self.others().find(|peer| !self.has_left(*peer) && !self.inactive.contains_key(peer))
    }

    /// Returns a rank that has left before making the collective with this sequence number.
    pub fn left_before(&self, sequence: u64) -> Option<usize> {
        let is_behind = |calls: &Vec<Signature>| calls.iter().all(|call| call.sequence() < sequence);
        self.left.iter().find(|(_, calls)| calls.as_ref().is_some_and(is_behind)).map(|entry| *entry.0)
    }

    pub fn has_left(&self, peer: usize) -> bool {
        self.is_known_gone(peer) || self.missing.contains(&peer)
    }

    pub fn is_known_gone(&self, peer: usize) -> bool {
        self.left.contains_key(&peer)
    }

    /// Whether `peer` may yet make a call that needs what this rank has sent it.
    pub(super) fn may_receive(&self, peer: usize) -> bool {
        self.fatal.is_none() && !self.has_left(peer) && !self.inactive.contains_key(&peer)
    }
}

/// What a caller can do.
impl GroupState {
    /// Poisons this rank and tells the others, unless they know already. `first_missed` is the collective that has failed,
    /// or else the next.
    pub(super) fn fail(&mut self, error: Error, first_missed: u64, peers: &Peers) {
        let is_alike = |other: &Error| (other.kind(), other.job_peer()) == (error.kind(), error.job_peer());
        // A death would already have failed the whole group. So an error that repeats an inactive rank's, or names a
        // rank that has left, comes from an orderly stop.
        let stems_from_leaving = self.inactive.values().any(|(theirs, _)| is_alike(theirs))
            || (error.kind() == ErrorKind::PeerLost && error.peer().is_some_and(|peer| self.has_left(peer)));
        if stems_from_leaving {
            return self.poison(error, Scope::Dependants { first_missed }, None);
        }
        let culprit =
            if error.has_job_peer() { error.job_peer() } else { error.peer().and_then(|peer| self.node_of(peer)) };
        let may_be_silent = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost);
        self.poison(error, Scope::Everyone, culprit.filter(|&node| may_be_silent && peers.is_slow(node)));
    }

    /// As [`fail`](Self::fail), for a rank that is in no call and has done its part in all that it made.
    pub fn withdraw(&mut self, reason: Error, first_missed: u64) {
        self.has_withdrawn |= !self.has_failed();
        self.poison(self.fatal().unwrap_or(reason), Scope::Dependants { first_missed }, None);
    }

    /// Ends the group for every rank.
    pub fn raise(&mut self, error: Error) {
        self.learn(Notice { origin: self.rank, error, scope: Scope::Everyone, suspect: None });
    }

    /// Tells the neighbours that this rank has left, and that `calls` were its last collectives.
    pub fn leave(&mut self, calls: Vec<Signature>) {
        if self.last_calls.is_none() {
            self.outbox.push((Destination::Neighbours, Message::Leave { calls: Some(calls.clone()) }));
            self.last_calls = Some(calls);
            self.pending.clear();
            self.votes.stop();
        }
    }

    fn poison(&mut self, error: Error, scope: Scope, suspect: Option<usize>) {
        self.mark_troubled();
        if self.own.is_some() {
            return;
        }
        self.own = Some(error.clone());
        if self.fatal.is_none() {
            let notice = Notice { origin: self.rank, error, scope, suspect };
            self.outbox.push((Destination::Neighbours, Message::Notice(notice.clone())));
            *(if scope == Scope::Everyone { &mut self.fatal } else { &mut self.own_notice }) = Some(notice);
        }
    }
}

/// What the machine does.
impl GroupState {
    pub(super) fn new(rank: usize, members: Arc<Members>, troubled: Arc<AtomicBool>) -> Self {
        let (own, has_withdrawn, own_notice, fatal, pending, first_failed_collective, left, missing, inactive) =
            Default::default();
        let (last_calls, votes, outbox, probes, confirmed) = Default::default();
        Self {
            rank,
            members,
            troubled,
            own,
            has_withdrawn,
            own_notice,
            fatal,
            pending,
            first_failed_collective,
            left,
            missing,
            inactive,
            last_calls,
            votes,
            outbox,
            probes,
            confirmed,
        }
    }

    fn mark_troubled(&self) {
        self.troubled.store(true, Ordering::Release);
    }

    pub(super) fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.members.by_rank.len()).filter(|&peer| peer != self.rank)
    }

    pub(super) fn node_of(&self, rank: usize) -> Option<usize> {
        self.members.by_rank.get(rank).map(|member| member.node)
    }

    /// Whether this rank has not left the group.
    pub(super) fn is_live(&self) -> bool {
        self.last_calls.is_none()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.is_checking() || self.votes.is_running()
    }

    /// Returns the messages that a member must get first, when this rank writes to it for the first time.
    pub(super) fn catch_up_messages(&self) -> impl Iterator<Item = Message> {
        let notices =
            self.fatal.iter().chain(self.pending.iter().map(|pending| &pending.notice)).chain(&self.own_notice);
        let bye = self.last_calls.clone().map(|calls| Message::Leave { calls: Some(calls) });
        notices.cloned().map(Message::Notice).chain(self.votes.summary()).chain(bye)
    }

    pub(super) fn note_liveness(&mut self, peer: usize, liveness: Liveness) {
        if liveness == Liveness::Present {
            self.missing.remove(&peer);
            return;
        }
        self.mark_troubled();
        if matches!(liveness, Liveness::PresumedDead | Liveness::Dead) && !self.left.contains_key(&peer) {
            self.raise(error!(PeerLost by peer, "rank {peer} died: its connection closed without a goodbye"));
        }
        match liveness {
            Liveness::Missing => drop(self.missing.insert(peer)),
            Liveness::Dead | Liveness::Left => drop(self.left.entry(peer).or_default()),
            Liveness::Present | Liveness::PresumedDead => {}
        }
    }

    pub(super) fn receive(&mut self, peer: usize, message: Message) {
        match message {
            // All that matters after leaving is who may still want what this rank has sent.
            Message::Notice(Notice { origin, error, scope, .. }) if !self.is_live() => {
                let failed = if scope == Scope::Everyone { peer } else { origin };
                self.inactive.entry(failed).or_insert((error, 0));
            }
            Message::Notice(notice) if notice.origin < self.members.by_rank.len() => self.learn(notice),
            Message::Shrink(vote, message) if self.is_live() => {
                self.votes.receive(peer, vote, message, &mut self.outbox)
            }
            Message::Leave { calls } => {
                self.mark_troubled();
                let known = self.left.entry(peer).or_default();
                *known = known.take().or(calls);
            }
            Message::Notice(_) | Message::Shrink(..) | Message::Payload(_) => {}
        }
    }

    /// Queues a notice for checking, unless it is known. It is passed on at once, so that all ranks check it at the
    /// same time.
    fn learn(&mut self, notice: Notice) {
        let is_same = |other: &Notice| (other.origin, other.scope) == (notice.origin, notice.scope);
        let is_known = self.pending.iter().any(|pending| is_same(&pending.notice))
            || (notice.scope != Scope::Everyone
                && (notice.origin == self.rank || self.inactive.contains_key(&notice.origin)));
        if self.fatal.is_none() && self.is_live() && !is_known {
            self.mark_troubled();
            self.outbox.push((Destination::Neighbours, Message::Notice(notice.clone())));
            self.pending.push_back(Pending { notice, probed_at: [None; 2] });
        }
    }

    /// Pings `node`, and returns whether it answers once that is known. `step` is an index into `probed_at` of the
    /// first pending notice.
    fn probe(&mut self, step: usize, node: usize, peers: &Peers) -> Option<bool> {
        if Some(node) == self.node_of(self.rank) {
            return Some(true);
        }
        let probed_at = *self.pending[0].probed_at[step].get_or_insert_with(|| {
            self.probes.push(node);
            peers.now
        });
        match peers.contact(node) {
            contact @ Contact::Responsive(_) => contact.has_answered_since(probed_at).then_some(true),
            _ => Some(false),
        }
    }

    /// Returns the first pending notice once it has been checked. If this rank reaches the suspect but not the origin,
    /// the notice is replaced by one that blames the origin.
    fn check(&mut self, peers: &Peers) -> Option<Notice> {
        let notice = self.pending.front()?.notice.clone();
        let (origin, origin_node) = (notice.origin, self.node_of(notice.origin)?);
        let Some(suspect) = notice.suspect.filter(|&node| node < peers.nodes) else { return Some(notice) };
        if !self.probe(0, suspect, peers)? || self.probe(1, origin_node, peers)? {
            return Some(notice);
        }
        let (rank, kind) = (self.rank, notice.error.kind());
        let finding = format!(
            "rank {origin} is cut off: it does not answer rank {rank}, while the rank that it blames does. It reported: {}",
            notice.error
        );
        let error = Error::new(kind, finding).with_peer(origin);
        Some(Notice { origin: rank, error, scope: Scope::Everyone, suspect: Some(origin_node) })
    }

    pub(super) fn tick(&mut self, peers: &Peers) {
        while self.fatal.is_none()
            && let Some(notice) = self.check(peers)
        {
            self.pending.pop_front();
            self.confirmed.push(notice.clone());
            let Scope::Dependants { first_missed } = notice.scope else {
                self.fatal = Some(notice);
                break;
            };
            if self.first_failed_collective.as_ref().is_none_or(|(first, _)| first_missed < *first) {
                self.first_failed_collective = Some((first_missed, notice.error.clone()));
            }
            self.inactive.insert(notice.origin, (notice.error, first_missed));
        }
        if self.fatal.is_some() {
            self.pending.clear();
        }
        if self.votes.is_running() {
            self.step_vote(peers);
        }
    }

    fn step_vote(&mut self, peers: &Peers) {
        // A rank that has forgotten the group may have voted in it before, so its leaving must not make a majority smaller.
        let is_accounted_for = |peer: usize, calls: &Option<_>| {
            calls.is_some() || self.votes.has_state_of(peer) || !peers.has_forgotten(self.members.by_rank[peer])
        };
        let gone = self.left.iter().filter(|(peer, calls)| is_accounted_for(**peer, calls));
        let gone = gone.map(|(&peer, _)| (peer, self.votes.state_of(peer))).collect();
        let contact = |peer: usize| {
            if self.left.contains_key(&peer) {
                Contact::Expired
            } else {
                peers.contact(self.members.by_rank[peer].node)
            }
        };
        let view = View { now: peers.now, reply_timeout: peers.reply_timeout, gone, contact: &contact };
        self.votes.step(&view, &mut self.outbox);
    }
}
