//! What a rank tells rank 0 about itself, and the listeners at which the other ranks will find it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{PROTOCOL_VERSION, Venue, address, or_default};
use crate::bootstrap::config::{JobIdentity, Key};
use crate::bootstrap::net::{FramedStream, Guard, Listener};
use crate::platform::os::machine;
use crate::platform::os::resources;
use crate::types::error::wire::Sent;
use crate::types::error::{Error, Result, error};

#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    pub invitation: u128,
    pub rank: usize,
    pub settings: Vec<(String, String)>,
    pub time_left: Duration,
    pub fingerprint: String,
    pub host_id: Option<String>,
    /// The first address serves a job that spans hosts, the last one a job that does not.
    pub addresses: Vec<SocketAddr>,
    #[serde(deserialize_with = "or_default")]
    pub job: JobIdentity,
    #[serde(deserialize_with = "or_default")]
    pub waited: Duration,
    /// Why this rank cannot take part.
    #[serde(deserialize_with = "or_default")]
    pub failure: Option<Sent>,
}

/// A rank's card, and the listeners that it lists.
pub(super) struct Entry {
    pub card: Card,
    pub listeners: Vec<Listener>,
    guard: Guard,
}

impl Entry {
    /// Whether the job spans hosts is not known yet, so there may be two listeners; one is closed later. A failure goes on
    /// the card, so that all ranks learn of it.
    pub fn new(venue: &Venue<'_>, invitation: u128, guard: &Guard, ip: Result<IpAddr>) -> Self {
        let &Venue { config, deadline, .. } = venue;
        let mut settings = vec![("protocol version".into(), PROTOCOL_VERSION.to_string())];
        settings.extend(config.shared_settings());
        let time_left = deadline.saturating_duration_since(Instant::now());
        let card = Card {
            invitation,
            rank: config.rank,
            settings,
            time_left,
            fingerprint: machine::fingerprint(),
            host_id: config.host_id.clone(),
            addresses: Vec::new(),
            job: config.job.clone(),
            waited: config.timeout.saturating_sub(time_left),
            failure: None,
        };
        let mut entry = Self { card, listeners: Vec::new(), guard: guard.clone() };
        let prepared = ip.and_then(|ip| {
            if !ip.is_loopback() && config.interface.is_none() {
                entry.open(venue, Ipv4Addr::LOCALHOST.into())?;
            }
            entry.open(venue, ip).and_then(|()| resources::require_for_control(config.world_size))
        });
        entry.record(prepared);
        entry
    }

    /// For a rank that has listened on loopback only, in a job that has turned out to span hosts.
    pub fn listen_on(&mut self, venue: &Venue<'_>, ip: IpAddr) {
        let opened = match venue.config.interface {
            Some(_) => {
                let error = error!(Unavailable, "interface is loopback, but the job has several hosts");
                Err(venue.config.origins.name_file(&[Key::Interface], error))
            }
            None => self.open(venue, ip),
        };
        self.record(opened);
    }

    pub fn failure(&self) -> Option<Error> {
        self.card.failure.as_ref().map(|failure| failure.0.clone())
    }

    fn open(&mut self, venue: &Venue<'_>, ip: IpAddr) -> Result<()> {
        let listener = address::open_listener(venue.config, ip, &self.guard)?;
        self.card.addresses.insert(0, listener.address());
        self.listeners.push(listener);
        Ok(())
    }

    fn record(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            let (rank, error) = (self.card.rank, error.shortened(FramedStream::STRANGER_LIMIT / 2));
            self.card.failure = Some(Sent(error.with_peer(rank).during(format_args!("connect: on rank {rank}"))));
        }
    }
}
