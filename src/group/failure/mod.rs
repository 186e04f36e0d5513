//! All that a rank knows about failures, as one state machine. It has no sockets and no clock: the control thread and
//! the program's threads tell it what has happened and when, and the control thread carries out its [`Action`]s.
//! `docs/architecture.md` draws it.
//!
//! The [`Machine`] has a [`Peer`] for each other rank that it talks to, and a [`GroupState`] for each of its groups.
//! Throughout, a *node* is a rank of the job, and not a host, while a *rank* is a rank of one group.

mod group;
mod members;
mod message;
mod peer;
mod peers;
#[cfg(test)]
mod simulation;
mod votes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub(crate) use self::group::{Awaited, GroupState};
pub(crate) use self::members::{Member, Members};
use self::message::Destination;
#[cfg(test)]
pub(crate) use self::message::VoteMessage;
pub(crate) use self::message::{Frame, LinkHeader, Message, Notice, Packet, Payload, Scope, Status, WaitState};
use self::peer::Peer;
pub(crate) use self::peer::{DIAL_TIMEOUT, LinkUpdate, link_timeout};
use self::peers::Peers;
use crate::group::consensus::{Consensus, Contact, Outcome, ShrinkInput};
use crate::types::error::Error;

/// How often the machine looks again while it waits for an answer.
const TICK: Duration = Duration::from_millis(25);
/// If the machine is run later than this after it was due, then this process was stopped or starved. The rest of that
/// time is not counted, or the process would blame the others for its own absence.
const LONGEST_DELAY: Duration = Duration::from_millis(100);

/// Something that the machine needs the control thread to do.
#[derive(Debug)]
pub(crate) enum Action {
    /// Opens a link in place of any earlier one, and reports each [`LinkUpdate`] on it.
    Dial {
        node: usize,
        header: LinkHeader,
    },
    Write {
        node: usize,
        frame: Frame,
    },
    /// Resets the link that we dialled. A FIN would say that we have died.
    Close {
        node: usize,
    },
    /// Hands a payload to the group with `context_id`.
    Deliver {
        from: Member,
        context_id: u64,
        payload: Payload,
    },
    /// A notice of a failure has been checked, and has taken effect in the group with `context_id`.
    ReportFailure {
        context_id: u64,
        notice: Notice,
    },
    /// A member has left the group with `context_id`.
    ReportDeparture {
        from: Member,
        context_id: u64,
    },
    /// A node that this rank needs has been out of reach for long enough to warn of it.
    ReportSilence {
        node: usize,
        is_refusing: bool,
    },
    /// A node whose silence was reported can be reached again.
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
    /// The groups by context id. Each stays from joining until it is forgotten, which may be a while after leaving it.
    groups: BTreeMap<u64, GroupState>,
    /// The context ids whose groups have not been joined yet, and the messages that have come for them.
    reserved: BTreeMap<u64, Vec<(Member, Message)>>,
    next_context_id: u64,
    /// The highest context id whose votes this rank has forgotten. See [`Packet::Forgotten`].
    forgotten: Option<u64>,
    has_said_goodbye: bool,
    /// How much of the caller's clock has not been counted. See [`LONGEST_DELAY`].
    time_lost: Duration,
    due: Option<Duration>,
    /// What the control thread has to do, in order.
    pub actions: Vec<Action>,
}

/// Returns the ranks that hear first of the death of `rank`. Since their distances from it include every power of two,
/// a notice reaches all ranks in a few steps, whoever has died. In a group of up to 9 they are all the other ranks.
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

    /// Acts on all changes and timeouts so far, and works out when the machine is next due.
    pub fn tick(&mut self) {
        let (now, host_timeout) = (self.peers.now, self.peers.host_timeout);
        for (&node, peer) in &mut self.peers.known {
            let Some(liveness) = peer.update_liveness(now) else { continue };
            self.actions.extend(peer.is_gone().then_some(Action::ReportGone { node }));
            for group in self.groups.values_mut() {
                group.members.rank_of_node(node).inspect(|&rank| group.note_liveness(rank, liveness));
            }
        }
        // The groups run before the peers acknowledge anything, so that an answer to a message comes before its
        // acknowledgement.
        let mut context_ids = Vec::new();
        for (&context_id, group) in &mut self.groups {
            group.tick(&self.peers);
            self.actions.extend(group.confirmed.drain(..).map(|notice| Action::ReportFailure { context_id, notice }));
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
            is_waiting |= peer.owes_since().is_some_and(|since| now - since < self.peers.reply_timeout);
        }
        self.due = self.due.into_iter().chain(is_waiting.then_some(now + TICK)).min();
    }

    /// Sends the messages and pings that a group has queued.
    fn dispatch(&mut self, context_id: u64) {
        let Some(group) = self.groups.get_mut(&context_id) else { return };
        let members = Arc::clone(&group.members);
        let (outbox, probes) = (std::mem::take(&mut group.outbox), std::mem::take(&mut group.probes));
        for (to, message) in outbox {
            let ranks = match to {
                Destination::Rank(rank) => vec![rank],
                Destination::Neighbours => {
                    self.peers.known.keys().filter_map(|&node| members.rank_of_node(node)).collect()
                }
            };
            ranks.into_iter().for_each(|rank| self.write(context_id, members.by_rank[rank], message.clone()));
        }
        probes.into_iter().for_each(|node| self.ping(node));
    }
}

