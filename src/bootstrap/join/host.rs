//! Joining as rank 0, which checks the others' cards and gives all of them the same verdict.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::card::{Card, Entry};
use super::ticket::{CURES, Ticket};
use super::{Answer, Invitation, REREAD_EVERY, Reminder, Roster, Venue, address, host_number};
use crate::bootstrap::net::{self, FramedStream, Listener};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket;
use crate::platform::sync;
use crate::types::error::{Error, Result, error};

/// Once the job cannot form, ranks that arrive within this time still learn why.
const LINGER: Duration = Duration::from_secs(2);

pub(super) fn host(venue: &Venue<'_>) -> Result<(Roster, Vec<Listener>)> {
    let &Venue { config, deadline, .. } = venue;
    let (id, ip) = (net::nonce()?, address::of_rank_0(config, venue.served_at, deadline)?);
    let (ticket, guard) = Ticket::issue(config, &venue.guard, id)?;
    let listener = address::open_listener(config, ip, &guard)?;
    let local = net::callable(listener.address());
    let (address, everywhere) = match ip.is_unspecified() {
        true => (SocketAddr::new(net::outward_address()?, local.port()), Some((host_number(), local))),
        false => (local, None),
    };
    let (invitation, own) =
        (Invitation { id, address, ticket, everywhere }, Entry::new(venue, id, &guard, Ok(local.ip())));
    venue.post(&invitation)?;

    let mut table = Table {
        venue,
        invitation: &invitation,
        listener,
        reminder: Reminder::after(Duration::ZERO),
        own,
        guests: BTreeMap::new(),
        arrivals: 1,
        moving: BTreeSet::new(),
        deadline,
        failure: None,
        refusal: None,
    };
    let verdict = table.gather();
    venue.withdraw(&invitation);
    table.announce(&verdict.clone().map_or_else(Answer::Failed, Answer::Complete));
    Ok((verdict?, table.own.listeners))
}

struct Guest {
    card: Card,
    channel: FramedStream,
    reminder: Reminder,
}

struct Table<'a> {
    venue: &'a Venue<'a>,
    invitation: &'a Invitation,
    listener: Listener,
    reminder: Reminder,
    own: Entry,
    guests: BTreeMap<usize, Guest>,
    /// How many ranks of the job have come, seated or not, with rank 0.
    arrivals: usize,
    /// The ranks that have been told to listen elsewhere, and have yet to answer.
    moving: BTreeSet<usize>,
    /// The earliest of all ranks' deadlines.
    deadline: Instant,
    failure: Option<Error>,
    /// Why the first caller that was turned away was. It may have been one of the missing ranks.
    refusal: Option<String>,
}

