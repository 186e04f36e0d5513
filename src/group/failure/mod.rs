//! All that a rank knows about failures, as one state machine. It has no sockets and no clock: the control thread and the
//! callers tell it what has happened and when, and the control thread carries out its [`Action`]s.
//! `docs/architecture.md` draws it.

mod group;
mod message;
mod peer;
mod peers;
mod shrinking;
#[cfg(test)]
mod simulation;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use self::group::To;
pub(crate) use self::group::{Awaited, GroupState};
#[cfg(test)]
pub(crate) use self::message::Voting;
pub(crate) use self::message::{Doing, Frame, Greeting, Member, Members, Message, Notice, Packet, Post, Reach, Status};
use self::peer::Peer;
pub(crate) use self::peer::{DIAL_TIMEOUT, Progress, link_timeout};
use self::peers::Peers;
use crate::group::consensus::{Ballot, Consensus, Contact, Outcome};
use crate::types::error::Error;

/// How often the machine looks again while it waits for an answer.
const TICK: Duration = Duration::from_millis(25);
/// If the machine is run later than this after it was due, then this process was stopped or starved. The rest of that
/// time is not counted, or the process would blame the others for its own absence.
const LONGEST_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) enum Action {
    /// Opens a link in place of any earlier one, and reports its [`Progress`].
    Dial {
        node: usize,
        greeting: Greeting,
    },
    Write {
        node: usize,
        frame: Frame,
    },
    /// Resets the link that we dialled. A FIN would say that we have died.
    Close {
        node: usize,
    },
    Deliver {
        from: Member,
        context_id: u64,
        post: Post,
    },
    ReportFailure {
        context_id: u64,
        notice: Notice,
    },
    /// A member has left the group at `context_id`.
    ReportDeparture {
        from: Member,
        context_id: u64,
    },
    ReportSilence {
        node: usize,
        is_refusing: bool,
    },
    ReportReturn {
        node: usize,
    },
    /// Nothing more will come from this node.
    ReportGone {
        node: usize,
    },
}

pub(crate) struct Machine {
    node: usize,
    peers: Peers,
    /// By context id, from joining until the group is forgotten, which may be a while after leaving it.
    groups: BTreeMap<u64, GroupState>,
    /// Contexts whose groups are not there yet, and what has come for them.
    reserved: BTreeMap<u64, Vec<(Member, Message)>>,
    next_context_id: u64,
    /// See [`Packet::Forgotten`].
    forgotten: Option<u64>,
    has_said_goodbye: bool,
    time_lost: Duration,
    due: Option<Duration>,
    /// To be carried out in order.
    pub actions: Vec<Action>,
}

/// The ranks that hear first of a rank's death. With those at powers of two a notice reaches all in a few steps, whoever
/// has died. In a group of up to 9 they are all the others.
fn watchers(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    let distances = (0..usize::BITS).map(|power| 1 << power).chain([3]).filter(move |&distance| distance < size);
    distances.flat_map(move |distance| [(rank + distance) % size, (rank + size - distance) % size])
}

/// Time. Each use of the machine is `advance`, then any changes, then `tick`.
impl Machine {
    pub fn new(node: usize, nodes: usize, host_timeout: Duration) -> Self {
        let peers = Peers::new(nodes, host_timeout);
        let (groups, reserved, next_context_id, forgotten, has_said_goodbye, time_lost, due, actions) =
            Default::default();
        Self { node, peers, groups, reserved, next_context_id, forgotten, has_said_goodbye, time_lost, due, actions }
    }

    pub fn advance(&mut self, clock: Duration) {
        let now = clock.saturating_sub(self.time_lost);
        let counted = self.due.map_or(now, |due| now.min(due.saturating_add(LONGEST_DELAY)));
        self.time_lost += now - counted;
        self.peers.now = self.peers.now.max(counted);
    }

    /// By when, on the caller's clock, the machine has to be run even if nothing happens.
    pub fn due(&self) -> Option<Duration> {
        self.due.map(|due| due.saturating_add(self.time_lost))
    }

