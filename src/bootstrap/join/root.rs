//! Joins a job as its root, rank 0, which checks the clients' requests and sends all of them the same result.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::request::{JoinRequest, LocalEndpoints};
use super::secret::{PublishedSecret, REMEDIES};
use super::{BootstrapHandle, JoinReply, REREAD_EVERY, Rendezvous, Roster, WaitWarning, address, host_hash};
use crate::bootstrap::net::{self, FramedStream, Listener};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;
use crate::platform::sync;
use crate::types::error::{Error, Result, error};

/// How long the root stays after the job has failed to form, so that late ranks still learn why.
const LINGER: Duration = Duration::from_secs(2);

/// Publishes a handle, waits for all clients, and sends them the roster or the reason why there is none.
pub(super) fn run(rendezvous: &Rendezvous<'_>) -> Result<(Roster, Vec<Listener>)> {
    let &Rendezvous { config, deadline, served_at, .. } = rendezvous;
    let (handle, listener) = listen(rendezvous, address::of_rank_0(config, served_at, deadline)?)?;
    form_job(rendezvous, &handle, listener)
}

/// Listens on `ip`, which may be the wildcard, and makes the handle by which others find and trust the listener.
pub(super) fn listen(rendezvous: &Rendezvous<'_>, ip: IpAddr) -> Result<(BootstrapHandle, Listener)> {
    let (config, id) = (rendezvous.config, net::nonce()?);
    let (secret, auth) = PublishedSecret::generate(config, &rendezvous.auth, id)?;
    let listener = address::open_listener(config, ip, &auth)?;
    let local = net::callable(listener.address());
    let (address, wildcard) = match ip.is_unspecified() {
        true => (SocketAddr::new(net::outward_address()?, local.port()), Some((host_hash(), local))),
        false => (local, None),
    };
    Ok((BootstrapHandle { id, address, secret, wildcard }, listener))
}

/// Does all of [`run`] that follows [`listen`].
pub(super) fn form_job(
    rendezvous: &Rendezvous<'_>,
    handle: &BootstrapHandle,
    listener: Listener,
) -> Result<(Roster, Vec<Listener>)> {
    let own = LocalEndpoints::new(rendezvous, handle.id, &listener.auth, Ok(net::callable(listener.address()).ip()));
    rendezvous.entry.publish(handle)?;

    let mut root = Root {
        rendezvous,
        handle,
        listener,
        warning: WaitWarning::after(Duration::ZERO),
        own,
        clients: BTreeMap::new(),
        arrivals: 1,
        rebinding: BTreeSet::new(),
        deadline: rendezvous.deadline,
        failure: None,
        refusal: None,
    };
    let result = root.form_job();
    rendezvous.entry.withdraw(handle);
    root.announce(&result.clone().map_or_else(JoinReply::Failed, JoinReply::Complete));
    Ok((result?, root.own.listeners))
}

/// A rank whose request the root has accepted.
struct Client {
    request: JoinRequest,
    stream: FramedStream,
    warning: WaitWarning,
}

/// The root's state while the job forms.
struct Root<'a> {
    rendezvous: &'a Rendezvous<'a>,
    handle: &'a BootstrapHandle,
    listener: Listener,
    warning: WaitWarning,
    own: LocalEndpoints,
    clients: BTreeMap<usize, Client>,
    /// How many ranks of this job have arrived, accepted or not, counting the root.
    arrivals: usize,
    /// The ranks that have been told to listen on another address, and have yet to answer.
    rebinding: BTreeSet<usize>,
    /// The earliest of all ranks' deadlines.
    deadline: Instant,
    failure: Option<Error>,
    /// Describes the first connection that was refused. It may have come from one of the missing ranks.
    refusal: Option<String>,
}

