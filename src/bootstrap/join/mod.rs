//! Forms a job. Rank 0, the [`root`], publishes a [`BootstrapHandle`] in the store. Every other rank, a [`client`],
//! reads it, sends the root a join [`request`], and gets the [`Roster`] back.
//!
//! Each handle has a fresh id and admits ranks only while its job forms, so a stale entry in a store does no harm.
//!
//! A running job publishes the handle of its [`wait_list`] in the same way, for a [`newcomer`] to find.

mod address;
mod client;
#[cfg(test)]
mod fuzz;
mod key_files;
mod newcomer;
mod regrouping;
mod rendezvous;
mod request;
mod root;
mod secret;
#[cfg(test)]
mod tests;
mod wait_list;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer, Serialize};

pub(crate) use self::newcomer::await_admission;
pub(crate) use self::regrouping::{NewRoot, join_new_root};
use self::rendezvous::{Entry, Rendezvous};
use self::secret::PublishedSecret;
pub(crate) use self::wait_list::{Admission, Applicant, WaitList};
use crate::bootstrap::config::{Config, Key, StoreKind};
use crate::bootstrap::net::Listener;
use crate::bootstrap::store::BroadcastStore;
use crate::platform::os::machine;
use crate::platform::sync;
use crate::types::error::{Error, ErrorKind, Result, error};
use crate::types::signature::checksum;

/// How often a waiting rank reads the store again, in case another root has published a handle.
const REREAD_EVERY: Duration = Duration::from_millis(250);
/// Raise this with every change to what ranks send each other, over any backend.
pub(crate) const PROTOCOL_VERSION: u32 = 4;

/// The job's ranks and their addresses. Every rank has the same roster.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// The job's random id. Only its ranks know it, and it is never put in a store.
    pub job: u128,
    /// Where each rank's control thread listens.
    pub addresses: Vec<SocketAddr>,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
}

impl Roster {
    /// The roster of a job of one rank, which listens nowhere.
    pub fn alone() -> Result<Self> {
        Ok(Self { job: crate::bootstrap::net::nonce()?, addresses: Vec::new(), hosts: vec![0] })
    }
}

// These messages and `JoinRequest` must stay readable across protocol versions, so that a difference in version can be
// reported. New fields go at the end, and are read with `or_default`.

fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(input: D) -> std::result::Result<T, D::Error> {
    Ok(T::deserialize(input).unwrap_or_default())
}

/// What the root publishes in the store so that clients can reach it, like NCCL's unique id.
#[derive(Clone, Serialize, Deserialize, PartialEq)]
pub(crate) struct BootstrapHandle {
    id: u128,
    address: SocketAddr,
    #[serde(deserialize_with = "or_default")]
    secret: PublishedSecret,
    /// Set if the root listens on the wildcard address, which makes `address` only a guess. It holds the root's
    /// [`host_hash`], and the address for the clients on that host.
    #[serde(deserialize_with = "or_default")]
    wildcard: Option<(u32, SocketAddr)>,
}

/// A number that is equal for processes on the same host.
fn host_hash() -> u32 {
    checksum(machine::fingerprint().bytes().map(u64::from))
}

/// What the root sends to a client that has made a join request.
#[derive(Serialize, Deserialize)]
enum JoinReply {
    /// The request is valid. The result follows once all ranks have arrived.
    Accepted,
    Complete(Roster),
    Failed(#[serde(with = "crate::types::error::wire")] Error),
    /// The text says which ranks are still missing, for the client to log.
    Waiting(String),
    /// Tells the client to listen on this address too, and to send its request again.
    ListenOn(IpAddr),
}

/// A timer that fires once, when a rank has waited so long that its user should be told why.
struct WaitWarning(Option<Instant>);

impl WaitWarning {
    /// Starts the timer for a rank that has `waited` already. If that is past the limit, the rank has logged its
    /// warning, and the timer never fires.
    fn after(waited: Duration) -> Self {
        Self(Duration::from_secs(30).checked_sub(waited).map(|left| Instant::now() + left))
    }

    fn take_if_due(&mut self) -> bool {
        self.0.take_if(|due| Instant::now() >= *due).is_some()
    }

    fn warn_if_due(&mut self, missing_ranks: impl FnOnce() -> String) {
        if self.take_if_due() {
            warn_still_waiting(&missing_ranks());
        }
    }
}

fn warn_still_waiting(missing_ranks: &str) {
    tracing::warn!("connect is still waiting: {missing_ranks}");
}

/// Forms the job with the other ranks. Returns the roster, and the listener whose address it has for this rank.
pub(crate) fn join(config: &Config, start: Instant) -> Result<(Roster, Listener)> {
    try_join(config, start).map_err(|error| config.origins.name_file(&suspect_settings(config, &error), error))
}

/// The settings that may have caused a failure to join, where the code that failed has not named one.
fn suspect_settings(config: &Config, error: &Error) -> Vec<Key> {
    let message = error.to_string();
    let mut shared = config.shared_settings().into_iter().map(|(name, _)| name);
    let differing = shared.find(|name| message.starts_with(&format!("connect: {name} is ")));
    match (error.kind(), differing) {
        (ErrorKind::Mismatch, Some(name)) => Key::named(&name).into_iter().collect(),
        (ErrorKind::Mismatch, None) => {
            [[Key::Rank, Key::Secret, Key::TrustNetwork], Key::TLS, Key::RENDEZVOUS].concat()
        }
        (ErrorKind::Timeout, _) => [&[Key::WorldSize, Key::Timeout, Key::Interface], &Key::RENDEZVOUS[..]].concat(),
        // An address is malformed, or is missing in a job of several ranks.
        (ErrorKind::InvalidArgument, _) => [&[Key::WorldSize], &Key::RENDEZVOUS[..]].concat(),
        (ErrorKind::Unavailable, _) => Key::RENDEZVOUS.into(),
        _ => Vec::new(),
    }
}

fn try_join(config: &Config, start: Instant) -> Result<(Roster, Listener)> {
    let rendezvous = Rendezvous::open(config, Entry::Root, sync::deadline(start, config.timeout))?;
    into_listed(config, if config.rank == 0 { root::run(&rendezvous) } else { client::run(&rendezvous) }?)
}

/// Keeps the one of this rank's listeners that the roster names, and makes it admit only the job's ranks.
fn into_listed(config: &Config, (roster, listeners): (Roster, Vec<Listener>)) -> Result<(Roster, Listener)> {
    let listed = listeners.into_iter().find(|listener| roster.addresses.get(config.rank) == Some(&listener.address()));
    match listed {
        Some(mut listener)
            if roster.addresses.len() == config.world_size && roster.hosts.len() == config.world_size =>
        {
            listener.auth = listener.auth.for_job(roster.job);
            Ok((roster, listener))
        }
        _ => Err(error!(Backend by 0, "rank 0 sent a roster that does not fit this job")),
    }
}

/// Does what a rank must still do if it fails before joining: it takes part in the program's broadcast, where the other
/// ranks would otherwise wait with no timeout.
pub(crate) fn abandon(config: &Config) {
    if let (StoreKind::Broadcast(broadcast), 2..) = (&config.store_kind, config.world_size)
        && !config.join
    {
        drop(BroadcastStore::new(Arc::clone(broadcast)));
    }
}
