//! Joining as any rank but 0.

use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::{Duration, Instant};

use super::card::Entry;
use super::{Answer, Invitation, REREAD_EVERY, Reminder, Roster, Venue, address, host_number, warn_of};
use crate::bootstrap::net::{self, FramedStream, Guard, Listener};
use crate::platform::os::socket::{self, Watch};
use crate::types::error::{Error, OrFail, Result, error};

/// Rank 0 knows who is missing, and says so at our deadline. This is how much longer we wait to hear it.
const VERDICT_WITHIN: Duration = Duration::from_secs(1);
/// The kernel waits ever longer between its own tries to reach a silent host, so a fresh call finds it sooner.
const REDIAL_AFTER: Duration = Duration::from_secs(20);
/// An old invitation may lead to another job's listener, so a refusal counts only if no new one comes for this long.
const REFUSED_FOR: Duration = Duration::from_secs(3);

enum Reception {
    Joined(Roster, Vec<Listener>),
    /// No rank 0 honours the invitation.
    Nobody,
    Refused(Error),
}

pub(super) fn visit(venue: &Venue<'_>) -> Result<(Roster, Vec<Listener>)> {
    let (mut pause, mut refused_since, mut reminder) =
        (Duration::from_millis(1), None, Reminder::after(Duration::ZERO));
    loop {
        venue.check_interrupt()?;
        let invitation = venue.invitation()?;
        let reception =
            invitation.as_ref().map_or(Ok(Reception::Nobody), |invitation| accept(venue, invitation, &mut reminder))?;
        let left = venue.deadline.saturating_duration_since(Instant::now());
        match reception {
            Reception::Joined(roster, listeners) => return Ok((roster, listeners)),
            Reception::Refused(error)
                if refused_since.get_or_insert_with(Instant::now).elapsed() >= REFUSED_FOR.min(left) =>
            {
                return Err(error);
            }
            Reception::Refused(_) => {}
            Reception::Nobody => refused_since = None,
        }
        let absence = || match &invitation {
            Some(Invitation { address, .. }) => {
                format!("rank 0 did not appear at {address}, the address found {}", venue.place())
            }
            None => format!("rank 0 did not appear {}", venue.place()),
        };
        if left.is_zero() {
            return Err(error!(Timeout by 0, "connect timed out after {:?}: {}", venue.config.timeout, absence()));
        }
        reminder.warn_if_due(absence);
        thread::sleep(pause.min(left));
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

fn accept(venue: &Venue<'_>, invitation: &Invitation, reminder: &mut Reminder) -> Result<Reception> {
    let (guard, obstacle) = match invitation.ticket.redeem(venue.config, &venue.guard, invitation.id) {
        Ok(guard) => (guard, None),
        // Calling with a wrong secret shows whether the invitation still holds, and lets rank 0 know of this rank.
        Err(obstacle) => (venue.guard.with_secret(&net::nonce()?.to_le_bytes()), Some(obstacle)),
    };
    for address in addresses_of_rank_0(venue, invitation) {
        match (Visit { venue, invitation, address, guard: &guard, obstacle: obstacle.as_deref() }).make(reminder)? {
            Reception::Nobody => {}
            reception => return Ok(reception),
        }
    }
    Ok(Reception::Nobody)
}

/// The likeliest first.
fn addresses_of_rank_0(venue: &Venue<'_>, invitation: &Invitation) -> Vec<SocketAddr> {
    match invitation.everywhere {
        None => vec![invitation.address],
        Some((host, local)) if host == host_number() => vec![local],
        Some(_) => {
            let mut ips = venue.master_addresses();
            ips.extend(Some(invitation.address.ip()).filter(|guess| !ips.contains(guess)));
            ips.into_iter().map(|ip| SocketAddr::new(ip, invitation.address.port())).collect()
        }
    }
}

/// One call to rank 0.
struct Visit<'a> {
    venue: &'a Venue<'a>,
    invitation: &'a Invitation,
    address: SocketAddr,
    guard: &'a Guard,
    /// Why rank 0 will refuse, if that is known.
    obstacle: Option<&'a str>,
}

impl Visit<'_> {
    fn make(&self, reminder: &mut Reminder) -> Result<Reception> {
        let mut channel = match FramedStream::dial_watched(self.address, self.guard, Watch::Control(REDIAL_AFTER)) {
            Err(error) if !socket::is_exhaustion(&error) => return Ok(Reception::Nobody),
            dialled => dialled.or_fail("connect to rank 0")?,
        };
        let Some(ip) = self.own_address(&channel) else { return Ok(Reception::Nobody) };
        let entry = Entry::new(self.venue, self.invitation.id, self.guard, ip);
        channel.send(&entry.card);
        // A rank that has failed waits only so that the others learn why.
        let failure = entry.failure();
        match (self.await_verdict(channel, entry, reminder), failure) {
            (Err(_) | Ok(Reception::Refused(_)), Some(failure)) => Err(failure),
            (outcome, _) => outcome,
        }
    }

    /// The address that reaches rank 0 is the one at which the others can reach us, whatever our name resolves to.
    fn own_address(&self, channel: &FramedStream) -> Option<Result<IpAddr>> {
        if let Some(interface) = &self.venue.config.interface {
            return Some(address::on_interface(self.venue.config, interface, self.address.is_ipv6()));
        }
        // Windows tells it only once it has connected.
        let own = channel.stream().local_addr().ok().map(|own| own.ip()).filter(|ip| !ip.is_unspecified());
        own.or_else(|| net::address_towards(self.address.ip())).map(Ok)
    }

    fn await_verdict(&self, mut channel: FramedStream, mut entry: Entry, reminder: &mut Reminder) -> Result<Reception> {
        let (venue, silence) = (self.venue, || format!("rank 0 does not answer at {}", self.address));
        let (give_up, mut seated) = (venue.deadline + VERDICT_WITHIN, false);
        loop {
            venue.check_interrupt()?;
            match channel.receive_by(FramedStream::MEMBER_LIMIT, give_up.min(Instant::now() + REREAD_EVERY)) {
                Ok(Some(Answer::Seated)) => {
                    let _ = socket::watch(channel.stream(), Watch::Control(venue.config.host_timeout));
                    seated = true;
                }
                Ok(Some(Answer::Waiting(absence))) => warn_of(&absence),
                Ok(Some(Answer::ListenOn(ip))) => {
                    entry.listen_on(venue, ip);
                    channel.send(&entry.card);
                }
                Ok(Some(Answer::Complete(roster))) => return Ok(Reception::Joined(roster, entry.listeners)),
                Ok(Some(Answer::Failed(error))) => return Err(error),
                Err(_) if seated => {
                    return Err(error!(PeerLost by 0, "connect: rank 0 died before the job had formed"));
                }
                Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
                    let reason = self.obstacle.map_or_else(|| cause.to_string(), String::from);
                    return Ok(Reception::Refused(
                        error!(Mismatch by 0, "connect: rank 0 and this rank do not admit each other: {reason}"),
                    ));
                }
                Err(_) => return Ok(Reception::Nobody),
                Ok(None) if Instant::now() >= give_up => {
                    return Err(
                        error!(Timeout by 0, "connect timed out after {:?}: {}", venue.config.timeout, silence()),
                    );
                }
                Ok(None) if seated => {}
                Ok(None) if venue.invitation()?.is_some_and(|newer| newer != *self.invitation) => {
                    return Ok(Reception::Nobody);
                }
                Ok(None) => reminder.warn_if_due(silence),
            }
        }
    }
}
