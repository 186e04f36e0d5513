//! The key files by which a user's ranks know each other on the master port, when they have been given no secret.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::bootstrap::config::Config;
use crate::bootstrap::net;
use crate::platform::os::{files, machine};

const KEY_BYTES: std::ops::RangeInclusive<usize> = 16..=1024;

pub(super) struct Keys {
    pub found: Vec<Vec<u8>>,
    /// What became of the key in the home folder, for a message.
    pub home_state: String,
}

impl Keys {
    /// Only rank 0 makes those that are missing, so that a host with a home of its own gets no key that fits nothing.
    pub fn load(config: &Config) -> Keys {
        let load = |path: &Path| read_or_make(path, config.rank == 0);
        // Containers may share this folder without being one host, so the key is tied to the host.
        let of_host = files::private_folder().and_then(|folder| load(&folder.join("key")));
        let of_host = of_host.map(|key| [key, machine::fingerprint().into_bytes()].concat());
        let (of_home, home_state) = match home_key(config).map(|path| (load(&path), path)) {
            None => (None, format!("{} is not set", files::HOME_VARIABLE)),
            Some((Ok(key), path)) => (Some(key), format!("{} is not the same as rank 0's", path.display())),
            Some((Err(cause), path)) => (None, format!("{} cannot be used: {cause}", path.display())),
        };
        Keys { found: of_host.into_iter().chain(of_home).collect(), home_state }
    }
}

fn home_key(config: &Config) -> Option<PathBuf> {
    Some(config.home.as_ref()?.join(".anyccl").join("key"))
}

fn read_or_make(path: &Path, may_make: bool) -> io::Result<Vec<u8>> {
    let read = || files::read_private(path, *KEY_BYTES.end() as u64 + 1);
    let text = match read() {
        Err(cause) if cause.kind() == ErrorKind::NotFound && may_make => {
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
