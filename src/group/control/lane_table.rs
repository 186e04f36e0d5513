//! The state of a group's data links, which the control thread opens and a backend takes.
//!
//! A lane is a set of data links, in which each pair of ranks has up to [`LINKS_PER_LANE`].

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

use crate::bootstrap::net::{Closer, Connection};
use crate::platform::os::resources;
use crate::platform::sync::lock;

pub(crate) const LINKS_PER_LANE: u8 = 8;

/// Tells the data links between two ranks of a group apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct LinkId {
    pub lane: u8,
    /// Only link 0 of a lane is needed. The others make it faster.
    pub index: u8,
}

impl LinkId {
    /// Whether this process can have the link. An optional one must not take descriptors that the program or a needed
    /// link may want later.
    pub(super) fn is_affordable(self) -> bool {
        self.index == 0 || (self.index < LINKS_PER_LANE && resources::has_spare_descriptors())
    }
}

enum DataLink {
    Dialling,
    /// The backend has yet to take the result, which is `None` if the link cannot be opened.
    Settled(Option<Connection>),
    Taken,
}

#[derive(Default)]
struct Entries {
    /// The key is the peer's rank and the link.
    links: HashMap<(usize, LinkId), DataLink>,
    /// The peer of each open link, and a handle that can close the link after the backend has taken it.
    closers: Vec<(usize, Closer)>,
}

#[derive(Default)]
pub(super) struct LaneTable {
    entries: Mutex<Entries>,
    /// How many data links have opened or failed to, so that a backend can look for new ones without the lock.
    settled: AtomicUsize,
    next_lane: AtomicU8,
}

/// The backend's side.
impl LaneTable {
    pub fn new_lane(&self) -> u8 {
        self.next_lane.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    pub fn settled(&self) -> usize {
        self.settled.load(Ordering::Acquire)
    }

    /// Marks a link as being dialled and calls `dial`, unless the link is in the table already.
    pub fn open(&self, peer: usize, id: LinkId, dial: impl FnOnce()) {
        if let Entry::Vacant(entry) = lock(&self.entries).links.entry((peer, id)) {
            entry.insert(DataLink::Dialling);
            dial();
        }
    }

    /// Passes each link in `lane` that has settled since the last call to `adopt`.
    pub fn take(&self, lane: u8, mut adopt: impl FnMut(usize, u8, Option<Connection>)) {
        for (&(peer, id), link) in lock(&self.entries).links.iter_mut().filter(|(key, _)| key.1.lane == lane) {
            match std::mem::replace(link, DataLink::Taken) {
                DataLink::Settled(connection) => adopt(peer, id.index, connection),
                other => *link = other,
            }
        }
    }
}

/// The control thread's side.
impl LaneTable {
    pub fn is_dialling(&self, peer: usize, id: LinkId) -> bool {
        matches!(lock(&self.entries).links.get(&(peer, id)), Some(DataLink::Dialling))
    }

    pub fn has_settled(&self, peer: usize, id: LinkId) -> bool {
        matches!(lock(&self.entries).links.get(&(peer, id)), Some(DataLink::Settled(_) | DataLink::Taken))
    }

    /// Records that a link has opened, or with `None` that it never will.
    pub fn settle(&self, peer: usize, id: LinkId, connection: Option<Connection>) {
        let mut entries = lock(&self.entries);
        entries.closers.extend(connection.as_ref().map(|connection| (peer, connection.closer())));
        entries.links.insert((peer, id), DataLink::Settled(connection));
        self.settled.fetch_add(1, Ordering::Release);
    }

    /// Ends our direction of the links to a peer that has left, which may be waiting to know that no more will come.
    pub fn stop_writing_to(&self, peer: usize) {
        let entries = lock(&self.entries);
        entries.closers.iter().filter(|closer| closer.0 == peer).for_each(|(_, closer)| closer.stop_writing());
    }

    /// Empties the table, and returns the peer and the closer of each link that was opened.
    pub fn drain(&self) -> Vec<(usize, Closer)> {
        let mut entries = lock(&self.entries);
        entries.links.clear();
        std::mem::take(&mut entries.closers)
    }
}
