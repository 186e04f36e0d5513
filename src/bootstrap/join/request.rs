//! What a rank tells rank 0 about itself, and the listeners at which the other ranks will find it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{PROTOCOL_VERSION, Rendezvous, address, or_default};
use crate::bootstrap::config::{Config, JobIdentity, Key};
use crate::bootstrap::net::{Authenticator, FramedStream, Listener};
use crate::platform::os::machine;
use crate::platform::os::resources;
use crate::types::error::wire::Sent;
use crate::types::error::{Error, Result, error};

/// A rank's description of itself. The root checks it, and builds the roster from those of all ranks.
#[derive(Serialize, Deserialize)]
pub(super) struct JoinRequest {
    pub handle_id: u128,
    pub rank: usize,
    /// The protocol version and the settings that must be equal on all ranks, as names and values.
    pub settings: Vec<(String, String)>,
    pub time_left: Duration,
    pub fingerprint: String,
    pub host_id: Option<String>,
    /// Where the rank listens. A job that spans hosts uses the first address, and a job on one host the last.
    pub addresses: Vec<SocketAddr>,
    #[serde(deserialize_with = "or_default")]
    pub job: JobIdentity,
    /// How long the rank had been connecting when it made the request.
    #[serde(deserialize_with = "or_default")]
    pub waited: Duration,
    /// Why this rank cannot take part.
    #[serde(deserialize_with = "or_default")]
    pub failure: Option<Sent>,
}

/// The protocol version and the settings that must be equal on all ranks.
pub(super) fn compared_settings(config: &Config) -> Vec<(String, String)> {
    [vec![("protocol version".into(), PROTOCOL_VERSION.to_string())], config.shared_settings()].concat()
}

/// This rank's listeners, and the join request that has their addresses.
pub(super) struct LocalEndpoints {
    pub request: JoinRequest,
    pub listeners: Vec<Listener>,
    auth: Authenticator,
}

impl LocalEndpoints {
    /// Opens the listeners. Whether the job spans hosts is not known yet, so there may be one on `ip` and one on
    /// loopback; the unused one is closed later. A failure is recorded in the request, so that all ranks learn of it.
    pub fn new(rendezvous: &Rendezvous<'_>, handle_id: u128, auth: &Authenticator, ip: Result<IpAddr>) -> Self {
        let &Rendezvous { config, deadline, .. } = rendezvous;
        let time_left = deadline.saturating_duration_since(Instant::now());
        let request = JoinRequest {
            handle_id,
            rank: config.rank,
            settings: compared_settings(config),
            time_left,
            fingerprint: machine::fingerprint(),
            host_id: config.host_id.clone(),
            addresses: Vec::new(),
            job: config.job.clone(),
            waited: config.timeout.saturating_sub(time_left),
            failure: None,
        };
        let mut endpoints = Self { request, listeners: Vec::new(), auth: auth.clone() };
        let prepared = ip.and_then(|ip| {
            if !ip.is_loopback() && config.interface.is_none() {
                endpoints.open(rendezvous, Ipv4Addr::LOCALHOST.into())?;
            }
            endpoints.open(rendezvous, ip).and_then(|()| resources::require_for_control(config.world_size))
        });
        endpoints.record(prepared);
        endpoints
    }

    /// Adds a listener on `ip`, for a rank that has only one on loopback in a job that turns out to span hosts.
    pub fn listen_on(&mut self, rendezvous: &Rendezvous<'_>, ip: IpAddr) {
        let opened = match rendezvous.config.interface {
            Some(_) => {
                let error = error!(Unavailable, "interface is loopback, but the job has several hosts");
                Err(rendezvous.config.origins.name_file(&[Key::Interface], error))
            }
            None => self.open(rendezvous, ip),
        };
        self.record(opened);
    }

    pub fn failure(&self) -> Option<Error> {
        self.request.failure.as_ref().map(|failure| failure.0.clone())
    }

    fn open(&mut self, rendezvous: &Rendezvous<'_>, ip: IpAddr) -> Result<()> {
        let listener = address::open_listener(rendezvous.config, ip, &self.auth)?;
        self.request.addresses.insert(0, listener.address());
        self.listeners.push(listener);
        Ok(())
    }

    fn record(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            let (rank, error) = (self.request.rank, error.shortened(FramedStream::UNTRUSTED_LIMIT / 2));
            self.request.failure = Some(Sent(error.with_peer(rank).during(format_args!("connect: on rank {rank}"))));
        }
    }
}