    pub fn tick(&mut self) {
        let (now, host_timeout) = (self.peers.now, self.peers.host_timeout);
        for (&node, peer) in &mut self.peers.known {
            let Some(standing) = peer.review(now) else { continue };
            self.actions.extend(peer.is_gone().then_some(Action::ReportGone { node }));
            for group in self.groups.values_mut() {
                group.members.rank_of_node(node).inspect(|&rank| group.note_standing(rank, standing));
            }
        }
        // Before the peers acknowledge anything, so that an answer to a message comes before its acknowledgement.
        let mut context_ids = Vec::new();
        for (&context_id, group) in &mut self.groups {
            group.tick(&self.peers);
            self.actions.extend(group.news.drain(..).map(|notice| Action::ReportFailure { context_id, notice }));
            context_ids.extend((!group.outbox.is_empty() || !group.probes.is_empty()).then_some(context_id));
        }
        context_ids.into_iter().for_each(|context_id| self.dispatch(context_id));

        let mut is_waiting = self.groups.values().any(GroupState::is_busy);
        self.due = None;
        for (&node, peer) in &mut self.peers.known {
            let needs = |group: &GroupState| {
                group.is_live() && group.members.rank_of_node(node).is_some_and(|rank| !group.is_known_gone(rank))
            };
            let due = peer.tick(now, host_timeout, || self.groups.values().any(needs), &mut self.actions);
            self.due = self.due.into_iter().chain(due).min();
            is_waiting |= peer.owes_since().is_some_and(|since| now - since < self.peers.patience);
        }
        self.due = self.due.into_iter().chain(is_waiting.then_some(now + TICK)).min();
    }

    fn dispatch(&mut self, context_id: u64) {
        let Some(group) = self.groups.get_mut(&context_id) else { return };
        let members = Arc::clone(&group.members);
        let (outbox, probes) = (std::mem::take(&mut group.outbox), std::mem::take(&mut group.probes));
        for (to, message) in outbox {
            let ranks = match to {
                To::Rank(rank) => vec![rank],
                To::Neighbours => self.peers.known.keys().filter_map(|&node| members.rank_of_node(node)).collect(),
            };
            ranks.into_iter().for_each(|rank| self.write(context_id, members.by_rank[rank], message.clone()));
        }
        probes.into_iter().for_each(|node| self.ping(node));
    }
}

/// Links.
impl Machine {
    /// A node's first packets bring it up to date, so from then on it has been told all that this rank has done.
    fn meet(&mut self, node: usize) {
        if node == self.node || node >= self.peers.nodes || self.peers.known.contains_key(&node) {
            return;
        }
        let mut packets: Vec<_> =
            self.forgotten.map(|context_id| Packet::Forgotten { context_id }).into_iter().collect();
        for (&from, group) in &self.groups {
            if let Some(to) = group.members.rank_of_node(node).map(|rank| group.members.by_rank[rank].context_id) {
                packets.extend(group.introduction().map(Box::new).map(|message| Packet::Letter { from, to, message }));
            }
        }
        packets.extend(self.has_said_goodbye.then_some(Packet::Goodbye));
        self.peers.known.insert(node, Peer::new(node, self.peers.now));
        packets.into_iter().for_each(|packet| self.send(node, packet));
    }

    fn send(&mut self, node: usize, packet: Packet) {
        self.meet(node);
        if let Some(peer) = self.peers.known.get_mut(&node) {
            peer.send(packet, self.peers.now, &mut self.actions);
        }
    }

    /// Makes sure that there is a link to `node`, and that its silence would be noticed.
    pub fn ping(&mut self, node: usize) {
        self.send(node, Packet::Ping);
    }

    pub fn write(&mut self, from: u64, to: Member, message: Message) {
        if to.node == self.node {
            return self.deliver(Member { node: self.node, context_id: from }, to.context_id, message);
        }
        self.send(to.node, Packet::Letter { from, to: to.context_id, message: Box::new(message) });
    }

