//! Tells the ranks of one job from those of another that uses the same port or store.

use serde::{Deserialize, Serialize};

use crate::types::signature::checksum;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct JobIdentity {
    /// The job's name, from `?job=` or the launcher. It is the same on all ranks, and may be empty.
    pub name: String,
    /// Further names, as pairs of a launcher and its name for the job. Some ranks may lack them, so only a difference
    /// counts.
    pub aliases: Vec<(String, String)>,
}

/// Whether a name can be used as it is in a key or a file's name.
pub(super) fn is_plain(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl JobIdentity {
    /// If the identities are of different jobs, returns the names that differ, this one's first.
    pub fn difference(&self, other: &Self) -> Option<[String; 2]> {
        if self.name != other.name {
            return Some([self.to_string(), other.to_string()]);
        }
        self.aliases.iter().find_map(|(launcher, ours)| {
            let (_, theirs) = other.aliases.iter().find(|alias| alias.0 == *launcher && alias.1 != *ours)?;
            Some([ours.clone(), theirs.clone()])
        })
    }

    /// The name as a part of a key or of a file's name.
    pub fn as_key(&self) -> String {
        match is_plain(&self.name) {
            true => self.name.clone(),
            false => format!("{:08x}", checksum(self.name.bytes().map(u64::from))),
        }
    }
}

impl std::fmt::Display for JobIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.name.as_str() {
            "" => f.write_str("a job with no name"),
            name if is_plain(name) => write!(f, "job {name}"),
            name => f.write_str(name),
        }
    }
}
