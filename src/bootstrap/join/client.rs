//! Joins a job as a client, which is any rank but 0: finds the root, sends it a request, and waits for the roster.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use super::request::LocalEndpoints;
use super::{
    BootstrapHandle, JoinReply, REREAD_EVERY, Rendezvous, Roster, WaitWarning, address, host_hash, warn_still_waiting,
};
use crate::bootstrap::net::{self, Authenticator, FramedStream, Listener};
use crate::platform::os::socket::{self, Keepalive};
use crate::types::error::{Error, OrFail, Result, error};

/// How long a client waits past its deadline. At that deadline the root reports which ranks are missing, which is a
/// better error than the client could give.
const RESULT_WITHIN: Duration = Duration::from_secs(1);
/// How long one attempt to connect may last. The kernel backs off between its own retries, so a new attempt finds a
/// host that has come up sooner.
const REDIAL_AFTER: Duration = Duration::from_secs(20);
/// A stale handle may lead to another job's listener, so a client gives up only after being refused for this long.
pub(super) const REFUSED_FOR: Duration = Duration::from_secs(3);

/// How an attempt to join through one handle has ended.
enum Outcome {
    Joined(Roster, Vec<Listener>),
    /// No root answers for the handle, so it is stale or has not been published yet.
    NoRoot,
    /// The root and this rank have failed to authenticate each other.
    Refused(Error),
}

