//! What a group's caller sends through the control thread, and what that thread leaves for it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use super::Control;
use super::node::Command;
use crate::bootstrap::net::{Closer, Connection};
use crate::group::failure::{Member, Post, Status};
use crate::platform::sync::lock;
use crate::types::error::Result;

/// Messages that a backend swaps with other ranks on the control thread, and so also while the program is in no call.
pub(crate) trait Protocol: Send + Sync {
    /// Takes a rank's message, or none if the step was asked for on this rank. Returns those to send, which arrive in
    /// their order. An error ends the group.
    fn step(&self, received: Option<(usize, &[u8])>) -> Result<Vec<(usize, Vec<u8>)>>;
}

enum Lane {
    Dialling,
    /// For the backend to take. `None` if it cannot be opened.
    Settled(Option<Connection>),
    Taken,
}

#[derive(Default)]
pub(super) struct Mail {
    pub parcels: HashMap<(usize, u64), Vec<Vec<u8>>>,
    /// `None` while a question has yet to go out. An answer that comes meanwhile is to an older one.
    pub statuses: HashMap<Member, Option<Status>>,
    lanes: HashMap<(usize, u8), Lane>,
    /// With the peer of each open lane.
    closers: Vec<(usize, Closer)>,
}

#[derive(Default)]
pub(super) struct Mailroom {
    pub mail: Mutex<Mail>,
    /// How many data links have opened or failed to, so that a backend can look for new ones without the lock.
    lanes_settled: AtomicUsize,
    lanes_named: AtomicU8,
    serial: AtomicU64,
    /// How many parcels the control thread has put on their links.
    pub posted: AtomicU64,
    pub protocol: OnceLock<Arc<dyn Protocol>>,
}

impl Mailroom {
    /// With room for a call that waits long to ask its questions without allocating.
    pub fn new() -> Self {
        Self { mail: Mutex::new(Mail { statuses: HashMap::with_capacity(14), ..Mail::default() }), ..Self::default() }
    }
}

/// Questions and exchanges.
impl Control {
    /// Has `peer` compare its calls with ours, and finds out if it is gone. It may be of another group. Its answer
    /// appears in [`answer_of`](Self::answer_of).
    pub fn ask(self: &Arc<Self>, peer: Member) {
        lock(&self.mailroom.mail).statuses.insert(peer, None);
        self.node.command(Command::Ask(Arc::clone(self), peer));
    }

    pub fn answer_of(&self, peer: Member) -> Option<Status> {
        lock(&self.mailroom.mail).statuses.get(&peer).cloned().flatten()
    }

    /// Numbers the steps of exchanges, which all ranks make in the same order.
    pub fn next_serial(&self) -> u64 {
        self.mailroom.serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn post(self: &Arc<Self>, peer: usize, serial: u64, items: Vec<Vec<u8>>) {
        self.node.command(Command::Send(Arc::clone(self), self.member(peer), Post::Parcel { serial, items }));
    }

    /// Whether every parcel, one for each serial number, has left the queue.
    pub fn has_posted_all(&self) -> bool {
        self.mailroom.posted.load(Ordering::Acquire) == self.mailroom.serial.load(Ordering::Relaxed)
    }

    pub fn set_protocol(&self, protocol: Arc<dyn Protocol>) {
        self.mailroom.protocol.get_or_init(|| protocol);
    }

    pub fn step_protocol(self: &Arc<Self>) {
        self.node.command(Command::StepProtocol(Arc::clone(self)));
    }

    pub fn collect(&self, peer: usize, serial: u64) -> Option<Vec<Vec<u8>>> {
        lock(&self.mailroom.mail).parcels.remove(&(peer, serial))
    }
}

/// Data links for backends. Each pair of ranks has at most one connection in each lane.
impl Control {
    /// All ranks of the group must call this in the same order.
    pub fn new_lane(&self) -> u8 {
        self.mailroom.lanes_named.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    pub fn lanes_settled(&self) -> usize {
        self.mailroom.lanes_settled.load(Ordering::Acquire)
    }

    /// Starts to open a link, unless it is open or on its way. It will come out of [`take_lanes`](Self::take_lanes).
    pub fn open_lane(self: &Arc<Self>, peer: usize, lane: u8) {
        if let Entry::Vacant(entry) = lock(&self.mailroom.mail).lanes.entry((peer, lane)) {
            entry.insert(Lane::Dialling);
            self.node.command(Command::OpenLane(Arc::clone(self), peer, lane));
        }
    }

    /// Hands over the links in `lane` that have opened since the last time, whichever side asked for them, and `None`
    /// for those that never will.
    pub fn take_lanes(&self, lane: u8, mut adopt: impl FnMut(usize, Option<Connection>)) {
        for (&(peer, _), state) in lock(&self.mailroom.mail).lanes.iter_mut().filter(|(key, _)| key.1 == lane) {
            match std::mem::replace(state, Lane::Taken) {
                Lane::Settled(connection) => adopt(peer, connection),
                other => *state = other,
            }
        }
    }
}

/// The control thread's side of the data links.
impl Control {
    pub(super) fn is_dialling(&self, peer: usize, lane: u8) -> bool {
        matches!(lock(&self.mailroom.mail).lanes.get(&(peer, lane)), Some(Lane::Dialling))
    }

    pub(super) fn has_had_lane(&self, peer: usize, lane: u8) -> bool {
        matches!(lock(&self.mailroom.mail).lanes.get(&(peer, lane)), Some(Lane::Settled(_) | Lane::Taken))
    }

    pub(super) fn settle_lane(&self, peer: usize, lane: u8, connection: Option<Connection>) {
        let mut mail = lock(&self.mailroom.mail);
        mail.closers.extend(connection.as_ref().map(|connection| (peer, connection.closer())));
        mail.lanes.insert((peer, lane), Lane::Settled(connection));
        self.mailroom.lanes_settled.fetch_add(1, Ordering::Release);
    }

    /// For a peer that has left, which may be waiting to know that no more will come.
    pub(super) fn stop_writing_to(&self, peer: usize) {
        let mail = lock(&self.mailroom.mail);
        mail.closers.iter().filter(|closer| closer.0 == peer).for_each(|(_, closer)| closer.stop_writing());
    }

    pub(super) fn surrender_lanes(&self) -> Vec<(usize, Closer)> {
        let mut mail = lock(&self.mailroom.mail);
        mail.lanes.clear();
        std::mem::take(&mut mail.closers)
    }
}
