//! The key files with which one user's ranks authenticate on the master port when no secret is set.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::bootstrap::config::Config;
use crate::bootstrap::net;
use crate::platform::os::{files, machine};

const KEY_BYTES: std::ops::RangeInclusive<usize> = 16..=1024;

/// The keys that this process can read: one for this host and one in the home folder, or fewer.
pub(super) struct KeyFiles {
    pub found: Vec<Vec<u8>>,
    /// Describes the key in the home folder, for the error that is given if no key matches.
    pub home_state: String,
}

impl KeyFiles {
    /// Reads the keys. Only rank 0 creates missing ones, so that a host with a separate home folder is not left with a
    /// key that matches no other.
    pub fn load(config: &Config) -> KeyFiles {
        let load = |path: &Path| read_or_create(path, config.rank == 0);
        // Containers may share this folder without being one host, so the key is tied to the host.
        let of_host = files::private_folder().and_then(|folder| load(&folder.join("key")));
        let of_host = of_host.map(|key| [key, machine::fingerprint().into_bytes()].concat());
        let (of_home, home_state) = match home_key(config).map(|path| (load(&path), path)) {
            None => (None, format!("{} is not set", files::HOME_VARIABLE)),
            Some((Ok(key), path)) => (Some(key), format!("{} is not the same as rank 0's", path.display())),
            Some((Err(cause), path)) => (None, format!("{} cannot be used: {cause}", path.display())),
        };
        KeyFiles { found: of_host.into_iter().chain(of_home).collect(), home_state }
    }
}

fn home_key(config: &Config) -> Option<PathBuf> {
    Some(config.home.as_ref()?.join(".anyccl").join("key"))
}

fn read_or_create(path: &Path, may_create: bool) -> io::Result<Vec<u8>> {
    let read = || files::read_private(path, *KEY_BYTES.end() as u64 + 1);
    let text = match read() {
        Err(cause) if cause.kind() == ErrorKind::NotFound && may_create => {
            let key = net::nonce().and_then(|first| Ok(format!("{first:032x}{:032x}\n", net::nonce()?)));
            files::create_private_once(path, key.map_err(io::Error::other)?.as_bytes()).and_then(|()| read())
        }
        outcome => outcome,
    }?;
    let key = text.trim_ascii();
    match KEY_BYTES.contains(&key.len()) {
        true => Ok(key.into()),
        false => Err(io::Error::other("it does not hold 16 to 1024 bytes; delete it to get a new one")),
    }
}
