//! Remembers where each setting was given, so that an error found long after parsing can still name the config file.

use std::collections::HashMap;
use std::fmt;

use super::keys::Key;
use crate::types::error::Error;

/// The unchecked text of a setting, and where it was given.
#[derive(Clone)]
pub(super) struct RawValue {
    pub text: String,
    pub origin: Origin,
}

/// Where a setting was given. It is displayed as the name under which the user will find the setting there.
#[derive(Clone, PartialEq)]
pub(super) enum Origin {
    Builder { key: String },
    Variable(String),
    File { path: String, key: String },
}

impl Origin {
    /// The path of the config file, if the setting came from one.
    pub fn file(&self) -> Option<&str> {
        if let Self::File { path, .. } = self { Some(path) } else { None }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builder { key: name } | Self::Variable(name) => f.write_str(name),
            Self::File { path, key } => write!(f, "config file {path}: {key}"),
        }
    }
}

/// The origin of each built-in setting that is not left to its default.
#[derive(Clone, Default)]
pub(crate) struct Origins(pub(super) HashMap<Key, Origin>);

impl Origins {
    /// The name to show for `key` in a message about its value.
    pub fn describe(&self, key: Key) -> String {
        self.0.get(&key).map_or_else(|| key.to_string(), Origin::to_string)
    }

    /// Adds the config file's path to `error` if the file sets any of `keys`, the settings that may have caused it.
    pub fn name_file(&self, keys: &[Key], error: Error) -> Error {
        name_file(self.of(keys), error)
    }

    pub(super) fn of(&self, keys: &[Key]) -> impl Iterator<Item = &Origin> {
        keys.iter().filter_map(|key| self.0.get(key))
    }
}

// Two configurations with the same values print the same, wherever those came from.
impl fmt::Debug for Origins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Adds to `error` which of `suspects` the config file sets. An error that names the file already is left as it is,
/// since the code nearest to the failure knows best which setting caused it.
pub(super) fn name_file<'a>(suspects: impl Iterator<Item = &'a Origin>, error: Error) -> Error {
    let in_file = suspects.filter_map(|origin| match origin {
        Origin::File { path, key } => Some((path, key.as_str())),
        _ => None,
    });
    let (paths, keys): (Vec<_>, Vec<_>) = in_file.unzip();
    match paths.first().map(|path| format!("config file {path}")) {
        Some(file) if !error.to_string().contains(&file) => error.noting(format!("{file} sets {}", keys.join(", "))),
        _ => error,
    }
}