    pub fn progress(&mut self, node: usize, serial: u64, progress: Progress) {
        if let Some(peer) = self.peers.known.get_mut(&node) {
            peer.progress((serial, progress), self.peers.now, self.peers.host_timeout, &mut self.actions);
        }
        if progress == Progress::Connected {
            self.peers.update_patience();
        }
    }

    /// Returns whether to keep this link from `node`, in place of any earlier one.
    pub fn greet(&mut self, node: usize, greeting: Greeting) -> bool {
        self.meet(node);
        self.peers.known.get_mut(&node).is_some_and(|peer| peer.greet(greeting, self.peers.now))
    }

    pub fn receive(&mut self, node: usize, frame: Frame) {
        let Some(peer) = self.peers.known.get_mut(&node) else { return };
        match peer.receive(frame, self.peers.now, &mut self.actions) {
            Some(Packet::Forgotten { context_id }) => peer.forgotten = Some(context_id),
            Some(Packet::Letter { from, to, message }) => self.deliver(Member { node, context_id: from }, to, *message),
            Some(Packet::Ping | Packet::Goodbye) | None => {}
        }
    }

    /// The link from `node` has ended with a FIN. Any other end means nothing, since it will dial again.
    pub fn hang_up(&mut self, node: usize) {
        if let Some(peer) = self.peers.known.get_mut(&node) {
            peer.hang_up(self.peers.now, &mut self.actions);
        }
    }

    fn deliver(&mut self, from: Member, context_id: u64, message: Message) {
        let is_question = matches!(message, Message::Post(Post::Ask { .. }));
        if let Some(early) = self.reserved.get_mut(&context_id).filter(|_| !is_question) {
            return early.push((from, message));
        }
        // Answering an answer could go on for ever.
        let wants_answer = is_question
            || matches!(message, Message::Post(Post::Parcel { .. }) | Message::Shrink(_, message::Voting::Motion(_)));
        if wants_answer && !self.groups.contains_key(&context_id) && !self.reserved.contains_key(&context_id) {
            self.write(context_id, from, Message::Bye { calls: None });
        }
        self.actions
            .extend(matches!(message, Message::Bye { .. }).then_some(Action::ReportDeparture { from, context_id }));
        match (message, self.groups.get_mut(&context_id)) {
            (Message::Post(post), _) => self.actions.push(Action::Deliver { from, context_id, post }),
            (message, Some(group)) => group.members.rank_of(from).map_or((), |peer| group.hear(peer, message)),
            (_, None) => {}
        }
    }

    pub fn say_goodbye(&mut self) {
        self.has_said_goodbye = true;
        for peer in self.peers.known.values_mut() {
            peer.send(Packet::Goodbye, self.peers.now, &mut self.actions);
        }
    }
}

/// Groups.
impl Machine {
    /// What comes for the context id is kept until it is joined or released.
    pub fn reserve(&mut self) -> u64 {
        self.reserved.insert(self.next_context_id, Vec::new());
        self.next_context_id += 1;
        self.next_context_id - 1
    }

    pub fn is_reserved(&self, context_id: u64) -> bool {
        self.reserved.contains_key(&context_id)
    }

    pub fn release(&mut self, context_id: u64) {
        self.reserved
            .remove(&context_id)
            .into_iter()
            .flatten()
            .for_each(|(from, message)| self.deliver(from, context_id, message));
    }

    pub fn join(&mut self, members: Arc<Members>, rank: usize, troubled: Arc<AtomicBool>) {
        let (context_id, size) = (members.by_rank[rank].context_id, members.by_rank.len());
        self.groups.insert(context_id, GroupState::new(rank, Arc::clone(&members), troubled));
        self.release(context_id);
        watchers(rank, size).for_each(|watcher| self.meet(members.by_rank[watcher].node));
        let Some(group) = self.groups.get_mut(&context_id) else { return };
        for (&node, peer) in &self.peers.known {
            members.rank_of_node(node).inspect(|&rank| group.note_standing(rank, peer.standing()));
        }
    }

    pub fn forget(&mut self, context_id: u64) {
        self.dispatch(context_id);
        if self.groups.remove(&context_id).is_some_and(|group| group.shrinking.summary().next().is_some()) {
            self.forgotten = self.forgotten.max(Some(context_id));
        }
    }

