//! Joining as rank 0, which checks the others' cards and gives all of them the same verdict.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Answer, Card, INVITATION_KEY, Invitation, REREAD_EVERY, Roster, make_card, master_port};
use crate::config::Config;
use crate::error::{Error, OrFail, Result, error};
use crate::net::{self, Channel, Door};
use crate::os::poll::PollSet;
use crate::store::{self, Store, TcpStore};
use crate::sync;

/// Once the job cannot form, ranks that arrive within this time still learn why.
const LINGER: Duration = Duration::from_secs(2);

pub(super) fn host(config: &Config, deadline: Instant) -> Result<(Roster, Vec<Door>)> {
    let built_in;
    let (store, ip): (&dyn Store, _) = match &config.store {
        Some(store) => (&**store, open_master(config, 0)?.address().ip()),
        None => {
            let door = open_master(config, master_port(config)?)?;
            let ip = door.address().ip();
            built_in = TcpStore::serve(door)?;
            (&built_in, ip)
        }
    };
    let job = net::nonce()?;
    let mut door = Door::open(SocketAddr::new(ip, 0)).or_fail(format_args!("listen on {ip}"))?;
    let (own, doors) = make_card(config, job, ip, deadline)?;
    store.set(INVITATION_KEY, &net::encode(&Invitation { job, address: door.address() }))?;

    let mut table = Table { size: config.world_size, own, guests: BTreeMap::new(), deadline, failure: None };
    let verdict = table.gather(&mut door, store);
    table.announce(&verdict.clone().map_or_else(Answer::Failed, Answer::Complete));
    Ok((verdict?, doors))
}

/// Listens on the first of the master's addresses that belongs to this host.
fn open_master(config: &Config, port: u16) -> Result<Door> {
    let host = &config.master_addr;
    for address in store::resolve(host, port)? {
        match Door::open(address) {
            Ok(door) => return Ok(door),
            Err(cause) if matches!(cause.kind(), ErrorKind::AddrInUse | ErrorKind::PermissionDenied) => {
                return Err(error!(Unavailable, "cannot listen on {address}: {cause}; choose another MASTER_PORT"));
            }
            Err(cause) => tracing::debug!("cannot listen on {address}: {cause}"),
        }
    }
    Err(error!(Unavailable, "cannot listen on {host} port {port}: MASTER_ADDR must be an address of rank 0's host"))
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
    fn gather(&mut self, door: &mut Door, store: &dyn Store) -> Result<Roster> {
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
                // Without the store, the ranks that are missing can no longer find us.
                store.get(INVITATION_KEY)?;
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
                    self.seat(card, channel);
                }
            }
        }
        match self.failure.clone() {
            Some(failure) => Err(failure),
            None => self.roster(start.elapsed()),
        }
    }

    fn seat(&mut self, card: Card, mut channel: Channel) {
        if let Err(error) = self.check(&card) {
            self.fail(error);
        }
        if let Some(failure) = &self.failure {
            return channel.send(&Answer::Failed(failure.clone()));
        }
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
