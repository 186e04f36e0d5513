//! The kernels and the network between them, as far as control links can tell.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Rng;
use crate::group::failure::{Frame, LinkHeader, LinkUpdate};

/// What happens to packets in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    Open,
    Dropping,
    /// A firewall answers with a reset.
    Rejecting,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Port {
    Listening,
    Closed,
    /// Another job has started there.
    Foreign,
}

/// What a rank's sockets hold for it.
#[derive(Debug)]
pub enum Input {
    Connect { from: usize, link: usize, header: LinkHeader },
    Frame { from: usize, link: usize, frame: Frame },
    Fin { from: usize, link: usize },
    LinkUpdate { to: usize, serial: u64, update: LinkUpdate },
}

struct Link {
    ends: (usize, usize),
    serial: u64,
    is_connected: bool,
    /// What is on its way to the accepting side.
    queue: VecDeque<Input>,
    /// What is on its way to the dialling side.
    answers: VecDeque<LinkUpdate>,
    was_accepted: bool,
    blocked_since: Option<Duration>,
    due: Option<Duration>,
}

pub struct Network {
    paths: Vec<Vec<Path>>,
    pub ports: Vec<Port>,
    pub inputs: Vec<Vec<Input>>,
    links: BTreeMap<usize, Link>,
    next_link: usize,
    latency: Duration,
    link_timeout: Duration,
    pub now: Duration,
    pub rng: Rng,
}

impl Network {
    pub fn new(ranks: usize, link_timeout: Duration, mut rng: Rng) -> Self {
        Self {
            paths: vec![vec![Path::Open; ranks]; ranks],
            ports: vec![Port::Listening; ranks],
            inputs: (0..ranks).map(|_| Vec::new()).collect(),
            links: BTreeMap::new(),
            next_link: 0,
            latency: Duration::from_millis([1, 5, 40][rng.below(3)]),
            link_timeout,
            now: Duration::ZERO,
            rng,
        }
    }

    fn wake(&mut self, is_concerned: impl Fn(usize, &Link) -> bool) {
        for (_, link) in self.links.iter_mut().filter(|(id, link)| is_concerned(**id, link)) {
            let due = self.now + Duration::from_millis(1) + self.rng.within(self.latency);
            link.due = Some(link.due.map_or(due, |earlier| earlier.min(due)));
        }
    }

    pub fn set_path(&mut self, from: usize, to: usize, path: Path) {
        self.paths[from][to] = path;
        self.wake(|_, link| link.ends == (from, to) || link.ends == (to, from));
    }

    pub fn dial(&mut self, from: usize, to: usize, header: LinkHeader) {
        self.abort(from, to);
        let (link, (is_connected, answers, was_accepted, blocked_since, due)) = (self.next_link, Default::default());
        let (ends, serial, queue) = ((from, to), header.serial, [Input::Connect { from, link, header }].into());
        self.links.insert(link, Link { ends, serial, is_connected, queue, answers, was_accepted, blocked_since, due });
        self.next_link += 1;
        self.wake(|id, _| id == link);
    }

    fn find(&mut self, from: usize, to: usize) -> Option<(usize, &mut Link)> {
        self.links.iter_mut().find(|(_, link)| link.ends == (from, to)).map(|(id, link)| (*id, link))
    }

    pub fn write(&mut self, from: usize, to: usize, frame: Frame) {
        if let Some((id, link)) = self.find(from, to) {
            link.queue.push_back(Input::Frame { from, link: id, frame });
            self.wake(|other, _| other == id);
        }
    }

    pub fn answer(&mut self, id: usize, answer: LinkUpdate) {
        self.links.entry(id).and_modify(|link| link.answers.push_back(answer));
        self.wake(|other, _| other == id);
    }

    /// The dialling side resets its link. Some of what it has written may still arrive.
    pub fn abort(&mut self, from: usize, to: usize) {
        let Some((id, _)) = self.find(from, to) else { return };
        let link = self.links.remove(&id).unwrap();
        if link.is_connected && self.paths[from][to] == Path::Open {
            let arriving = self.rng.below(link.queue.len() + 1);
            self.inputs[to].extend(link.queue.into_iter().take(arriving));
        }
    }

    /// Something on the way resets the link.
    pub fn reset(&mut self, from: usize, to: usize) {
        if let Some(serial) = self.find(from, to).map(|(_, link)| link.serial) {
            self.abort(from, to);
            self.inputs[from].push(Input::LinkUpdate { to, serial, update: LinkUpdate::Reset });
        }
    }

    /// The process has ended, and its kernel closes its sockets.
    pub fn close_all(&mut self, rank: usize) {
        self.ports[rank] = Port::Closed;
        for to in 0..self.ports.len() {
            // Until it is accepted, a link may have frames held back or input unread, and then it is reset.
            let has_leftovers = self.rng.below(2) == 0;
            match self.find(rank, to) {
                Some((id, link)) if link.was_accepted || (link.is_connected && !has_leftovers) => {
                    link.queue.push_back(Input::Fin { from: rank, link: id });
                }
                _ => self.abort(rank, to),
            }
            self.find(to, rank)
                .filter(|(_, link)| link.is_connected)
                .map(|(id, _)| id)
                .inspect(|&id| self.answer(id, LinkUpdate::Reset));
        }
        self.wake(|_, link| link.ends.0 == rank);
    }

    pub fn due(&self) -> Option<Duration> {
        self.links.values().filter_map(|link| link.due).min()
    }

    pub fn deliver(&mut self) {
        let now = self.now;
        let due: Vec<_> = self
            .links
            .iter()
            .filter(|(_, link)| link.due.is_some_and(|due| due <= now))
            .map(|entry| *entry.0)
            .collect();
        for id in due {
            let mut link = self.links.remove(&id).unwrap();
            let mut reports = Vec::new();
            let is_open = self.deliver_on(&mut link, &mut reports);
            let ((from, to), serial) = (link.ends, link.serial);
            self.inputs[from].extend(reports.into_iter().map(|update| Input::LinkUpdate { to, serial, update }));
            self.links.extend(is_open.then_some((id, link)));
        }
    }

    /// Delivers what is due on one link, and returns whether the link is still open.
    fn deliver_on(&mut self, link: &mut Link, reports: &mut Vec<LinkUpdate>) -> bool {
        let ((from, to), now) = (link.ends, self.now);
        let (there, is_way_back) = (self.paths[from][to], self.paths[to][from] == Path::Open);
        link.due = None;
        if there == Path::Rejecting {
            reports.push(if link.is_connected { LinkUpdate::Reset } else { LinkUpdate::Refused });
            return false;
        }
        if there == Path::Open && is_way_back {
            link.blocked_since = None;
        } else {
            let give_up = *link.blocked_since.get_or_insert(now) + self.link_timeout;
            if now >= give_up {
                reports.push(LinkUpdate::Silence);
                return false;
            }
            link.due = Some(give_up);
        }
        if !link.is_connected {
            if link.blocked_since.is_some() {
                return true;
            }
            reports.extend((self.ports[to] != Port::Closed).then_some(LinkUpdate::Connected));
            link.is_connected = self.ports[to] == Port::Listening;
            reports.extend((!link.is_connected).then_some(LinkUpdate::Refused));
            link.due = Some(now + self.latency);
            return link.is_connected;
        }
        if there == Path::Open {
            self.inputs[to].extend(link.queue.drain(..));
        }
        while is_way_back && let Some(answer) = link.answers.pop_front() {
            reports.push(answer);
            link.was_accepted = true;
            if answer != LinkUpdate::Accepted {
                return false;
            }
        }
        true
    }
}