impl Root<'_> {
    fn size(&self) -> usize {
        self.rendezvous.config.world_size
    }

    fn form_job(&mut self) -> Result<Roster> {
        let start = Instant::now();
        self.own.failure().into_iter().for_each(|failure| self.fail(failure));
        self.wait_while(|root| root.arrivals < root.size())?;
        self.move_off_loopback();
        self.wait_while(|root| !root.rebinding.is_empty() && root.failure.is_none())?;
        match (self.failure.clone(), self.missing_ranks()) {
            (Some(failure), _) => Err(failure),
            (_, Some((first, missing_ranks))) => {
                Err(error!(Timeout by first, "connect timed out after {:.1?}: {missing_ranks}", start.elapsed()))
            }
            _ => self.roster(),
        }
    }

    fn wait_while(&mut self, is_needed: impl Fn(&Self) -> bool) -> Result<()> {
        let (mut poll, mut checked) = (PollSet::default(), Instant::now());
        while is_needed(self) && Instant::now() < self.deadline {
            poll.clear();
            for client in self.clients.values() {
                client.stream.watch(&mut poll);
            }
            let due = self.listener.watch(&mut poll).map_or(REREAD_EVERY, |due| due.min(REREAD_EVERY));
            poll.wait(Some(due.min(self.deadline.saturating_duration_since(Instant::now()))));

            let ready = self.clients.keys().enumerate().filter(|(position, _)| poll.is_ready(*position));
            for rank in ready.map(|(_, &rank)| rank).collect::<Vec<_>>() {
                self.read_from(rank);
            }
            let callers = self.listener.admit::<JoinRequest>().map_err(|cause| {
                let problem = "rank 0 cannot accept a connection from each rank";
                error!(Backend by 0, "connect: {problem}: {cause}; raise `ulimit -n`")
            });
            for (request, stream) in callers?.into_iter().filter(|(request, _)| request.handle_id == self.handle.id) {
                self.admit(request, stream);
            }
            if checked.elapsed() >= REREAD_EVERY {
                self.run_periodic_checks()?;
                checked = Instant::now();
            }
        }
        Ok(())
    }

    /// Does the checks that no socket event triggers, and warns of ranks that have long been missing.
    fn run_periodic_checks(&mut self) -> Result<()> {
        self.rendezvous.check_interrupt()?;
        // If another root has replaced the handle, the missing ranks can no longer find this one.
        if self.rendezvous.entry.fetch()?.is_some_and(|published| published.id != self.handle.id) {
            let advice = "if they are of two jobs, give each its own ?job= in the rendezvous";
            self.fail(error!(Mismatch by 0, "connect: two processes claim to be rank 0; {advice}"));
        }
        if self.listener.auth.has_refused() {
            self.note_refusal(match self.handle.secret {
                PublishedSecret::Sealed(_) => {
                    format!("a caller that does not share this user's key file; if it is a rank, {REMEDIES}")
                }
                _ => "a caller that differs in its secret (ANYCCL_SECRET) or in trust_network".into(),
            });
        }
        if let Some((_, missing_ranks)) = self.missing_ranks().filter(|_| self.failure.is_none()) {
            self.warning.warn_if_due(|| missing_ranks.clone());
            for client in self.clients.values_mut() {
                if client.warning.take_if_due() {
                    client.stream.send(&JoinReply::Waiting(missing_ranks.clone()));
                }
            }
        }
        Ok(())
    }

    fn note_refusal(&mut self, caller: String) {
        if self.refusal.is_none() {
            tracing::warn!("connect: turned away {caller}");
            self.refusal = Some(caller);
        }
    }

    /// Reads from an accepted client. It sends only the request that it was asked to repeat, so anything else means
    /// that it has died.
    fn read_from(&mut self, rank: usize) {
        let Some(client) = self.clients.get_mut(&rank) else { return };
        match client.stream.receive::<JoinRequest>(FramedStream::UNTRUSTED_LIMIT) {
            Ok(None) => {}
            Ok(Some(JoinRequest { failure: Some(failure), .. })) => self.fail(failure.0),
            Ok(Some(request)) if self.rebinding.remove(&rank) => client.request.addresses = request.addresses,
            _ => {
                self.clients.remove(&rank);
                self.fail(error!(PeerLost by rank, "connect: rank {rank} died before the job had formed"));
            }
        }
    }

    /// Checks a new client's request, and accepts or refuses it.
    fn admit(&mut self, request: JoinRequest, mut stream: FramedStream) {
        if let Some([ours, theirs]) = self.own.request.job.difference(&request.job) {
            self.note_refusal(format!("rank {} of {theirs}, since this is {ours}", request.rank));
            return stream.send(&JoinReply::Failed(error!(
                Mismatch,
                "connect: this rank is of {theirs}, but the rank 0 that it found is of another, {ours}; give each \
                 job its own MASTER_PORT or rendezvous, or, if they are meant to be one, the same ?job= in the \
                 rendezvous"
            )));
        }
        self.arrivals += 1;
        if let Err(error) = self.check(&request) {
            self.fail(error);
        }
        if let Some(failure) = &self.failure {
            return stream.send(&JoinReply::Failed(failure.clone()));
        }
        let _ = socket::set_keepalive(stream.stream(), socket::Keepalive::Control(self.rendezvous.config.host_timeout));
        stream.send(&JoinReply::Accepted);
        self.deadline = self.deadline.min(sync::deadline(Instant::now(), request.time_left));
        self.clients.insert(request.rank, Client { warning: WaitWarning::after(request.waited), request, stream });
    }

    /// In a job that spans hosts, makes the ranks on the root's host that listen only on loopback listen on the address
    /// by which another host has reached the root.
    fn move_off_loopback(&mut self) {
        let here = self.own.request.fingerprint.clone();
        let remote = self.clients.values().filter(|client| client.request.fingerprint != here);
        let mut called =
            remote.filter_map(|client| Some(client.stream.stream().local_addr().ok()?.ip().to_canonical()));
        let Some(ip) = called.find(|ip| !ip.is_loopback()).filter(|_| self.clients.len() + 1 == self.size()) else {
            return;
        };
        let is_loopback_only = |request: &JoinRequest| {
            request.fingerprint == here && request.addresses.iter().all(|at| at.ip().is_loopback())
        };
        for (&rank, client) in self.clients.iter_mut().filter(|(_, client)| is_loopback_only(&client.request)) {
            client.stream.send(&JoinReply::ListenOn(ip));
            self.rebinding.insert(rank);
        }
        if is_loopback_only(&self.own.request) {
            self.own.listen_on(self.rendezvous, ip);
            self.own.failure().into_iter().for_each(|failure| self.fail(failure));
        }
    }

    fn check(&self, request: &JoinRequest) -> Result<()> {
        let rank = request.rank;
        if let Some(((key, ours), (_, theirs))) =
            self.own.request.settings.iter().zip(&request.settings).find(|(a, b)| a != b)
        {
            return Err(error!(Mismatch by rank, "connect: {key} is {ours} on rank 0, but {theirs} on rank {rank}"));
        }
        if let Some(failure) = &request.failure {
            return Err(failure.0.clone());
        }
        if rank >= self.size() || request.addresses.is_empty() {
            return Err(error!(Mismatch, "connect: a process claims to be rank {rank} of {}", self.size()));
        }
        if rank == 0 || self.clients.contains_key(&rank) {
            return Err(error!(Mismatch by rank, "connect: two processes claim to be rank {rank}"));
        }
        Ok(())
    }

    fn fail(&mut self, error: Error) {
        let first = self.failure.get_or_insert(error).clone();
        self.announce(&JoinReply::Failed(first));
        self.deadline = self.deadline.min(Instant::now() + LINGER);
    }

    /// The lowest missing rank, and a sentence that names the missing ones. `None` if all have arrived.
    fn missing_ranks(&self) -> Option<(usize, String)> {
        const SHOWN: usize = 16;
        let is_missing = |rank: &usize| !self.clients.contains_key(rank) || self.rebinding.contains(rank);
        let missing: Vec<_> = (1..self.size()).filter(is_missing).collect();
        let shown: Vec<_> = missing.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
        let more = if missing.len() > SHOWN { format!(" and {} more", missing.len() - SHOWN) } else { "".into() };
        let ip = self.listener.address().ip();
        let hint = match &self.refusal {
            Some(caller) => format!(" (rank 0 turned away {caller})"),
            None if ip.is_loopback() && !self.rendezvous.config.is_one_host => {
                format!(" (rank 0 listens on {ip}, which no other host can reach)")
            }
            None => String::new(),
        };
        Some((*missing.first()?, format!("{}{more} did not arrive{hint}", shown.join(", "))))
    }

    fn roster(&self) -> Result<Roster> {
        let requests: Vec<_> =
            [&self.own.request].into_iter().chain(self.clients.values().map(|client| &client.request)).collect();
        let loopback = requests.iter().all(|request| request.fingerprint == self.own.request.fingerprint);
        let pick = |request: &&JoinRequest| {
            if loopback { request.addresses.last() } else { request.addresses.first() }.copied()
        };
        let mut leaders = HashMap::new();
        let hosts = requests.iter().map(|request| {
            *leaders.entry(request.host_id.as_ref().unwrap_or(&request.fingerprint)).or_insert(request.rank)
        });
        Ok(Roster { job: net::nonce()?, hosts: hosts.collect(), addresses: requests.iter().filter_map(pick).collect() })
    }

    /// Sends `answer` to every accepted client, and closes their connections.
    fn announce(&mut self, answer: &JoinReply) {
        let mut unsent: Vec<_> = std::mem::take(&mut self.clients).into_values().map(|client| client.stream).collect();
        unsent.iter_mut().for_each(|stream| stream.send(answer));
        // A large roster does not fit a socket's buffer.
        let (give_up, mut poll) = (self.deadline.max(Instant::now() + LINGER), PollSet::default());
        loop {
            unsent.retain_mut(|stream| matches!(stream.flush(), Ok(false)));
            if unsent.is_empty() || Instant::now() >= give_up {
                return;
            }
            poll.clear();
            for stream in &unsent {
                stream.watch(&mut poll);
            }
            poll.wait(Some(LINGER));
        }
    }
}
