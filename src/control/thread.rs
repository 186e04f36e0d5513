//! The control thread's event loop. It never blocks on any one peer.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::health::{Notice, Reach};
use super::message::{Hello, Message};
use super::{Command, Control, Lane};
use crate::error::{Error, error};
use crate::net::{Channel, Door};
use crate::os::poll::PollSet;
use crate::os::socket;
use crate::sync::lock;

/// A peer may hang up on a caller when its door is crowded, so a link is tried this often.
const DIAL_ATTEMPTS: u32 = 20;

struct Link {
    peer: usize,
    lane: Option<u8>,
    channel: Channel,
    /// Until the peer has welcomed us: the attempts so far, and what to say again in the next one.
    dialling: Option<(u32, Vec<Message>)>,
}

impl Link {
    fn send(&mut self, message: Message) {
        self.channel.send(&message);
        if let Some((_, unconfirmed)) = &mut self.dialling {
            unconfirmed.push(message);
        }
    }
}

struct Thread<'a> {
    control: &'a Control,
    links: Vec<Link>,
    /// Peers that owe an answer. Asking a stopped one again and again would fill its socket.
    asked: HashSet<usize>,
}

pub(super) fn run(control: &Control, mut door: Door) {
    let Some(waker) = &control.waker else { return };
    let mut thread = Thread { control, links: Vec::new(), asked: HashSet::new() };
    let (mut poll, mut commands) = (PollSet::default(), Vec::with_capacity(64));
    loop {
        poll.clear();
        for link in &thread.links {
            link.channel.watch(&mut poll);
        }
        waker.watch(&mut poll);
        let due = door.watch(&mut poll);
        poll.wait(due);

        thread.read_links(&poll);
        match door.admit() {
            Ok(callers) => callers.into_iter().for_each(|(hello, channel)| thread.greet(&hello, channel)),
            Err(cause) => {
                thread.raise(error!(Backend, "cannot accept a connection: {cause}"));
                // The caller is still there, so without a pause this loop would spin.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        waker.reset();
        std::mem::swap(&mut commands, &mut *lock(&control.commands));
        for command in commands.drain(..) {
            match command {
                Command::Send(peer, parcel) => {
                    thread.send(peer, parcel);
                    control.posted.fetch_add(1, Ordering::Release);
                }
                Command::Ask(peer) => thread.ask(peer),
                Command::Spread(notice) => thread.spread(&notice),
                Command::OpenLane(peer, lane) => thread.open_lane(peer, lane),
                Command::Stop => return thread.say_goodbye(),
            }
        }
    }
}

impl Thread<'_> {
    fn rank(&self) -> usize {
        self.control.health.rank
    }

    fn control_links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut().filter(|link| link.lane.is_none())
    }

    fn send(&mut self, peer: usize, message: Message) {
        let link = self.control_links().find(|link| link.peer == peer);
        match link {
            Some(link) => link.send(message),
            None => {
                let notices = self.control.health.standing_notices().into_iter().map(Message::Notice);
                self.dial(peer, None, 1, notices.chain([message]).collect());
            }
        }
    }

    fn ask(&mut self, peer: usize) {
        if self.asked.insert(peer) {
            self.send(peer, Message::Ask { calls: self.control.health.history.recent() });
        }
    }

    fn spread(&mut self, notice: &Notice) {
        self.control_links().for_each(|link| link.send(Message::Notice(notice.clone())));
    }

    fn learn(&mut self, notice: &Notice) {
        if self.control.health.learn(notice) {
            tracing::debug!(rank = self.rank(), origin = notice.origin, "learned of a failure: {}", notice.error);
            self.spread(notice);
        }
    }

    /// Ends the job for everyone.
    fn raise(&mut self, error: Error) {
        self.learn(&Notice { origin: self.rank(), error, reach: Reach::Everyone });
    }

    fn open_lane(&mut self, peer: usize, lane: u8) {
        // The peer's own call may have come in since the command was given.
        if matches!(lock(&self.control.mail).lanes.get(&(peer, lane)), Some(Lane::Dialling)) {
            self.dial(peer, Some(lane), 1, Vec::new());
        }
    }

    fn dial(&mut self, peer: usize, lane: Option<u8>, attempt: u32, messages: Vec<Message>) {
        let roster = &self.control.roster;
        let Some(&address) = roster.addresses.get(peer).filter(|_| !self.control.health.has_left(peer)) else { return };
        match Channel::dial(address) {
            Ok(mut channel) => {
                channel.send(&Hello { job: roster.job, from: self.rank(), to: peer, lane });
                let mut link = Link { peer, lane, channel, dialling: Some((attempt, Vec::new())) };
                messages.into_iter().for_each(|message| link.send(message));
                self.links.push(link);
            }
            Err(cause) if socket::is_exhaustion(&cause) => {
                self.raise(error!(Backend, "cannot open a connection to rank {peer}: {cause}"));
            }
            Err(cause) => self.dial_failed(peer, &cause),
        }
    }

    fn dial_failed(&mut self, peer: usize, cause: &io::Error) {
        match cause.kind() {
            // It has left or died. If it died, its neighbours will say so.
            ErrorKind::ConnectionRefused
            | ErrorKind::ConnectionReset
            | ErrorKind::UnexpectedEof
            | ErrorKind::InvalidData => self.control.health.mark_left(peer, None),
            _ => self.raise(error!(PeerLost by peer, "rank {} cannot reach rank {peer}: {cause}", self.rank())),
        }
    }

    fn greet(&mut self, hello: &Hello, mut channel: Channel) {
        let &Hello { job, from: peer, to, lane } = hello;
        if job != self.control.roster.job || to != self.rank() || peer >= self.control.roster.hosts.len() {
            return;
        }
        let Some(lane) = lane else {
            let _ = socket::keep_alive(channel.stream());
            channel.send(&Message::Welcome);
            for notice in self.control.health.standing_notices() {
                channel.send(&Message::Notice(notice));
            }
            return self.links.push(Link { peer, lane, channel, dialling: None });
        };
        // When both sides dial at once, the lower rank's call stands.
        let ours = self.links.iter().position(|link| link.peer == peer && link.lane == Some(lane));
        let is_open = matches!(lock(&self.control.mail).lanes.get(&(peer, lane)), Some(Lane::Open(_) | Lane::Taken));
        if is_open || (ours.is_some() && self.rank() < peer) {
            return channel.send(&Message::Crossed);
        }
        ours.map(|position| self.links.swap_remove(position));
        channel.send(&Message::Welcome);
        self.hand_over(peer, lane, channel);
    }

    fn hand_over(&mut self, peer: usize, lane: u8, channel: Channel) {
        lock(&self.control.mail).lanes.insert((peer, lane), Lane::Open(channel.into_stream()));
        self.control.lanes_opened.fetch_add(1, Ordering::Release);
    }

    fn read_links(&mut self, poll: &PollSet) {
        // Messages are acted on only once every link is back in place, since an answer may go over any of them.
        let (mut heard, mut ended) = (Vec::new(), Vec::new());
        'links: for (position, mut link) in std::mem::take(&mut self.links).into_iter().enumerate() {
            while poll.is_ready(position) {
                match (link.channel.receive(Channel::MEMBER_LIMIT), link.lane) {
                    (Ok(None), _) => break,
                    (Ok(Some(Message::Welcome)), None) => {
                        let _ = socket::keep_alive(link.channel.stream());
                        link.dialling = None;
                    }
                    (Ok(Some(message)), None) => heard.push((link.peer, message)),
                    (Ok(Some(Message::Welcome)), Some(lane)) => {
                        self.hand_over(link.peer, lane, link.channel);
                        continue 'links;
                    }
                    (Ok(Some(_)), Some(_)) => continue 'links,
                    (Err(cause), _) => {
                        ended.push((link, cause));
                        continue 'links;
                    }
                }
            }
            self.links.push(link);
        }
        heard.into_iter().for_each(|(peer, message)| self.handle(peer, message));
        ended.into_iter().for_each(|(link, cause)| self.link_ended(link, &cause));
    }

    fn handle(&mut self, peer: usize, message: Message) {
        let control = self.control;
        match message {
            Message::Welcome | Message::Crossed => {}
            Message::Parcel { serial, items } => drop(lock(&control.mail).parcels.insert((peer, serial), items)),
            Message::Ask { calls } => {
                if let Some(mismatch) = control.health.history.compare(self.rank(), peer, &calls) {
                    self.raise(mismatch);
                }
                self.send(peer, Message::Status(control.status()));
            }
            Message::Status(status) => {
                self.asked.remove(&peer);
                lock(&control.mail).statuses.insert(peer, status);
            }
            Message::Notice(notice) => self.learn(&notice),
            Message::Bye { calls } => control.health.mark_left(peer, Some(calls)),
        }
    }

    fn link_ended(&mut self, link: Link, cause: &io::Error) {
        let Link { peer, lane, dialling, .. } = link;
        match dialling {
            _ if self.control.health.has_left(peer) => {}
            Some((attempt, messages)) if attempt < DIAL_ATTEMPTS && cause.kind() != ErrorKind::ConnectionRefused => {
                self.dial(peer, lane, attempt + 1, messages);
            }
            Some(_) => self.dial_failed(peer, cause),
            None => self.raise(match cause.kind() {
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => {
                    error!(PeerLost by peer, "rank {peer} died: its connection closed without a goodbye")
                }
                _ => error!(PeerLost by peer, "rank {} lost its connection to rank {peer}: {cause}", self.rank()),
            }),
        }
    }

    fn say_goodbye(mut self) {
        // An abort on another thread may not have got as far as giving its command.
        self.control.health.standing_notices().iter().for_each(|notice| self.spread(notice));
        let bye = Message::Bye { calls: self.control.health.history.recent() };
        for mut link in self.links.into_iter().filter(|link| link.lane.is_none()) {
            link.channel.send(&bye);
            link.channel.close();
        }
    }
}
