//! Forming a job. Rank 0 posts an invitation in the store; the others bring it their cards and get the roster back.
//!
//! Each invitation has a fresh id and admits ranks only while its job forms, so whatever is left in a store leads nowhere.

mod address;
mod card;
#[cfg(test)]
mod fuzz;
mod guest;
mod host;
mod keys;
#[cfg(test)]
mod tests;
mod ticket;
mod venue;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer, Serialize};

use self::ticket::Ticket;
use self::venue::Venue;
use crate::bootstrap::config::{Config, Key, Meeting};
use crate::bootstrap::net::Listener;
use crate::bootstrap::store::BroadcastStore;
use crate::platform::os::machine;
use crate::platform::sync;
use crate::types::error::{Error, ErrorKind, Result, error};
use crate::types::signature::checksum;

const REREAD_EVERY: Duration = Duration::from_millis(250);
/// Raised with every change to what ranks send each other, over any backend.
const PROTOCOL_VERSION: u32 = 2;

/// Who is in the job, as every rank knows it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    /// Known to the job's ranks only, and never in a store.
    pub job: u128,
    /// Where each rank's control thread listens.
    pub addresses: Vec<SocketAddr>,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
}

impl Roster {
    pub fn alone() -> Result<Self> {
        Ok(Self { job: crate::bootstrap::net::nonce()?, addresses: Vec::new(), hosts: vec![0] })
    }
}

// These messages and the card must stay readable across protocol versions, so that a difference in version can be
// reported. New fields go at the end, and are read with `or_default`.

fn or_default<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(input: D) -> std::result::Result<T, D::Error> {
    Ok(T::deserialize(input).unwrap_or_default())
}

#[derive(Serialize, Deserialize, PartialEq)]
struct Invitation {
    id: u128,
    address: SocketAddr,
    #[serde(deserialize_with = "or_default")]
    ticket: Ticket,
    /// If rank 0 listens on all its addresses, so that `address` is only a guess: its [`host_number`], and the address
    /// for the ranks on that host.
    #[serde(deserialize_with = "or_default")]
    everywhere: Option<(u32, SocketAddr)>,
}

fn host_number() -> u32 {
    checksum(machine::fingerprint().bytes().map(u64::from))
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Seated,
    Complete(Roster),
    Failed(#[serde(with = "crate::types::error::wire")] Error),
    /// Who is still missing.
    Waiting(String),
    /// The rank is to listen on this address too, and to send its card again.
    ListenOn(IpAddr),
}

/// Falls due once, when a rank has waited so long that its user should hear why.
struct Reminder(Option<Instant>);

impl Reminder {
    /// Never due if the rank has waited that long already, since it has then said so.
    fn after(waited: Duration) -> Self {
        Self(Duration::from_secs(30).checked_sub(waited).map(|left| Instant::now() + left))
    }

    fn take_if_due(&mut self) -> bool {
        self.0.take_if(|due| Instant::now() >= *due).is_some()
    }

    fn warn_if_due(&mut self, absence: impl FnOnce() -> String) {
        if self.take_if_due() {
            warn_of(&absence());
        }
    }
}

fn warn_of(absence: &str) {
    tracing::warn!("connect is still waiting: {absence}");
}

/// Meets the other ranks. Returns the roster, and the listener that it lists for this rank.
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
    let venue = Venue::open(config, sync::deadline(start, config.timeout))?;
    let (roster, listeners) = if config.rank == 0 { host::host(&venue) } else { guest::visit(&venue) }?;
    let listed = listeners.into_iter().find(|listener| roster.addresses.get(config.rank) == Some(&listener.address()));
    match listed {
        Some(mut listener)
            if roster.addresses.len() == config.world_size && roster.hosts.len() == config.world_size =>
        {
            listener.guard = listener.guard.for_job(roster.job);
            Ok((roster, listener))
        }
        _ => Err(error!(Backend by 0, "rank 0 sent a roster that does not fit this job")),
    }
}

/// For a rank that cannot even try. The others may be waiting for it in a broadcast, where no timeout applies.
pub(crate) fn stay_away(config: &Config) {
    if let (Meeting::Broadcast(broadcast), 2..) = (&config.meeting, config.world_size) {
        drop(BroadcastStore::new(Arc::clone(broadcast)));
    }
}
