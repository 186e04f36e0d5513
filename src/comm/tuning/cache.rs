//! A group's best choices so far: those of its profile, and then those that its searches have come to.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use serde::{Deserialize, Serialize};

use super::choice::{Case, Choice};
use crate::platform::sync::lock;

/// What a profile is for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Identity {
    pub backend: String,
    /// Rank 0's.
    pub hardware: String,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
}

/// A choice, with its method by name.
#[derive(Clone)]
pub(crate) struct Entry {
    pub method: Cow<'static, str>,
    /// But for its method, whose number means nothing outside a space.
    pub choice: Choice,
}

#[derive(Default)]
pub(crate) struct TuningCache {
    /// With a digest of all ranks' hardware. Set once the group has connected.
    pub(super) identity: OnceLock<(Identity, String)>,
    /// `None` for a search with no result yet.
    pub(super) entries: Mutex<HashMap<Case, Option<Entry>>>,
}

impl TuningCache {
    pub fn get(&self, case: Case) -> Option<Entry> {
        lock(&self.entries).get(&case)?.clone()
    }

    /// Adds an empty entry ahead of time, so that [`note`](Self::note) allocates nothing.
    pub fn make_room(&self, case: Case) {
        lock(&self.entries).entry(case).or_default();
    }

    pub fn note(&self, case: Case, entry: Option<Entry>) {
        lock(&self.entries).entry(case).and_modify(|known| *known = entry);
    }
}