/// Polls the store and tries each handle found there, until the job has formed or the deadline has passed.
pub(super) fn run(rendezvous: &Rendezvous<'_>) -> Result<(Roster, Vec<Listener>)> {
    let (mut pause, mut refused_since, mut warning) =
        (Duration::from_millis(1), None, WaitWarning::after(Duration::ZERO));
    loop {
        rendezvous.check_interrupt()?;
        let handle = rendezvous.entry.fetch()?;
        let outcome =
            handle.as_ref().map_or(Ok(Outcome::NoRoot), |handle| try_handle(rendezvous, handle, &mut warning))?;
        let left = rendezvous.deadline.saturating_duration_since(Instant::now());
        match outcome {
            Outcome::Joined(roster, listeners) => return Ok((roster, listeners)),
            Outcome::Refused(error)
                if refused_since.get_or_insert_with(Instant::now).elapsed() >= REFUSED_FOR.min(left) =>
            {
                return Err(error);
            }
            Outcome::Refused(_) => {}
            Outcome::NoRoot => refused_since = None,
        }
        let not_found = || match &handle {
            Some(BootstrapHandle { address, .. }) => {
                format!("rank 0 did not appear at {address}, the address found {}", rendezvous.describe_location())
            }
            None => format!("rank 0 did not appear {}", rendezvous.describe_location()),
        };
        if left.is_zero() {
            return Err(
                error!(Timeout by 0, "connect timed out after {:?}: {}", rendezvous.config.timeout, not_found()),
            );
        }
        warning.warn_if_due(not_found);
        thread::sleep(pause.min(left));
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

/// Joins through a handle whose root was listening before this rank learnt of it.
pub(super) fn run_with(rendezvous: &Rendezvous<'_>, handle: &BootstrapHandle) -> Result<(Roster, Vec<Listener>)> {
    // A root that many ranks call at once hangs up on some of them.
    for pause in (0..8).map(|attempt| Duration::from_millis(1 << attempt)) {
        match try_handle(rendezvous, handle, &mut WaitWarning(None))? {
            Outcome::Joined(roster, listeners) => return Ok((roster, listeners)),
            Outcome::Refused(error) => return Err(error),
            Outcome::NoRoot => thread::sleep(pause),
        }
    }
    Err(error!(PeerLost by 0, "rank 0 has given up, or cannot be reached at {}", handle.address))
}

/// The credentials for calling the root of `handle`, and why it will refuse them, if that is known in advance.
pub(super) fn credentials(
    rendezvous: &Rendezvous<'_>,
    handle: &BootstrapHandle,
) -> Result<(Authenticator, Option<String>)> {
    Ok(match handle.secret.recover(rendezvous.config, &rendezvous.auth, handle.id) {
        Ok(auth) => (auth, None),
        // Connecting with a wrong secret shows whether the handle is stale, and lets the root report this rank.
        Err(refusal_reason) => (rendezvous.auth.with_secret(&net::nonce()?.to_le_bytes()), Some(refusal_reason)),
    })
}

fn try_handle(rendezvous: &Rendezvous<'_>, handle: &BootstrapHandle, warning: &mut WaitWarning) -> Result<Outcome> {
    let (auth, refusal_reason) = credentials(rendezvous, handle)?;
    for address in addresses_of_rank_0(rendezvous, handle) {
        match (Attempt { rendezvous, handle, address, auth: &auth, refusal_reason: refusal_reason.as_deref() })
            .run(warning)?
        {
            Outcome::NoRoot => {}
            outcome => return Ok(outcome),
        }
    }
    Ok(Outcome::NoRoot)
}

/// The addresses at which the root may be listening, the likeliest first.
pub(super) fn addresses_of_rank_0(rendezvous: &Rendezvous<'_>, handle: &BootstrapHandle) -> Vec<SocketAddr> {
    match handle.wildcard {
        None => vec![handle.address],
        Some((host, local)) if host == host_hash() => vec![local],
        Some(_) => {
            let mut ips = rendezvous.master_addresses();
            ips.extend(Some(handle.address.ip()).filter(|guess| !ips.contains(guess)));
            ips.into_iter().map(|ip| SocketAddr::new(ip, handle.address.port())).collect()
        }
    }
}

/// One connection to the root, from dialling to the result.
struct Attempt<'a> {
    rendezvous: &'a Rendezvous<'a>,
    handle: &'a BootstrapHandle,
    address: SocketAddr,
    auth: &'a Authenticator,
    /// Why the root will refuse this rank, if that is known in advance.
    refusal_reason: Option<&'a str>,
}

impl Attempt<'_> {
    fn run(&self, warning: &mut WaitWarning) -> Result<Outcome> {
        let mut stream =
            match FramedStream::dial_with_keepalive(self.address, self.auth, Keepalive::Control(REDIAL_AFTER)) {
                Err(error) if !socket::is_exhaustion(&error) => return Ok(Outcome::NoRoot),
                dialled => dialled.or_fail("connect to rank 0")?,
            };
        let Some(ip) = self.own_address(&stream) else { return Ok(Outcome::NoRoot) };
        let endpoints = LocalEndpoints::new(self.rendezvous, self.handle.id, self.auth, ip);
        stream.send(&endpoints.request);
        // A rank that has failed stays connected only so that the other ranks learn why.
        let failure = endpoints.failure();
        match (self.await_result(stream, endpoints, warning), failure) {
            (Err(_) | Ok(Outcome::Refused(_)), Some(failure)) => Err(failure),
            (outcome, _) => outcome,
        }
    }

    /// The address on which this rank should listen. The other ranks can reach the one from which it reached the root,
    /// whatever its host's name resolves to.
    fn own_address(&self, stream: &FramedStream) -> Option<Result<IpAddr>> {
        if let Some(interface) = &self.rendezvous.config.interface {
            return Some(address::on_interface(self.rendezvous.config, interface, self.address.is_ipv6()));
        }
        // Windows gives a socket's local address only once it has connected.
        let own = stream.stream().local_addr().ok().map(|own| own.ip()).filter(|ip| !ip.is_unspecified());
        own.or_else(|| net::address_towards(self.address.ip())).map(Ok)
    }

    fn await_result(
        &self,
        mut stream: FramedStream,
        mut endpoints: LocalEndpoints,
        warning: &mut WaitWarning,
    ) -> Result<Outcome> {
        let (rendezvous, silence) = (self.rendezvous, || format!("rank 0 does not answer at {}", self.address));
        let (give_up, mut accepted) = (rendezvous.deadline + RESULT_WITHIN, false);
        loop {
            rendezvous.check_interrupt()?;
            match stream.receive_by(FramedStream::MEMBER_LIMIT, give_up.min(Instant::now() + REREAD_EVERY)) {
                Ok(Some(JoinReply::Accepted)) => {
                    let _ = socket::set_keepalive(stream.stream(), Keepalive::Control(rendezvous.config.host_timeout));
                    accepted = true;
                }
                Ok(Some(JoinReply::Waiting(missing_ranks))) => warn_still_waiting(&missing_ranks),
                Ok(Some(JoinReply::ListenOn(ip))) => {
                    endpoints.listen_on(rendezvous, ip);
                    stream.send(&endpoints.request);
                }
                Ok(Some(JoinReply::Complete(roster))) => return Ok(Outcome::Joined(roster, endpoints.listeners)),
                Ok(Some(JoinReply::Failed(error))) => return Err(error),
                Err(_) if accepted => {
                    return Err(error!(PeerLost by 0, "connect: rank 0 died before the job had formed"));
                }
                Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
                    let reason = self.refusal_reason.map_or_else(|| cause.to_string(), String::from);
                    return Ok(Outcome::Refused(
                        error!(Mismatch by 0, "connect: rank 0 and this rank do not admit each other: {reason}"),
                    ));
                }
                Err(_) => return Ok(Outcome::NoRoot),
                Ok(None) if Instant::now() >= give_up => {
                    return Err(
                        error!(Timeout by 0, "connect timed out after {:?}: {}", rendezvous.config.timeout, silence()),
                    );
                }
                Ok(None) if accepted => {}
                Ok(None) if rendezvous.entry.fetch()?.is_some_and(|newer| newer != *self.handle) => {
                    return Ok(Outcome::NoRoot);
                }
                Ok(None) => warning.warn_if_due(silence),
            }
        }
    }
}
