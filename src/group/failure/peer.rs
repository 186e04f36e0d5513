//! What this rank knows of one other rank of the job, and the link over which it writes to it.

use std::collections::VecDeque;
use std::time::Duration;

use super::Action;
use super::message::{Frame, LinkHeader, Packet};
use crate::group::consensus::Contact;

/// How long a dial may take. The kernel waits ever longer between its own tries, so dialling again finds a healed
/// network sooner.
pub(crate) const DIAL_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_RETRY_AFTER: Duration = Duration::from_millis(1);
const RETRY_AT_LEAST_EVERY: Duration = Duration::from_secs(1);
/// How long a change has to last before anything is made of it. A rank's goodbye may come after its port has closed.
const SETTLING_TIME: Duration = Duration::from_secs(1);

/// How long the kernel may try to deliver on a control link, before the link is given up and dialled again.
pub(crate) fn link_timeout(host_timeout: Duration) -> Duration {
    (host_timeout / 2).clamp(Duration::from_secs(1), Duration::from_secs(10))
}

/// Whether a peer can be reached. `docs/architecture.md` draws the transitions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// The peer's kernel answers, although its process may be stopped.
    Alive,
    /// Dialling the peer fails. This proves nothing: a firewall can drop, refuse and reset on behalf of a rank that is
    /// well.
    Unreachable {
        since: Duration,
        is_refusing: bool,
    },
    /// The link that the peer dialled has ended with a FIN, and with no goodbye.
    HungUp,
    /// The peer has hung up, and then its port was found closed.
    Dead,
    Left,
}

/// What a peer's state means for its groups.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Liveness {
    Present,
    /// The peer's port is closed, and it never had a link to us over which we would have heard why.
    Missing,
    /// The peer hung up a while ago, but its port cannot be tried.
    PresumedDead,
    Dead,
    Left,
}

/// What happens on the link that we dial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum LinkUpdate {
    /// The kernels have made the connection.
    Connected,
    Accepted,
    /// The port is closed, or belongs to another program now.
    Refused,
    /// The host did not answer, or there is no route to it.
    Silence,
    Reset,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Closed { retry_at: Duration },
    Dialling { since: Duration },
    Connected,
    Open,
}

pub(super) struct Peer {
    node: usize,
    state: State,
    changed_at: Duration,
    has_warned: bool,
    /// What the groups that the peer is in were last told about it.
    liveness: Liveness,
    /// The highest context id whose votes the peer has forgotten. See [`Packet::Forgotten`].
    pub forgotten: Option<u64>,

    link: Link,
    serial: u64,
    retry_after: Duration,
    /// How long the last connection took to make, which is one round trip.
    pub round_trip: Duration,
    /// The packets that the peer has yet to acknowledge, and when each was queued.
    backlog: VecDeque<(Packet, Duration)>,
    acknowledged: u64,
    /// When the latest packet that the peer has acknowledged was queued.
    answered_at: Option<Duration>,

    /// The header of the peer's latest link to us.
    header: Option<LinkHeader>,
    /// Whether the peer has ever sent [`Frame::Ready`].
    was_ready: bool,
    received: u64,
    /// The count in our last `Ack` on the current link.
    last_ack: u64,
}