/// Links.
impl Machine {
    /// Starts to keep a link to `node`, if there is none yet. The first packets bring the node up to date, so from then
    /// on it has been told all that this rank has done.
    fn add_peer(&mut self, node: usize) {
        if node == self.node || node >= self.peers.nodes || self.peers.known.contains_key(&node) {
            return;
        }
        let mut packets: Vec<_> =
            self.forgotten.map(|context_id| Packet::Forgotten { context_id }).into_iter().collect();
        for (&from, group) in &self.groups {
            if let Some(to) = group.members.rank_of_node(node).map(|rank| group.members.by_rank[rank].context_id) {
                packets.extend(group.catch_up_messages().map(Box::new).map(|message| Packet::Message {
                    from,
                    to,
                    message,
                }));
            }
        }
        packets.extend(self.has_said_goodbye.then_some(Packet::Goodbye));
        self.peers.known.insert(node, Peer::new(node, self.peers.now));
        packets.into_iter().for_each(|packet| self.send(node, packet));
    }

    fn send(&mut self, node: usize, packet: Packet) {
        self.add_peer(node);
        if let Some(peer) = self.peers.known.get_mut(&node) {
            peer.send(packet, self.peers.now, &mut self.actions);
        }
    }

    /// Makes sure that there is a link to `node`, and that its silence would be noticed.
    pub fn ping(&mut self, node: usize) {
        self.send(node, Packet::Ping);
    }

    /// Sends `message` from this rank's group with the context id `from`.
    pub fn write(&mut self, from: u64, to: Member, message: Message) {
        if to.node == self.node {
            return self.deliver(Member { node: self.node, context_id: from }, to.context_id, message);
        }
        self.send(to.node, Packet::Message { from, to: to.context_id, message: Box::new(message) });
    }

    /// Takes news of the link with the given serial number that this rank has dialled to `node`.
    pub fn update_link(&mut self, node: usize, serial: u64, update: LinkUpdate) {
        if let Some(peer) = self.peers.known.get_mut(&node) {
            peer.update_link((serial, update), self.peers.now, self.peers.host_timeout, &mut self.actions);
        }
        if update == LinkUpdate::Connected {
            self.peers.update_reply_timeout();
        }
    }

    /// Returns whether to keep this link from `node`, in place of any earlier one.
    pub fn accept_link(&mut self, node: usize, header: LinkHeader) -> bool {
        self.add_peer(node);
        self.peers.known.get_mut(&node).is_some_and(|peer| peer.accept_link(header, self.peers.now))
    }

    pub fn receive(&mut self, node: usize, frame: Frame) {
        let Some(peer) = self.peers.known.get_mut(&node) else { return };
        match peer.receive(frame, self.peers.now, &mut self.actions) {
            Some(Packet::Forgotten { context_id }) => peer.forgotten = Some(context_id),
            Some(Packet::Message { from, to, message }) => {
                self.deliver(Member { node, context_id: from }, to, *message)
            }
            Some(Packet::Ping | Packet::Goodbye) | None => {}
        }
    }

    /// Notes that the link from `node` has ended with a FIN. Any other end means nothing, since the node will dial
    /// again.
    pub fn hang_up(&mut self, node: usize) {
        if let Some(peer) = self.peers.known.get_mut(&node) {
            peer.hang_up(self.peers.now, &mut self.actions);
        }
    }

