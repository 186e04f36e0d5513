//! Finds a rank's groups by context id.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::platform::sync::lock;

/// How many failed groups are kept after they are dropped, for their traces and for ranks that ask late.
const REMEMBERED: usize = 16;

/// What a context id stands for at the moment.
pub(super) enum Lookup<G> {
    Live(Arc<G>),
    /// The group has failed and this rank has left it, but it is still remembered.
    Departed(Arc<G>),
    Unknown,
}

struct Entries<G> {
    live: HashMap<u64, Arc<G>>,
    departed: VecDeque<(u64, Arc<G>)>,
}

/// The groups that a rank is in, and the last few failed ones that it has left.
pub(super) struct GroupTable<G>(Mutex<Entries<G>>);

impl<G> GroupTable<G> {
    pub fn new() -> Self {
        Self(Mutex::new(Entries { live: HashMap::new(), departed: VecDeque::new() }))
    }

    pub fn get(&self, context_id: u64) -> Lookup<G> {
        let entries = lock(&self.0);
        let departed = || entries.departed.iter().find(|(id, _)| *id == context_id).map(|(_, group)| Arc::clone(group));
        match entries.live.get(&context_id) {
            Some(group) => Lookup::Live(Arc::clone(group)),
            None => departed().map_or(Lookup::Unknown, Lookup::Departed),
        }
    }

    pub fn insert(&self, context_id: u64, group: Arc<G>) {
        lock(&self.0).live.insert(context_id, group);
    }

    /// Takes a group out of the live ones, and returns whether it was still among them.
    pub fn remove(&self, context_id: u64, is_remembered: bool) -> bool {
        let mut entries = lock(&self.0);
        let Some(group) = entries.live.remove(&context_id) else { return false };
        entries.departed.extend(is_remembered.then_some((context_id, group)));
        if entries.departed.len() > REMEMBERED {
            entries.departed.pop_front();
        }
        true
    }

    pub fn forget_departed(&self) {
        lock(&self.0).departed.clear();
    }

    pub fn live(&self) -> Vec<Arc<G>> {
        lock(&self.0).live.values().cloned().collect()
    }

    /// Returns the live and the departed groups, oldest first.
    pub fn all(&self) -> Vec<Arc<G>> {
        let entries = lock(&self.0);
        let mut groups: Vec<_> =
            entries.live.iter().chain(entries.departed.iter().map(|(id, group)| (id, group))).collect();
        groups.sort_by_key(|(id, _)| **id);
        groups.into_iter().map(|(_, group)| Arc::clone(group)).collect()
    }
}
