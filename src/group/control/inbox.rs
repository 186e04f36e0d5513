//! The control messages that have arrived for a group, until the program's thread takes them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::group::failure::{Member, Status};
use crate::platform::sync::lock;

#[derive(Default)]
struct Received {
    /// The items of each step of an exchange, by sending rank and serial number.
    exchanges: HashMap<(usize, u64), Vec<Vec<u8>>>,
    /// An entry is `None` while a status request has yet to go out. A reply that comes meanwhile is to an older one.
    statuses: HashMap<Member, Option<Status>>,
}

/// What the control thread has received for one group, and its count of the exchange steps that it has sent.
pub(super) struct Inbox {
    received: Mutex<Received>,
    next_serial: AtomicU64,
    /// How many steps of exchanges the control thread has written to their links.
    exchanges_sent: AtomicU64,
}

impl Inbox {
    /// Reserves room for statuses, so that a call that waits long can request them without allocating.
    pub fn new() -> Self {
        let received = Mutex::new(Received { statuses: HashMap::with_capacity(14), ..Received::default() });
        Self { received, next_serial: AtomicU64::new(0), exchanges_sent: AtomicU64::new(0) }
    }

    pub fn next_serial(&self) -> u64 {
        self.next_serial.fetch_add(1, Ordering::Relaxed)
    }

    pub fn note_exchange_sent(&self) {
        self.exchanges_sent.fetch_add(1, Ordering::Release);
    }

    pub fn has_sent_all_exchanges(&self) -> bool {
        self.exchanges_sent.load(Ordering::Acquire) == self.next_serial.load(Ordering::Relaxed)
    }

    pub fn put_exchange(&self, peer: usize, serial: u64, items: Vec<Vec<u8>>) {
        lock(&self.received).exchanges.insert((peer, serial), items);
    }

    pub fn take_exchange(&self, peer: usize, serial: u64) -> Option<Vec<Vec<u8>>> {
        lock(&self.received).exchanges.remove(&(peer, serial))
    }

    /// Discards the last status of `peer`, and notes that a new request has yet to go out.
    pub fn note_status_wanted(&self, peer: Member) {
        lock(&self.received).statuses.insert(peer, None);
    }

    /// Notes that a status request is going out to `peer`, so that its next reply counts.
    pub fn note_status_requested(&self, peer: Member) {
        let mut received = lock(&self.received);
        if let Some(None) = received.statuses.get(&peer) {
            received.statuses.remove(&peer);
        }
    }

    /// Stores a reply from `peer`. Returns false, and drops the reply, if a newer request has yet to go out.
    pub fn put_status(&self, peer: Member, status: Status) -> bool {
        let mut received = lock(&self.received);
        let is_current = !matches!(received.statuses.get(&peer), Some(None));
        if is_current {
            received.statuses.insert(peer, Some(status));
        }
        is_current
    }

    pub fn status_of(&self, peer: Member) -> Option<Status> {
        lock(&self.received).statuses.get(&peer).cloned().flatten()
    }
}
