//! The settings of backends from other crates, whose keys have the form `BACKEND.NAME`.
//!
//! A backend may be registered after the [`Config`](super::Config) is built, so building only collects these settings
//! as text. Their names are checked at connect, against what the backends declare, and their values when a backend
//! reads them. Any of them may be a secret, so no message shows a value.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Once};

use super::keys::{Key, RESERVED_VARIABLES, VARIABLE_PREFIX, clean};
use super::origins::{Origin, RawValue};
use crate::types::error::{Result, error, require};

/// The key of a backend's setting, in lower case and with `_` for `-`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BackendKey {
    backend: String,
    name: String,
}

fn normalize(name: &str) -> String {
    clean(name).to_ascii_lowercase().replace('-', "_")
}

impl BackendKey {
    /// Reads `BACKEND.NAME`.
    pub fn parse(key: &str) -> Result<Self> {
        let (backend, name) = key.split_once('.').unwrap_or((key, ""));
        let (backend, name) = (normalize(backend), normalize(name));
        let is_word = |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
        require!(
            is_word(&backend) && is_word(&name),
            "{key:?} is not the key of a backend's setting; expected BACKEND.NAME, of letters, digits, _ and -"
        );
        Ok(Self { backend, name })
    }

    /// The environment variable that gives this setting.
    pub fn variable(&self) -> String {
        format!("{VARIABLE_PREFIX}{}_{}", self.backend, self.name).to_ascii_uppercase()
    }

    /// Whether anyccl itself reads that variable, as it does the one for `host.id`.
    pub fn has_built_in_variable(&self) -> bool {
        is_built_in_variable(&self.variable())
    }
}

impl fmt::Display for BackendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.backend, self.name)
    }
}

pub(super) fn is_built_in_variable(name: &str) -> bool {
    RESERVED_VARIABLES.contains(&name) || name.strip_prefix(VARIABLE_PREFIX).is_some_and(|key| Key::named(key).is_ok())
}

/// The name of a backend that the program knows, and the keys of the settings that the backend declares.
pub(crate) type Declaration<'a> = (&'a str, Vec<BackendKey>);

/// Everything that was given for backends' settings, whether or not such a backend exists.
#[derive(Clone)]
pub(crate) struct BackendSettings {
    /// The values from the builder and the config file. Where both have a key, this holds the builder's.
    pub(super) keyed: BTreeMap<BackendKey, RawValue>,
    /// The `ANYCCL_` variables that are not built in. A variable's name does not show where the backend's name ends.
    pub(super) variables: BTreeMap<String, RawValue>,
    /// Clones share this, so that the ranks of `connect_local` do not each repeat the warnings.
    warned: Arc<Once>,
}

impl Default for BackendSettings {
    fn default() -> Self {
        Self { keyed: BTreeMap::new(), variables: BTreeMap::new(), warned: Arc::new(Once::new()) }
    }
}

impl BackendSettings {
    /// The value from the builder, or else the environment, or else the config file.
    pub(super) fn get(&self, key: &BackendKey) -> Option<&RawValue> {
        let keyed = self.keyed.get(key);
        let from_builder = keyed.filter(|value| value.origin.file().is_none());
        from_builder.or_else(|| self.variables.get(&key.variable())).or(keyed)
    }

    /// The origins of the values that `backend` would read for the keys in the builder and the config file.
    pub(super) fn origins_for(&self, backend: &str) -> impl Iterator<Item = &Origin> {
        let backend = normalize(backend);
        let keys = self.keyed.keys().filter(move |key| key.backend == backend);
        keys.filter_map(|key| self.get(key)).map(|value| &value.origin)
    }

    /// Refuses a key that its backend does not declare. The config file and the environment may serve other programs
    /// too, so a file's table for an unknown backend and an unknown variable only log a warning.
    pub fn check(&self, backends: &[Declaration<'_>]) -> Result<()> {
        let declared: Vec<_> = backends.iter().flat_map(|(_, keys)| keys).collect();
        let mut warnings = Vec::new();
        for (key, RawValue { origin, .. }) in self.keyed.iter().filter(|(key, _)| !declared.contains(key)) {
            let names = || join(backends.iter().map(|(name, _)| name));
            let reason = match backends.iter().find(|(name, _)| normalize(name) == key.backend) {
                Some(_) if origin.file().is_some() && Key::named(&key.name).is_ok() => {
                    format!("put {} above the first table", key.name)
                }
                Some((name, keys)) if keys.is_empty() => format!("the backend {name} has no settings of its own"),
                Some((_, keys)) => format!("expected one of {}", join(keys)),
                None if origin.file().is_none() => format!("expected one of the backends {} before the dot", names()),
                None if self.has_only_built_in_names(&key.backend) => {
                    format!("{} is not a backend; put {} above the first table", key.backend, key.name)
                }
                None => {
                    warnings.push(format!("{origin} is ignored: this program has only the backends {}", names()));
                    continue;
                }
            };
            return Err(error!(InvalidArgument, "{origin}: unknown setting; {reason}"));
        }
        for name in self.variables.keys().filter(|&name| declared.iter().all(|key| key.variable() != *name)) {
            let own = Key::names().map(String::from);
            let choices = join(own.chain(declared.iter().map(ToString::to_string)));
            warnings.push(format!("{name} is ignored: unknown setting; expected one of {choices}"));
        }
        self.warned.call_once(|| warnings.iter().for_each(|warning| tracing::warn!("{warning}")));
        Ok(())
    }

    /// Whether a table looks like anyccl's own settings under a heading such as `[settings]`. Ignoring that table
    /// could leave a job without its secret or TLS.
    fn has_only_built_in_names(&self, table: &str) -> bool {
        self.keyed.keys().filter(|key| key.backend == table).all(|key| Key::named(&key.name).is_ok())
    }
}

fn join(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

impl fmt::Debug for BackendSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.keyed.keys().map(ToString::to_string).chain(self.variables.keys().cloned());
        f.debug_list().entries(names.map(|name| format!("{name} = (hidden)"))).finish()
    }
}