impl Table<'_> {
    fn size(&self) -> usize {
        self.venue.config.world_size
    }

    fn gather(&mut self) -> Result<Roster> {
        let start = Instant::now();
        self.own.failure().into_iter().for_each(|failure| self.fail(failure));
        self.wait_while(|table| table.arrivals < table.size())?;
        self.move_off_loopback();
        self.wait_while(|table| !table.moving.is_empty() && table.failure.is_none())?;
        match (self.failure.clone(), self.absence()) {
            (Some(failure), _) => Err(failure),
            (_, Some((first, absence))) => {
                Err(error!(Timeout by first, "connect timed out after {:.1?}: {absence}", start.elapsed()))
            }
            _ => self.roster(),
        }
    }

    fn wait_while(&mut self, is_needed: impl Fn(&Self) -> bool) -> Result<()> {
        let (mut poll, mut checked) = (PollSet::default(), Instant::now());
        while is_needed(self) && Instant::now() < self.deadline {
            poll.clear();
            for guest in self.guests.values() {
                guest.channel.watch(&mut poll);
            }
            let due = self.listener.watch(&mut poll).map_or(REREAD_EVERY, |due| due.min(REREAD_EVERY));
            poll.wait(Some(due.min(self.deadline.saturating_duration_since(Instant::now()))));

            let ready = self.guests.keys().enumerate().filter(|(position, _)| poll.is_ready(*position));
            for rank in ready.map(|(_, &rank)| rank).collect::<Vec<_>>() {
                self.hear(rank);
            }
            let callers = self.listener.admit::<Card>().map_err(|cause| {
                error!(Backend by 0, "connect: rank 0 cannot accept a connection from each rank: {cause}; raise `ulimit -n`")
            });
            for (card, channel) in callers?.into_iter().filter(|(card, _)| card.invitation == self.invitation.id) {
                self.context_id(card, channel);
            }
            if checked.elapsed() >= REREAD_EVERY {
                self.look_around()?;
                checked = Instant::now();
            }
        }
        Ok(())
    }

    /// The checks that no socket prompts.
    fn look_around(&mut self) -> Result<()> {
        self.venue.check_interrupt()?;
        // Without the store, the ranks that are missing can no longer find us.
        if self.venue.invitation()?.is_some_and(|posted| posted.id != self.invitation.id) {
            let advice = "if they are of two jobs, give each its own ?job= in the rendezvous";
            self.fail(error!(Mismatch by 0, "connect: two processes claim to be rank 0; {advice}"));
        }
        if self.listener.guard.has_refused() {
            self.note_refusal(match self.invitation.ticket {
                Ticket::Sealed(_) => {
                    format!("a caller that does not share this user's key file; if it is a rank, {CURES}")
                }
                _ => "a caller that differs in its secret (ANYCCL_SECRET) or in trust_network".into(),
            });
        }
        if let Some((_, absence)) = self.absence().filter(|_| self.failure.is_none()) {
            self.reminder.warn_if_due(|| absence.clone());
            for guest in self.guests.values_mut() {
                if guest.reminder.take_if_due() {
                    guest.channel.send(&Answer::Waiting(absence.clone()));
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

    /// A seated rank says nothing but what it was asked for, so anything else from it is its end.
    fn hear(&mut self, rank: usize) {
        let Some(guest) = self.guests.get_mut(&rank) else { return };
        match guest.channel.receive::<Card>(FramedStream::STRANGER_LIMIT) {
            Ok(None) => {}
            Ok(Some(Card { failure: Some(failure), .. })) => self.fail(failure.0),
            Ok(Some(card)) if self.moving.remove(&rank) => guest.card.addresses = card.addresses,
            _ => {
                self.guests.remove(&rank);
                self.fail(error!(PeerLost by rank, "connect: rank {rank} died before the job had formed"));
            }
        }
    }

    fn context_id(&mut self, card: Card, mut channel: FramedStream) {
        if let Some([ours, theirs]) = self.own.card.job.difference(&card.job) {
            self.note_refusal(format!("rank {} of {theirs}, since this is {ours}", card.rank));
            return channel.send(&Answer::Failed(error!(
                Mismatch,
                "connect: this rank is of {theirs}, but the rank 0 that it found is of another, {ours}; give each job its \
                 own MASTER_PORT or rendezvous, or, if they are meant to be one, the same ?job= in the rendezvous"
            )));
        }
        self.arrivals += 1;
        if let Err(error) = self.check(&card) {
            self.fail(error);
        }
        if let Some(failure) = &self.failure {
            return channel.send(&Answer::Failed(failure.clone()));
        }
        let _ = socket::watch(channel.stream(), socket::Watch::Control(self.venue.config.host_timeout));
        channel.send(&Answer::Seated);
        self.deadline = self.deadline.min(sync::deadline(Instant::now(), card.time_left));
        self.guests.insert(card.rank, Guest { reminder: Reminder::after(card.waited), card, channel });
    }

    /// The ranks on this host that have only loopback get the address at which another host has reached it.
    fn move_off_loopback(&mut self) {
        let here = self.own.card.fingerprint.clone();
        let remote = self.guests.values().filter(|guest| guest.card.fingerprint != here);
        let mut called = remote.filter_map(|guest| Some(guest.channel.stream().local_addr().ok()?.ip().to_canonical()));
        let Some(ip) = called.find(|ip| !ip.is_loopback()).filter(|_| self.guests.len() + 1 == self.size()) else {
            return;
        };
        let is_hidden = |card: &Card| card.fingerprint == here && card.addresses.iter().all(|at| at.ip().is_loopback());
        for (&rank, guest) in self.guests.iter_mut().filter(|(_, guest)| is_hidden(&guest.card)) {
            guest.channel.send(&Answer::ListenOn(ip));
            self.moving.insert(rank);
        }
        if is_hidden(&self.own.card) {
            self.own.listen_on(self.venue, ip);
            self.own.failure().into_iter().for_each(|failure| self.fail(failure));
        }
    }

    fn check(&self, card: &Card) -> Result<()> {
        let rank = card.rank;
        if let Some(((key, ours), (_, theirs))) =
            self.own.card.settings.iter().zip(&card.settings).find(|(a, b)| a != b)
        {
            return Err(error!(Mismatch by rank, "connect: {key} is {ours} on rank 0, but {theirs} on rank {rank}"));
        }
        if let Some(failure) = &card.failure {
            return Err(failure.0.clone());
        }
        if rank >= self.size() || card.addresses.is_empty() {
            return Err(error!(Mismatch, "connect: a process claims to be rank {rank} of {}", self.size()));
        }
        if rank == 0 || self.guests.contains_key(&rank) {
            return Err(error!(Mismatch by rank, "connect: two processes claim to be rank {rank}"));
        }
        Ok(())
    }

    fn fail(&mut self, error: Error) {
        let first = self.failure.get_or_insert(error).clone();
        self.announce(&Answer::Failed(first));
        self.deadline = self.deadline.min(Instant::now() + LINGER);
    }

    /// The first rank that is missing, and a sentence that names them.
    fn absence(&self) -> Option<(usize, String)> {
        const SHOWN: usize = 16;
        let is_missing = |rank: &usize| !self.guests.contains_key(rank) || self.moving.contains(rank);
        let missing: Vec<_> = (1..self.size()).filter(is_missing).collect();
        let shown: Vec<_> = missing.iter().take(SHOWN).map(|rank| format!("rank {rank}")).collect();
        let more = if missing.len() > SHOWN { format!(" and {} more", missing.len() - SHOWN) } else { "".into() };
        let ip = self.listener.address().ip();
        let hint = match &self.refusal {
            Some(caller) => format!(" (rank 0 turned away {caller})"),
            None if ip.is_loopback() && !self.venue.config.is_one_host => {
                format!(" (rank 0 listens on {ip}, which no other host can reach)")
            }
            None => String::new(),
        };
        Some((*missing.first()?, format!("{}{more} did not arrive{hint}", shown.join(", "))))
    }

    fn roster(&self) -> Result<Roster> {
        let cards: Vec<_> = [&self.own.card].into_iter().chain(self.guests.values().map(|guest| &guest.card)).collect();
        let loopback = cards.iter().all(|card| card.fingerprint == self.own.card.fingerprint);
        let pick = |card: &&Card| if loopback { card.addresses.last() } else { card.addresses.first() }.copied();
        let mut leaders = HashMap::new();
        let hosts = cards
            .iter()
            .map(|card| *leaders.entry(card.host_id.as_ref().unwrap_or(&card.fingerprint)).or_insert(card.rank));
        Ok(Roster { job: net::nonce()?, hosts: hosts.collect(), addresses: cards.iter().filter_map(pick).collect() })
    }

    /// Tells every seated rank, and lets them go.
    fn announce(&mut self, answer: &Answer) {
        let mut unsent: Vec<_> = std::mem::take(&mut self.guests).into_values().map(|guest| guest.channel).collect();
        unsent.iter_mut().for_each(|channel| channel.send(answer));
        // A large roster does not fit a socket's buffer.
        let (give_up, mut poll) = (self.deadline.max(Instant::now() + LINGER), PollSet::default());
        loop {
            unsent.retain_mut(|channel| matches!(channel.flush(), Ok(false)));
            if unsent.is_empty() || Instant::now() >= give_up {
                return;
            }
            poll.clear();
            for channel in &unsent {
                channel.watch(&mut poll);
            }
            poll.wait(Some(LINGER));
        }
    }
}
