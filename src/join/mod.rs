//! Forming a job. Rank 0 posts an invitation in the store; the others bring it their cards and get the roster back.
//!
//! The invitation carries a fresh job id, so whatever an earlier job left in the store leads nowhere.

#[cfg(test)]
mod fuzz;
mod guest;
mod host;
#[cfg(test)]
mod tests;
mod venue;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use self::venue::Venue;
use crate::config::{Config, Meeting};
use crate::error::{Error, Result, error};
use crate::net::Door;
use crate::os::machine;
use crate::store::BroadcastStore;
use crate::sync;

const REREAD_EVERY: Duration = Duration::from_millis(250);
/// Raised with every change to what ranks send each other, over any backend.
const PROTOCOL_VERSION: u32 = 1;

/// Who is in the job, as every rank knows it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub job: u128,
    /// Where each rank's control thread listens.
    pub addresses: Vec<SocketAddr>,
    /// For each rank, the lowest rank on its host.
    pub hosts: Vec<usize>,
}

impl Roster {
    pub fn alone() -> Result<Self> {
        Ok(Self { job: crate::net::nonce()?, addresses: Vec::new(), hosts: vec![0] })
    }
}

// These messages must stay readable across protocol versions, so that a difference in version can be reported.

#[derive(Serialize, Deserialize, PartialEq)]
struct Invitation {
    job: u128,
    address: SocketAddr,
}

#[derive(Serialize, Deserialize)]
struct Card {
    job: u128,
    rank: usize,
    settings: Vec<(String, String)>,
    time_left: Duration,
    fingerprint: String,
    host_id: Option<String>,
    /// The first address serves a job that spans hosts, the last one a job that does not.
    addresses: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Seated,
    Complete(Roster),
    Failed(#[serde(with = "crate::error::wire")] Error),
}

/// Meets the other ranks. Returns the roster, and the door that it lists for this rank.
pub(crate) fn join(config: &Config, start: Instant) -> Result<(Roster, Door)> {
    let venue = Venue::open(config, sync::deadline(start, config.timeout))?;
    let (roster, doors) = if config.rank == 0 { host::host(&venue) } else { guest::visit(&venue) }?;
    let listed = doors.into_iter().find(|door| roster.addresses.get(config.rank) == Some(&door.address()));
    match listed {
        Some(door) if roster.addresses.len() == config.world_size && roster.hosts.len() == config.world_size => {
            // Rank 0 has said so already.
            if config.rank != 0 {
                warn_if_unguarded(config, door.address().ip());
            }
            Ok((roster, door))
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

fn warn_if_unguarded(config: &Config, ip: IpAddr) {
    if !ip.is_loopback() && config.secret.is_none() && !config.has_tls() {
        tracing::warn!(
            "listening on {ip} with no secret, so whoever can reach it could join the job; set ANYCCL_SECRET"
        );
    }
}

/// Opens this rank's doors. Whether the job spans hosts is not known yet, so there may be two; one is closed later.
fn make_card(venue: &Venue<'_>, job: u128, ip: IpAddr) -> Result<(Card, Vec<Door>)> {
    let &Venue { config, deadline, .. } = venue;
    let ips = [Some(ip), (!ip.is_loopback() && config.interface.is_none()).then_some(Ipv4Addr::LOCALHOST.into())];
    let doors = ips.into_iter().flatten().map(|ip| venue.open_door(ip)).collect::<Result<Vec<_>>>()?;
    let mut settings = vec![("protocol version".into(), PROTOCOL_VERSION.to_string())];
    settings.extend(config.shared_settings());
    let card = Card {
        job,
        rank: config.rank,
        settings,
        time_left: deadline.saturating_duration_since(Instant::now()),
        fingerprint: machine::fingerprint(),
        host_id: config.host_id.clone(),
        addresses: doors.iter().map(Door::address).collect(),
    };
    Ok((card, doors))
}
