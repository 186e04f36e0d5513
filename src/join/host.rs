//! Joining as rank 0, which checks the others' cards and gives all of them the same verdict.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use super::{Answer, Card, Invitation, REREAD_EVERY, Roster, Venue, make_card, warn_if_unguarded};
use crate::error::{Error, OrFail, Result, error};
use crate::net::{self, Channel, Door};
use crate::os::poll::PollSet;
use crate::os::socket;
use crate::sync;

/// Once the job cannot form, ranks that arrive within this time still learn why.
const LINGER: Duration = Duration::from_secs(2);

pub(super) fn host(venue: &Venue<'_>) -> Result<(Roster, Vec<Door>)> {
    let (job, ip) = (net::nonce()?, venue.host_address()?);
    warn_if_unguarded(venue.config, ip);
    let (mut door, (own, doors)) = (venue.open_door(ip)?, make_card(venue, job, ip)?);
    venue.store.set(&venue.key, &net::encode(&Invitation { job, address: door.address() }))?;

    let (size, deadline) = (venue.config.world_size, venue.deadline);
    let mut table = Table { size, own, guests: BTreeMap::new(), deadline, failure: None };
    let verdict = table.gather(&mut door, venue);
    table.announce(&verdict.clone().map_or_else(Answer::Failed, Answer::Complete));
    Ok((verdict?, doors))
}

struct Table {
    size: usize,
    own: Card,
    guests: BTreeMap<usize, (Card, Channel)>,
    /// The earliest of all ranks' deadlines.
    deadline: Instant,
    failure: Option<Error>,
}

impl Table {
    fn gather(&mut self, door: &mut Door, venue: &Venue<'_>) -> Result<Roster> {
        let (start, mut poll) = (Instant::now(), PollSet::default());
        let (mut arrivals, mut checked) = (1, start);
        while arrivals < self.size && Instant::now() < self.deadline {
            poll.clear();
            for (_, channel) in self.guests.values() {
                channel.watch(&mut poll);
            }
            let due = door.watch(&mut poll).map_or(REREAD_EVERY, |due| due.min(REREAD_EVERY));
            poll.wait(Some(due.min(self.deadline.saturating_duration_since(Instant::now()))));

            if checked.elapsed() >= REREAD_EVERY {
                venue.check_interrupt()?;
                // Without the store, the ranks that are missing can no longer find us.
                if venue.invitation()?.is_some_and(|posted| posted.job != self.own.job) {
                    let advice = "if they are of two jobs, give each its own ?job= in the rendezvous";
                    self.fail(error!(Mismatch by 0, "connect: two processes claim to be rank 0; {advice}"));
                }
                checked = Instant::now();
            }

            // A seated rank has nothing more to say, so anything from it is its end.
            let mut seated = self.guests.iter_mut().enumerate().filter(|(position, _)| poll.is_ready(*position));
            if let Some(rank) =
                seated.find_map(|(_, (&rank, (_, channel)))| channel.receive::<()>(0).err().map(|_| rank))
            {
                self.guests.remove(&rank);
                self.fail(error!(PeerLost by rank, "connect: rank {rank} died before the job had formed"));
            }
            for (card, channel) in door.admit::<Card>().or_fail("accept a connection from another rank")? {
                if card.job == self.own.job {
                    arrivals += 1;
                    self.seat(card, channel, venue.config.host_timeout);
                }
            }
        }
        match self.failure.clone() {
            Some(failure) => Err(failure),
            None => self.roster(start.elapsed()),
        }
    }

    fn seat(&mut self, card: Card, mut channel: Channel, host_timeout: std::time::Duration) {
        if let Err(error) = self.check(&card) {
            self.fail(error);
        }
        if let Some(failure) = &self.failure {
            return channel.send(&Answer::Failed(failure.clone()));
        }
        let _ = socket::watch(channel.stream(), socket::Watch::Control(host_timeout));
        channel.send(&Answer::Seated);
        self.deadline = self.deadline.min(sync::deadline(Instant::now(), card.time_left));
        self.guests.insert(card.rank, (card, channel));
    }

    fn check(&self, card: &Card) -> Result<()> {
        let rank = card.rank;
        if let Some(((key, ours), (_, theirs))) = self.own.settings.iter().zip(&card.settings).find(|(a, b)| a != b) {
            return Err(error!(Mismatch by rank, "connect: {key} is {ours} on rank 0, but {theirs} on rank {rank}"));
        }
        if rank >= self.size || card.addresses.is_empty() {
            return Err(error!(Mismatch, "connect: a process claims to be rank {rank} of {}", self.size));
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

    fn roster(&self, waited: Duration) -> Result<Roster> {
        let missing: Vec<_> = (1..self.size).filter(|rank| !self.guests.contains_key(rank)).collect();
        if let Some(&first) = missing.first() {
            let shown: Vec<_> = missing.iter().take(16).map(|rank| format!("rank {rank}")).collect();
            let more =
                if missing.len() > shown.len() { format!(" and {} more", missing.len() - 16) } else { "".into() };
            let shown = shown.join(", ");
            return Err(error!(Timeout by first, "connect timed out after {waited:.1?}: {shown}{more} did not arrive"));
        }
        let cards: Vec<_> = [&self.own].into_iter().chain(self.guests.values().map(|(card, _)| card)).collect();
        let loopback = cards.iter().all(|card| card.fingerprint == self.own.fingerprint);
        let pick = |card: &&Card| if loopback { card.addresses.last() } else { card.addresses.first() }.copied();
        let mut leaders = HashMap::new();
        let hosts = cards
            .iter()
            .map(|card| *leaders.entry(card.host_id.as_ref().unwrap_or(&card.fingerprint)).or_insert(card.rank));
        Ok(Roster { job: self.own.job, hosts: hosts.collect(), addresses: cards.iter().filter_map(pick).collect() })
    }

    /// Tells every seated rank, and lets them go.
    fn announce(&mut self, answer: &Answer) {
        let mut unsent: Vec<_> = std::mem::take(&mut self.guests).into_values().map(|(_, channel)| channel).collect();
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