impl Peer {
    pub fn new(node: usize, now: Duration) -> Self {
        Self {
            node,
            state: State::Alive,
            changed_at: now,
            has_warned: false,
            liveness: Liveness::Present,
            forgotten: None,
            link: Link::Closed { retry_at: now },
            serial: 0,
            retry_after: Duration::ZERO,
            round_trip: Duration::ZERO,
            backlog: VecDeque::new(),
            acknowledged: 0,
            answered_at: None,
            header: None,
            was_ready: false,
            received: 0,
            last_ack: 0,
        }
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.state, State::Dead | State::Left)
    }

    pub fn is_open(&self) -> bool {
        self.link == Link::Open
    }

    pub fn liveness(&self) -> Liveness {
        self.liveness
    }

    pub fn unacknowledged(&self) -> impl Iterator<Item = &Packet> {
        self.backlog.iter().map(|entry| &entry.0)
    }

    /// Returns when the oldest packet that is still unacknowledged was queued.
    pub fn owes_since(&self) -> Option<Duration> {
        self.backlog.front().map(|entry| entry.1)
    }

    pub fn unreachable_since(&self) -> Option<Duration> {
        if let State::Unreachable { since, .. } = self.state { Some(since) } else { None }
    }

    pub fn contact(&self, now: Duration, reply_timeout: Duration, host_timeout: Duration) -> Contact {
        match self.state {
            State::Dead | State::Left => Contact::Expired,
            State::Unreachable { since, .. } if now - since >= host_timeout => Contact::Expired,
            State::Unreachable { is_refusing: true, .. } => Contact::Refusing,
            State::HungUp if self.liveness == Liveness::PresumedDead => Contact::Refusing,
            State::Unreachable { .. } => Contact::Silent,
            _ if self.owes_since().is_some_and(|since| now - since >= reply_timeout) => Contact::Silent,
            _ => Contact::Responsive(self.answered_at),
        }
    }

    fn change(&mut self, state: State, now: Duration, actions: &mut Vec<Action>) {
        (self.state, self.changed_at) = (state, now);
        if std::mem::take(&mut self.has_warned) && state == State::Alive {
            actions.push(Action::ReportReturn { node: self.node });
        }
        if self.is_gone() {
            self.backlog = VecDeque::new();
            self.close(now, actions);
        }
    }

    fn write(&self, frame: Frame, actions: &mut Vec<Action>) {
        if !matches!(self.link, Link::Closed { .. }) {
            actions.push(Action::Write { node: self.node, frame });
        }
    }

    pub fn send(&mut self, packet: Packet, now: Duration, actions: &mut Vec<Action>) {
        if !self.is_gone() {
            self.write(Frame::Packet(self.acknowledged + self.backlog.len() as u64, packet.clone()), actions);
            self.backlog.push_back((packet, now));
        }
    }

    fn close(&mut self, retry_at: Duration, actions: &mut Vec<Action>) {
        self.link = Link::Closed { retry_at };
        actions.push(Action::Close { node: self.node });
    }

    fn dial(&mut self, now: Duration, actions: &mut Vec<Action>) {
        (self.link, self.serial, self.last_ack) = (Link::Dialling { since: now }, self.serial + 1, 0);
        let header = LinkHeader { serial: self.serial, packets: self.acknowledged + self.backlog.len() as u64 };
        actions.push(Action::Dial { node: self.node, header });
        for (number, (packet, _)) in (self.acknowledged..).zip(&self.backlog) {
            self.write(Frame::Packet(number, packet.clone()), actions);
        }
    }

    pub fn update_link(
        &mut self,
        (serial, update): (u64, LinkUpdate),
        now: Duration,
        host_timeout: Duration,
        actions: &mut Vec<Action>,
    ) {
        let began = match self.link {
            Link::Closed { .. } => return,
            _ if serial != self.serial => return,
            Link::Dialling { since } => since,
            _ if update == LinkUpdate::Silence => now.saturating_sub(link_timeout(host_timeout)),
            _ => now,
        };
        match update {
            LinkUpdate::Connected => (self.link, self.round_trip) = (Link::Connected, now - began),
            LinkUpdate::Accepted => {
                (self.link, self.retry_after) = (Link::Open, Duration::ZERO);
                self.write(Frame::Ready, actions);
            }
            LinkUpdate::Refused | LinkUpdate::Silence | LinkUpdate::Reset => {
                self.close(now.max(began + self.retry_after), actions);
                self.retry_after = (2 * self.retry_after).clamp(FIRST_RETRY_AFTER, RETRY_AT_LEAST_EVERY);
            }
        }
        let is_refusing = update == LinkUpdate::Refused;
        match (self.state, update) {
            // A port that was closed may have been opened by another program, so then a connection is not enough.
            (State::Unreachable { is_refusing: false, .. }, LinkUpdate::Connected)
            | (State::Unreachable { .. } | State::HungUp, LinkUpdate::Accepted) => {
                self.change(State::Alive, now, actions)
            }
            (State::HungUp, LinkUpdate::Refused) => self.change(State::Dead, now, actions),
            (State::Alive, LinkUpdate::Refused | LinkUpdate::Silence) => {
                self.change(State::Unreachable { since: began, is_refusing }, now, actions);
            }
            (State::Unreachable { since, .. }, LinkUpdate::Refused | LinkUpdate::Silence) => {
                self.state = State::Unreachable { since, is_refusing };
            }
            _ => {}
        }
    }

    /// Takes the header of a link that the peer has dialled. Returns whether that link is the peer's latest.
    pub fn accept_link(&mut self, header: LinkHeader, now: Duration) -> bool {
        let is_latest = !self.is_gone() && self.header.is_none_or(|last| header.serial > last.serial);
        if is_latest {
            self.header = Some(header);
            if self.unreachable_since().is_some() && !matches!(self.link, Link::Connected) {
                self.link = Link::Closed { retry_at: now };
            }
        }
        is_latest
    }

    /// Returns the packet in the frame, unless that has come before.
    pub fn receive(&mut self, frame: Frame, now: Duration, actions: &mut Vec<Action>) -> Option<Packet> {
        match frame {
            _ if self.is_gone() => {}
            Frame::Ready => self.was_ready = true,
            Frame::Ack(count) => {
                while self.acknowledged < count {
                    self.answered_at = Some(self.backlog.pop_front()?.1);
                    self.acknowledged += 1;
                }
            }
            Frame::Packet(number, _) if number != self.received => {}
            Frame::Packet(_, Packet::Goodbye) => self.change(State::Left, now, actions),
            Frame::Packet(_, packet) => {
                self.received += 1;
                return Some(packet);
            }
        }
        None
    }

    /// Notes that the peer's latest link has ended with a FIN.
    pub fn hang_up(&mut self, now: Duration, actions: &mut Vec<Action>) {
        // If the peer died while sending its backlog again, we lack some of what it has done, so it must not count as
        // dead.
        if !self.is_gone() && self.header.is_some_and(|header| self.received >= header.packets) {
            self.change(State::HungUp, now, actions);
            self.retry_after = Duration::ZERO;
            self.close(now, actions);
        }
    }

    /// Works out the peer's liveness, and returns it if it has changed.
    pub fn update_liveness(&mut self, now: Duration) -> Option<Liveness> {
        let liveness = match self.state {
            State::Unreachable { is_refusing: true, .. } if !self.was_ready => Liveness::Missing,
            State::HungUp if now >= self.changed_at + SETTLING_TIME => Liveness::PresumedDead,
            State::Alive | State::Unreachable { .. } | State::HungUp => Liveness::Present,
            State::Dead => Liveness::Dead,
            State::Left => Liveness::Left,
        };
        (std::mem::replace(&mut self.liveness, liveness) != liveness).then_some(liveness)
    }

    /// Dials and acknowledges. `is_needed` says whether the peer shares a group with us. Returns when to call this
    /// again.
    pub fn tick(
        &mut self,
        now: Duration,
        host_timeout: Duration,
        is_needed: impl Fn() -> bool,
        actions: &mut Vec<Action>,
    ) -> Option<Duration> {
        if matches!(self.link, Link::Dialling { since } if now >= since + DIAL_TIMEOUT) {
            self.update_link((self.serial, LinkUpdate::Silence), now, host_timeout, actions);
        }
        let is_troubled = !matches!(self.state, State::Alive);
        if self.is_gone() {
            return None;
        }
        // A rank that has been left behind is tried for a while, so that it can learn of that if the network heals.
        let is_wanted = !is_troubled || now - self.changed_at < host_timeout || is_needed();
        if matches!(self.link, Link::Closed { retry_at } if now >= retry_at) && is_wanted {
            self.dial(now, actions);
        }
        if !matches!(self.link, Link::Closed { .. }) && self.last_ack < self.received {
            self.last_ack = self.received;
            self.write(Frame::Ack(self.received), actions);
        }
        let settled_at = self.changed_at + SETTLING_TIME;
        if let State::Unreachable { is_refusing, .. } = self.state
            && !self.has_warned
            && now >= settled_at
            && self.liveness == Liveness::Present
            && is_needed()
        {
            self.has_warned = true;
            actions.push(Action::ReportSilence { node: self.node, is_refusing });
        }
        let link_due = match self.link {
            Link::Closed { retry_at } => is_wanted.then_some(retry_at),
            Link::Dialling { since } => Some(since + DIAL_TIMEOUT),
            Link::Connected | Link::Open => None,
        };
        let expiry = self.unreachable_since().map(|since| since.saturating_add(host_timeout));
        [link_due, is_troubled.then_some(settled_at), expiry].into_iter().flatten().filter(|&due| due > now).min()
    }
}
