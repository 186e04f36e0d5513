//! A group's best choices so far: those of its profile, and then those that its searches have come to.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};

use super::profile::Identity;
use super::space::{Case, Choice, Space};
use crate::sync::lock;

/// A choice, with its method by name.
#[derive(Clone)]
pub(super) struct Entry {
    pub method: Cow<'static, str>,
    /// But for its method, whose number means nothing outside a space.
    pub choice: Choice,
}

#[derive(Default)]
pub(crate) struct Book {
    /// With a digest of all ranks' hardware. Set once the group has connected.
    pub(super) identity: OnceLock<(Identity, String)>,
    /// `None` for a search with no result yet.
    pub(super) entries: Mutex<HashMap<Case, Option<Entry>>>,
}

impl Book {
    /// A choice outside the space was made under other settings, which may have allowed another order of reduction.
    pub(super) fn recall(&self, case: Case, space: &Space) -> Option<Choice> {
        let Entry { method, choice } = lock(&self.entries).get(&case)?.clone()?;
        let method = space.methods.iter().find(|known| known.name == method)?.number;
        Some(Choice { method, ..choice }).filter(|&choice| space.contains(choice))
    }

    /// So that `note` allocates nothing.
    pub(super) fn make_room(&self, case: Case) {
        lock(&self.entries).entry(case).or_default();
    }

    pub(super) fn note(&self, case: Case, space: &Space, choice: Choice) {
        let entry = space.method(choice).map(|method| Entry { method: method.name.into(), choice });
        lock(&self.entries).entry(case).and_modify(|known| *known = entry);
    }
}
