//! The kinds of store in which the ranks of a job can find each other, and the URLs that name them.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Config, identity, values};
use crate::bootstrap::store::{Broadcast, Store};
use crate::platform::os::files;
use crate::types::error::{Result, error, require};

/// Text that no message shows.
#[derive(Clone)]
pub(crate) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

/// The store that the ranks use. Its `Debug` form completes a message, as in "did not appear in Redis".
#[derive(Clone)]
pub(crate) enum StoreKind {
    /// The store that rank 0 serves on the master port.
    Master,
    /// The store that torchrun serves there.
    Torchrun,
    /// A folder of this user's, for a job on one host whose launcher gives no address.
    Private,
    /// The launcher gives no address, and the job has several hosts.
    Unknown,
    Folder(PathBuf),
    Redis(#[cfg_attr(not(feature = "redis"), allow(dead_code))] Secret),
    Store(Arc<dyn Store>),
    Broadcast(Arc<Broadcast>),
}

impl fmt::Debug for StoreKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Master => f.write_str("on the master port"),
            Self::Torchrun => f.write_str("in torchrun's store"),
            Self::Private | Self::Unknown => f.write_str("on this host"),
            Self::Folder(folder) => write!(f, "in the folder {}", folder.display()),
            Self::Redis(_) => f.write_str("in Redis"),
            Self::Store(_) => f.write_str("in the store"),
            Self::Broadcast(_) => f.write_str("after the broadcast"),
        }
    }
}

/// Parses the `rendezvous` setting into `config`.
pub(super) fn apply_url(url: &str, config: &mut Config) -> Result<()> {
    let expected =
        || error!(InvalidArgument, "expected tcp://HOST:PORT, file:///FOLDER or redis://HOST, and perhaps ?job=NAME");
    let (url, job) = url.rsplit_once('?').map_or((url, None), |(url, query)| (url, Some(query)));
    if let Some(query) = job {
        let name = query.strip_prefix("job=").ok_or_else(expected)?;
        require!(
            identity::is_plain(name) && (1..=128).contains(&name.len()),
            "expected a job of 1 to 128 letters, digits, ., _ and -"
        );
        config.job.name = name.into();
    }
    let (scheme, rest) = url.split_once("://").ok_or_else(expected)?;
    config.store_kind = match scheme.to_ascii_lowercase().as_str() {
        "tcp" => {
            let (host, port) = rest.trim_end_matches('/').rsplit_once(':').ok_or_else(expected)?;
            (config.master_addr, config.master_port) = (Some(values::host(host)?), Some(values::port(port)?));
            StoreKind::Master
        }
        "file" if rest.trim_start_matches('/').starts_with(['~', '$']) || rest.contains("%USERPROFILE%") => {
            StoreKind::Folder(values::path(rest.trim_start_matches('/'), config.home.as_deref())?)
        }
        "file" => StoreKind::Folder(files::path_of_url(rest).ok_or_else(expected)?),
        "redis" => StoreKind::Redis(Secret(format!("redis://{rest}"))),
        _ => return Err(expected()),
    };
    Ok(())
}
