//! Joining as any rank but 0.

use std::thread;
use std::time::{Duration, Instant};

use super::{Answer, Invitation, REREAD_EVERY, Roster, Venue, make_card};
use crate::error::{Error, OrFail, Result, error};
use crate::net::{self, Channel, Door};
use crate::os::socket::{self, Watch};

/// Rank 0 knows who is missing, and says so at our deadline. This is how much longer we wait to hear it.
const VERDICT_WITHIN: Duration = Duration::from_secs(1);
/// The kernel waits ever longer between its own tries to reach a silent host, so a fresh call finds it sooner.
const REDIAL_AFTER: Duration = Duration::from_secs(20);
/// An old invitation may lead to another job's door, so a refusal counts only if no new one comes for this long.
const REFUSED_FOR: Duration = Duration::from_secs(3);
const WARN_AFTER: Duration = Duration::from_secs(30);

enum Reception {
    Joined(Roster, Vec<Door>),
    /// No rank 0 honours the invitation.
    Nobody,
    Refused(Error),
}

pub(super) fn visit(venue: &Venue<'_>) -> Result<(Roster, Vec<Door>)> {
    let (mut pause, mut refused_since, mut warn_at) =
        (Duration::from_millis(1), None, Some(Instant::now() + WARN_AFTER));
    loop {
        venue.check_interrupt()?;
        let invitation = venue.invitation()?;
        let reception = invitation.as_ref().map_or(Ok(Reception::Nobody), |invitation| accept(venue, invitation))?;
        let left = venue.deadline.saturating_duration_since(Instant::now());
        match reception {
            Reception::Joined(roster, doors) => return Ok((roster, doors)),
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
        if warn_at.take_if(|due| Instant::now() >= *due).is_some() {
            tracing::warn!("still waiting: {}", absence());
        }
        thread::sleep(pause.min(left));
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

fn accept(venue: &Venue<'_>, invitation: &Invitation) -> Result<Reception> {
    let &Venue { config, deadline, .. } = venue;
    let mut channel = match Channel::dial_watched(invitation.address, &venue.guard, Watch::Control(REDIAL_AFTER)) {
        Err(error) if !socket::is_exhaustion(&error) => return Ok(Reception::Nobody),
        dialled => dialled.or_fail("connect to rank 0")?,
    };
    let ip = match &config.interface {
        Some(interface) => interface.address(invitation.address.is_ipv6())?,
        // The address that reaches rank 0 is the one at which the others can reach us, whatever our name resolves to.
        None => {
            // Windows tells it only once it has connected.
            let own = channel.stream().local_addr().ok().map(|own| own.ip()).filter(|ip| !ip.is_unspecified());
            let Some(ip) = own.or_else(|| net::address_towards(invitation.address.ip())) else {
                return Ok(Reception::Nobody);
            };
            ip
        }
    };
    let (card, doors) = make_card(venue, invitation.job, ip)?;
    channel.send(&card);

    let (give_up, mut seated) = (deadline + VERDICT_WITHIN, false);
    loop {
        venue.check_interrupt()?;
        match channel.receive_by(Channel::MEMBER_LIMIT, give_up.min(Instant::now() + REREAD_EVERY)) {
            Ok(Some(Answer::Seated)) => {
                let _ = socket::watch(channel.stream(), Watch::Control(config.host_timeout));
                seated = true;
            }
            Ok(Some(Answer::Complete(roster))) => return Ok(Reception::Joined(roster, doors)),
            Ok(Some(Answer::Failed(error))) => return Err(error),
            Err(_) if seated => return Err(error!(PeerLost by 0, "connect: rank 0 died before the job had formed")),
            Err(cause) if cause.kind() == std::io::ErrorKind::PermissionDenied => {
                return Ok(Reception::Refused(
                    error!(Mismatch by 0, "connect: rank 0 and this rank do not admit each other: {cause}"),
                ));
            }
            Err(_) => return Ok(Reception::Nobody),
            Ok(None) if Instant::now() >= give_up => {
                let limit = config.timeout;
                return Err(
                    error!(Timeout by 0, "connect timed out after {limit:?}: rank 0 does not answer at {}", invitation.address),
                );
            }
            Ok(None) if !seated && venue.invitation()?.is_some_and(|newer| newer != *invitation) => {
                return Ok(Reception::Nobody);
            }
            Ok(None) => {}
        }
    }
}