    fn deliver(&mut self, from: Member, context_id: u64, message: Message) {
        let is_status_request = matches!(message, Message::Payload(Payload::StatusRequest { .. }));
        if let Some(queued) = self.reserved.get_mut(&context_id).filter(|_| !is_status_request) {
            return queued.push((from, message));
        }
        // Only requests are told that the group is gone, since answering an answer could go on for ever.
        let wants_answer = is_status_request
            || matches!(
                message,
                Message::Payload(Payload::Exchange { .. }) | Message::Shrink(_, message::VoteMessage::Paxos(_))
            );
        if wants_answer && !self.groups.contains_key(&context_id) && !self.reserved.contains_key(&context_id) {
            self.write(context_id, from, Message::Leave { calls: None });
        }
        self.actions
            .extend(matches!(message, Message::Leave { .. }).then_some(Action::ReportDeparture { from, context_id }));
        match (message, self.groups.get_mut(&context_id)) {
            (Message::Payload(payload), _) => self.actions.push(Action::Deliver { from, context_id, payload }),
            (message, Some(group)) => group.members.rank_of(from).map_or((), |peer| group.receive(peer, message)),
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
    /// Returns a new context id. Messages for it are kept until it is joined or released.
    pub fn reserve(&mut self) -> u64 {
        self.reserved.insert(self.next_context_id, Vec::new());
        self.next_context_id += 1;
        self.next_context_id - 1
    }

    pub fn is_reserved(&self, context_id: u64) -> bool {
        self.reserved.contains_key(&context_id)
    }

    /// Ends the reservation of a context id, and delivers the messages that were kept for it.
    pub fn release(&mut self, context_id: u64) {
        self.reserved
            .remove(&context_id)
            .into_iter()
            .flatten()
            .for_each(|(from, message)| self.deliver(from, context_id, message));
    }

    /// Joins a group as `rank`. The machine sets `troubled` once any of the group's ranks fails or leaves.
    pub fn join(&mut self, members: Arc<Members>, rank: usize, troubled: Arc<AtomicBool>) {
        let (context_id, size) = (members.by_rank[rank].context_id, members.by_rank.len());
        self.groups.insert(context_id, GroupState::new(rank, Arc::clone(&members), troubled));
        self.release(context_id);
        watchers(rank, size).for_each(|watcher| self.add_peer(members.by_rank[watcher].node));
        let Some(group) = self.groups.get_mut(&context_id) else { return };
        for (&node, peer) in &self.peers.known {
            members.rank_of_node(node).inspect(|&rank| group.note_liveness(rank, peer.liveness()));
        }
    }

    /// Drops all state of a group, after sending what it has queued.
    pub fn forget(&mut self, context_id: u64) {
        self.dispatch(context_id);
        if self.groups.remove(&context_id).is_some_and(|group| group.votes.summary().next().is_some()) {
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
        input: ShrinkInput,
        timeout: Duration,
    ) {
        if let Some(group) = self.groups.get_mut(&context_id).filter(|group| group.is_live()) {
            group.votes.begin(vote, Consensus::new(group.rank, candidates, input, self.peers.now, timeout));
        }
    }

    pub fn outcome(&self, context_id: u64, vote: u32) -> Option<Outcome> {
        self.groups.get(&context_id)?.votes.outcome(vote)
    }
}

/// What the program's threads and the control thread can ask about other ranks.
impl Machine {
    /// How long an answer may take.
    pub fn reply_timeout(&self) -> Duration {
        self.peers.reply_timeout
    }

    /// Returns one of this rank's [`watchers`] that has no link from it yet, and so would not see it die.
    pub fn first_unlinked(&self, context_id: u64) -> Option<usize> {
        let group = self.groups.get(&context_id)?;
        let members = &group.members.by_rank;
        let is_linked = |rank: usize| self.peers.known.get(&members[rank].node).is_some_and(Peer::is_open);
        watchers(group.rank, members.len()).find(|&rank| !is_linked(rank) && !group.has_left(rank))
    }

    /// Returns the awaited rank if its host has been out of reach for the host timeout. If no particular rank is
    /// awaited, this looks at all that have not left.
    pub fn expired(&self, context_id: u64, awaited: Awaited) -> Option<usize> {
        let group = self.groups.get(&context_id)?;
        let is_expired = |&rank: &usize| group.node_of(rank).is_some_and(|node| self.peers.is_expired(node));
        match awaited.rank() {
            Some(rank) => Some(rank).filter(is_expired),
            None => group.others().filter(|&rank| !group.has_left(rank)).find(is_expired),
        }
    }

    /// Whether `peer` may yet make a call that needs what this rank has sent it, and the host timeout has not passed
    /// for it.
    pub fn may_receive(&self, context_id: u64, peer: usize) -> bool {
        let is_awaited = |group: &GroupState| group.node_of(peer).is_some_and(|node| !self.peers.is_expired(node));
        self.groups.get(&context_id).is_some_and(|group| group.may_receive(peer) && is_awaited(group))
    }

    /// Returns the nodes that may need a step of an exchange which they have not acknowledged.
    pub fn nodes_owed_exchange_data(&self) -> impl Iterator<Item = usize> {
        let is_needed = |node: usize, packet: &Packet| match packet {
            Packet::Message { from, message, .. }
                if matches!(**message, Message::Payload(Payload::Exchange { .. })) =>
            {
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

    /// Returns the nodes that have packets to acknowledge and are not known to be out of reach.
    pub fn nodes_owed_packets(&self) -> impl Iterator<Item = usize> {
        let is_owed = |peer: &Peer| peer.owes_since().is_some() && peer.unreachable_since().is_none();
        self.peers.known.iter().filter(move |(_, peer)| is_owed(peer)).map(|entry| *entry.0)
    }
}
