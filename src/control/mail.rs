//! What a group's caller sends through the control thread, and what that thread leaves for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::Control;
use super::message::{Member, Message, Status};
use super::node::Command;
use crate::consensus::{Decision, Motion};
use crate::net::Connection;
use crate::sync::lock;

pub(super) enum Lane {
    Dialling,
    Open(Connection),
    Taken,
}

#[derive(Default)]
pub(super) struct Mail {
    pub parcels: HashMap<(usize, u64), Vec<Vec<u8>>>,
    /// `None` while a question has yet to go out. An answer that comes meanwhile is to an older one.
    pub statuses: HashMap<Member, Option<Status>>,
    pub lanes: HashMap<(usize, u8), Lane>,
    /// The latest of each kind, by attempt, kind and sender.
    pub motions: BTreeMap<(u32, u8, usize), Motion>,
    /// The latest attempt at a `shrink` that was decided. The control thread answers for it.
    pub decided: Option<(u32, Decision)>,
}

#[derive(Default)]
pub(super) struct Mailroom {
    pub mail: Mutex<Mail>,
    /// How many data links have opened, so that a backend can look for new ones without the lock.
    pub lanes_opened: AtomicUsize,
    lanes_named: AtomicU8,
    serial: AtomicU64,
    /// How many parcels the control thread has put on their links.
    pub posted: AtomicU64,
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
        self.node.command(Command::Send(Arc::clone(self), self.member(peer), Message::Parcel { serial, items }));
    }

    /// Whether every parcel, one for each serial number, has left the queue.
    pub fn has_posted_all(&self) -> bool {
        self.mailroom.posted.load(Ordering::Acquire) == self.mailroom.serial.load(Ordering::Relaxed)
    }

    pub fn collect(&self, peer: usize, serial: u64) -> Option<Vec<Vec<u8>>> {
        lock(&self.mailroom.mail).parcels.remove(&(peer, serial))
    }
}

/// The messages of a `shrink`.
impl Control {
    pub fn send_motion(self: &Arc<Self>, peer: usize, attempt: u32, motion: Motion) {
        self.node.command(Command::Send(Arc::clone(self), self.member(peer), Message::Motion { attempt, motion }));
    }

    /// Takes what has come for this attempt or before it, and the decisions of later ones.
    pub fn take_motions(&self, attempt: u32) -> Vec<(u32, usize, Motion)> {
        let mut mail = lock(&self.mailroom.mail);
        let is_due = |key: &(u32, u8, usize), motion: &mut Motion| key.0 <= attempt || motion.is_decision();
        mail.motions.extract_if(.., is_due).map(|((attempt, _, from), motion)| (attempt, from, motion)).collect()
    }

    pub fn publish_decision(&self, attempt: u32, decision: Decision) {
        lock(&self.mailroom.mail).decided = Some((attempt, decision));
    }

    pub(super) fn decision(&self) -> Option<Message> {
        let (attempt, decision) = lock(&self.mailroom.mail).decided.clone()?;
        Some(Message::Motion { attempt, motion: Motion::Commit(decision) })
    }
}

/// Data links for backends. Each pair of ranks has at most one connection in each lane.
impl Control {
    /// All ranks of the group must call this in the same order.
    pub fn new_lane(&self) -> u8 {
        self.mailroom.lanes_named.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    pub fn lanes_opened(&self) -> usize {
        self.mailroom.lanes_opened.load(Ordering::Acquire)
    }

    /// Starts to open a link, unless it is open or on its way.
    pub fn open_lane(self: &Arc<Self>, peer: usize, lane: u8) {
        let mut mail = lock(&self.mailroom.mail);
        if !mail.lanes.contains_key(&(peer, lane)) && !self.health.has_left(peer) {
            mail.lanes.insert((peer, lane), Lane::Dialling);
            self.node.command(Command::OpenLane(Arc::clone(self), peer, lane));
        }
    }

    /// Hands over the links in `lane` that have opened since the last time, whichever side asked for them.
    pub fn take_lanes(&self, lane: u8, mut adopt: impl FnMut(usize, Connection)) {
        for (&(peer, _), state) in lock(&self.mailroom.mail).lanes.iter_mut().filter(|(key, _)| key.1 == lane) {
            match std::mem::replace(state, Lane::Taken) {
                Lane::Open(stream) => adopt(peer, stream),
                other => *state = other,
            }
        }
    }
}