    pub fn group(&self, context_id: u64) -> Option<&GroupState> {
        self.groups.get(&context_id)
    }

    pub fn group_mut(&mut self, context_id: u64) -> Option<&mut GroupState> {
        self.groups.get_mut(&context_id)
    }

    /// See [`GroupState::fail`].
    pub fn fail(&mut self, context_id: u64, error: Error, first_missed: u64) {
        if let Some(group) = self.groups.get_mut(&context_id) {
            group.fail(error, first_missed, &self.peers);
        }
    }

    pub fn begin_vote(
        &mut self,
        context_id: u64,
        vote: u32,
        candidates: Vec<usize>,
        ballot: Ballot,
        timeout: Duration,
    ) {
        if let Some(group) = self.groups.get_mut(&context_id).filter(|group| group.is_live()) {
            group.shrinking.begin(vote, Consensus::new(group.rank, candidates, ballot, self.peers.now, timeout));
        }
    }

    pub fn outcome(&self, context_id: u64, vote: u32) -> Option<Outcome> {
        self.groups.get(&context_id)?.shrinking.outcome(vote)
    }
}

/// What callers and the control thread can ask about other ranks.
impl Machine {
    /// How long an answer may take.
    pub fn patience(&self) -> Duration {
        self.peers.patience
    }

    /// A rank of the group that would not yet see this one die.
    pub fn first_unlinked(&self, context_id: u64) -> Option<usize> {
        let group = self.groups.get(&context_id)?;
        let members = &group.members.by_rank;
        let is_linked = |rank: usize| self.peers.known.get(&members[rank].node).is_some_and(Peer::is_open);
        watchers(group.rank, members.len()).find(|&rank| !is_linked(rank) && !group.has_left(rank))
    }

    /// The awaited rank, or else any that may be needed, if its host has been out of reach for the host timeout.
    pub fn expired(&self, context_id: u64, awaited: Awaited) -> Option<usize> {
        let group = self.groups.get(&context_id)?;
        let is_expired = |&rank: &usize| group.node_of(rank).is_some_and(|node| self.peers.is_expired(node));
        match awaited.rank() {
            Some(rank) => Some(rank).filter(is_expired),
            None => group.others().filter(|&rank| !group.has_left(rank)).find(is_expired),
        }
    }

    /// Whether `peer` may yet make a call that needs what this rank has sent it, and is not past waiting for.
    pub fn may_receive(&self, context_id: u64, peer: usize) -> bool {
        let is_awaited = |group: &GroupState| group.node_of(peer).is_some_and(|node| !self.peers.is_expired(node));
        self.groups.get(&context_id).is_some_and(|group| group.may_receive(peer) && is_awaited(group))
    }

    /// The nodes that may need a parcel which they have not acknowledged.
    pub fn nodes_owed_parcels(&self) -> impl Iterator<Item = usize> {
        let is_needed = |node: usize, packet: &Packet| match packet {
            Packet::Letter { from, message, .. } if matches!(**message, Message::Post(Post::Parcel { .. })) => {
                let may_receive =
                    |group: &GroupState| group.members.rank_of_node(node).is_some_and(|rank| group.may_receive(rank));
                self.groups.get(from).is_none_or(may_receive)
            }
            _ => false,
        };
        let owed = self
            .peers
            .known
            .iter()
            .filter(move |(node, peer)| peer.unacknowledged().any(|packet| is_needed(**node, packet)));
        owed.map(|entry| *entry.0)
            .filter(|&node| !matches!(self.peers.contact(node), Contact::Refusing | Contact::Expired))
    }

    /// The nodes that have packets to come and are not known to be out of reach.
    pub fn nodes_owed_packets(&self) -> impl Iterator<Item = usize> {
        let is_owed = |peer: &Peer| peer.owes_since().is_some() && peer.unreachable_since().is_none();
        self.peers.known.iter().filter(move |(_, peer)| is_owed(peer)).map(|entry| *entry.0)
    }
}
