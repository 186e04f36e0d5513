//! A group's best choices so far: those of its profile, and then those that its searches have come to.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use serde::{Deserialize, Serialize};

use super::choice::{Case, Choice};
use crate::platform::sync::lock;

/// The backend, hardware and placement of ranks that a profile is valid for.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct ProfileKey {
    pub backend: String,
    /// A description of rank 0's hardware.
    pub hardware: String,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
}

/// A choice, with the name of its method.
#[derive(Clone)]
pub(crate) struct CacheEntry {
    pub method: Cow<'static, str>,
    /// Its `method` is to be ignored, since a method's number means nothing outside a search space.
    pub choice: Choice,
}

#[derive(Default)]
pub(crate) struct TuningCache {
    /// The key of the group's profile, and a digest of all ranks' hardware. They are set once the group has connected.
    pub(super) key: OnceLock<(ProfileKey, String)>,
    /// The entry is `None` for a case whose search has no result yet.
    pub(super) entries: Mutex<HashMap<Case, Option<CacheEntry>>>,
}

impl TuningCache {
    pub fn get(&self, case: Case) -> Option<CacheEntry> {
        lock(&self.entries).get(&case)?.clone()
    }

    /// Adds an empty entry ahead of time, so that [`update`](Self::update) allocates nothing.
    pub fn reserve(&self, case: Case) {
        lock(&self.entries).entry(case).or_default();
    }

    /// Replaces the entry of a case, if the case has one.
    pub fn update(&self, case: Case, entry: Option<CacheEntry>) {
        lock(&self.entries).entry(case).and_modify(|known| *known = entry);
    }
}
