//! The control thread's connections: opening them, reading them, and what it means when one ends.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Control;
use super::health::Departure;
use super::mail::Lane;
use super::message::{Frame, Hello, LaneName, Member};
use super::node::Seat;
use super::thread::{LINGER, Thread};
use crate::error::{Error, error};
use crate::net::Channel;
use crate::os::poll::PollSet;
use crate::os::socket;
use crate::sync::lock;

/// A peer may hang up on a caller when its door is crowded, so a link is tried this often.
const DIAL_ATTEMPTS: u32 = 20;

pub(super) struct Link {
    pub node: usize,
    pub lane: Option<LaneName>,
    pub channel: Channel,
    /// Until the peer has welcomed us: the attempts so far, and what to say again in the next one.
    dialling: Option<(u32, Vec<Frame>)>,
}

impl Link {
    pub fn send(&mut self, frame: Frame) {
        self.channel.send(&frame);
        if let Some((_, unconfirmed)) = &mut self.dialling {
            unconfirmed.push(frame);
        }
    }
}

fn died(peer: usize) -> Error {
    error!(PeerLost by peer, "rank {peer} died: its connection closed without a goodbye")
}

impl Thread<'_> {
    pub fn control_link(&mut self, node: usize) -> Option<&mut Link> {
        self.links.iter_mut().find(|link| link.node == node && link.lane.is_none())
    }

    pub fn send(&mut self, node: usize, frame: Frame) {
        match self.control_link(node) {
            Some(link) => link.send(frame),
            None => self.dial(node, None, 1, self.introduction(node).into_iter().chain([frame]).collect()),
        }
    }

    pub fn open_lane(&mut self, control: &Control, peer: usize, id: u8) {
        // The peer's own call may have come in since the command was given.
        if matches!(lock(&control.mailroom.mail).lanes.get(&(peer, id)), Some(Lane::Dialling)) {
            let Member { node, seat } = control.member(peer);
            self.dial(node, Some(LaneName { own_seat: control.seat(), their_seat: seat, id }), 1, Vec::new());
        }
    }

    fn dial(&mut self, node: usize, lane: Option<LaneName>, attempt: u32, frames: Vec<Frame>) {
        let roster = &self.node.roster;
        let Some(&address) = roster.addresses.get(node).filter(|_| !self.gone.contains(&node)) else { return };
        let dial = if lane.is_none() { Channel::dial_watched } else { Channel::dial };
        match dial(address, &self.guard) {
            Ok(mut channel) => {
                channel.send(&Hello { job: roster.job, from: self.node.rank, to: node, lane });
                let mut link = Link { node, lane, channel, dialling: Some((attempt, Vec::new())) };
                frames.into_iter().for_each(|frame| link.send(frame));
                self.links.push(link);
            }
            Err(cause) if socket::is_exhaustion(&cause) => {
                self.raise_about(node, |_, peer| error!(Backend, "cannot open a connection to rank {peer}: {cause}"));
            }
            Err(cause) => self.dial_failed(node, &cause),
        }
    }

    fn dial_failed(&mut self, node: usize, cause: &io::Error) {
        self.asked.retain(|(_, member)| member.node != node);
        match cause.kind() {
            // It has left or died. If it died, its neighbours will say so.
            ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::UnexpectedEof
            | ErrorKind::PermissionDenied
            | ErrorKind::InvalidData => self.note_gone(node),
            _ => self.raise_about(
                node,
                |rank, peer| error!(PeerLost by peer, "rank {rank} cannot reach rank {peer}: {cause}"),
            ),
        }
    }

    fn note_gone(&mut self, node: usize) {
        self.gone.insert(node);
        self.node.live_groups().iter().for_each(|control| self.tell_of_absence(control, node));
    }

    /// Tells a group that `node` is gone, if it is a member.
    pub fn tell_of_absence(&mut self, control: &Control, node: usize) {
        let Some(peer) = control.rank_of_node(node) else { return };
        if self.lost.contains(&node) && !control.health.has_said_bye(peer) {
            self.raise(control, died(peer));
        }
        control.health.mark_left(peer, Departure::Unannounced);
    }

    /// Fails each group that `node` is in, with an error made from our rank and its rank there.
    fn raise_about(&mut self, node: usize, error: impl Fn(usize, usize) -> Error) {
        for control in self.node.live_groups() {
            if let Some(peer) = control.rank_of_node(node).filter(|&peer| !control.health.has_said_bye(peer)) {
                self.raise(&control, error(control.health.rank, peer));
            }
        }
    }

    /// The group of a data link, and the rank at its other end.
    fn owner(&self, node: usize, lane: LaneName) -> Option<(Arc<Control>, usize)> {
        let Seat::Live(control) = self.node.seat(lane.own_seat) else { return None };
        control.rank_of(Member { node, seat: lane.their_seat }).map(|peer| (control, peer))
    }

    pub fn greet(&mut self, hello: &Hello, mut channel: Channel) {
        let &Hello { job, from: node, to, lane } = hello;
        if job != self.node.roster.job || to != self.node.rank || node >= self.node.roster.hosts.len() {
            return;
        }
        let Some(LaneName { own_seat: their_seat, their_seat: own_seat, id }) = lane else {
            let _ = socket::keep_alive(channel.stream());
            channel.send(&Frame::Welcome);
            self.introduction(node).iter().for_each(|frame| channel.send(frame));
            return self.links.push(Link { node, lane, channel, dialling: None });
        };
        let lane = LaneName { own_seat, their_seat, id };
        let Some((control, peer)) = self.owner(node, lane) else {
            match self.node.seat(own_seat) {
                // It will call again.
                Seat::Reserved => {}
                _ => channel.send(&Frame::Goodbye),
            }
            return;
        };
        // When both sides dial at once, the lower rank's call stands.
        let ours = self.links.iter().position(|link| link.node == node && link.lane == Some(lane));
        let is_open = matches!(lock(&control.mailroom.mail).lanes.get(&(peer, id)), Some(Lane::Open(_) | Lane::Taken));
        if is_open || (ours.is_some() && self.node.rank < node) {
            return channel.send(&Frame::Crossed);
        }
        ours.map(|position| self.links.swap_remove(position));
        channel.send(&Frame::Welcome);
        self.hand_over(node, lane, channel);
    }

    fn hand_over(&mut self, node: usize, lane: LaneName, channel: Channel) {
        if let Some((control, peer)) = self.owner(node, lane) {
            let _ = socket::keep_data_alive(channel.stream());
            let stream = channel.into_connection();
            lock(&control.mailroom.mail).lanes.insert((peer, lane.id), Lane::Open(stream));
            control.mailroom.lanes_opened.fetch_add(1, Ordering::Release);
        }
    }

    pub fn read_links(&mut self, poll: &PollSet) {
        // Frames are acted on only once every link is back in place, since an answer may go over any of them.
        let (mut heard, mut ended) = (Vec::new(), Vec::new());
        'links: for (position, mut link) in std::mem::take(&mut self.links).into_iter().enumerate() {
            while poll.is_ready(position) {
                match (link.channel.receive(Channel::MEMBER_LIMIT), link.lane) {
                    (Ok(None), _) => break,
                    (Ok(Some(Frame::Welcome)), None) => {
                        self.lost.remove(&link.node);
                        link.dialling = None;
                    }
                    (Ok(Some(frame)), None) => heard.push((link.node, frame)),
                    (Ok(Some(frame)), Some(lane)) => {
                        match (frame, self.owner(link.node, lane)) {
                            (Frame::Welcome, _) => self.hand_over(link.node, lane, link.channel),
                            (Frame::Goodbye, Some((control, peer))) => {
                                control.health.mark_left(peer, Departure::Unannounced);
                            }
                            _ => {}
                        }
                        continue 'links;
                    }
                    (Err(cause), _) => {
                        ended.push((link, cause));
                        continue 'links;
                    }
                }
            }
            self.links.push(link);
        }
        for (node, frame) in heard {
            match frame {
                Frame::Letter { from, to, message } => self.deliver(Member { node, seat: from }, to, message),
                Frame::Goodbye => {
                    // It may have left some groups before there was a link to say so on.
                    for control in self.node.live_groups() {
                        control
                            .rank_of_node(node)
                            .inspect(|&peer| control.health.mark_left(peer, Departure::Announced(None)));
                    }
                    self.note_gone(node);
                }
                Frame::Welcome | Frame::Crossed => {}
            }
        }
        ended.into_iter().for_each(|(link, cause)| self.link_ended(link, &cause));
    }

    fn link_ended(&mut self, link: Link, cause: &io::Error) {
        let Link { node, lane, dialling, .. } = link;
        let may_answer = !matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::TimedOut);
        match dialling {
            _ if self.gone.contains(&node) && dialling.is_some() => {}
            Some((attempt, frames)) if attempt < DIAL_ATTEMPTS && may_answer => {
                self.dial(node, lane, attempt + 1, frames);
            }
            Some(_) => self.dial_failed(node, cause),
            None => {
                // A rank that leaves in good order says so in each of its groups first, on every link.
                self.raise_about(node, |rank, peer| match cause.kind() {
                    ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => died(peer),
                    _ => error!(PeerLost by peer, "rank {rank} lost its connection to rank {peer}: {cause}"),
                });
                self.asked.retain(|(_, member)| member.node != node);
                // Only a shut door proves that it is dead, and not just cut off.
                if !self.gone.contains(&node) && self.lost.insert(node) {
                    self.dial(node, None, 1, self.introduction(node));
                }
            }
        }
    }

    pub fn say_goodbye(self) {
        let mut links: Vec<_> = self.links.into_iter().filter(|link| link.lane.is_none()).collect();
        links.iter_mut().for_each(|link| link.channel.send(&Frame::Goodbye));
        socket::await_hang_ups(links.iter().map(|link| link.channel.stream()), LINGER);
        links.into_iter().for_each(|link| link.channel.close());
    }
}
