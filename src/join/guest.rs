//! Joining as any rank but 0.

use std::thread;
use std::time::{Duration, Instant};

use super::{Answer, INVITATION_KEY, Invitation, REREAD_EVERY, Roster, make_card, master_port};
use crate::config::Config;
use crate::error::{OrFail, Result, error};
use crate::net::{self, Channel, Door};
use crate::os::socket;
use crate::store::{Store, TcpStore};

/// Rank 0 knows who is missing, and says so at our deadline. This is how much longer we wait to hear it.
const VERDICT_WITHIN: Duration = Duration::from_secs(1);

pub(super) fn visit(config: &Config, deadline: Instant) -> Result<(Roster, Vec<Door>)> {
    let built_in;
    let (store, place): (&dyn Store, _) = match &config.store {
        Some(store) => (&**store, "in the store".into()),
        None => {
            let port = master_port(config)?;
            built_in = TcpStore::client(&config.master_addr, port, deadline);
            (&built_in, format!("at {} port {port}", config.master_addr))
        }
    };
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(invitation) = read_invitation(store)?
            && let Some(joined) = accept(config, store, &invitation, deadline)?
        {
            return Ok(joined);
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            let limit = config.timeout;
            return Err(error!(Timeout by 0, "connect timed out after {limit:?}: rank 0 did not appear {place}"));
        }
        thread::sleep(pause.min(left));
        pause = (pause * 3 / 2).min(Duration::from_millis(200));
    }
}

fn read_invitation(store: &dyn Store) -> Result<Option<Invitation>> {
    Ok(store.get(INVITATION_KEY)?.and_then(|bytes| net::decode(&bytes)))
}

/// `None` means that no rank 0 honours this invitation.
fn accept(
    config: &Config,
    store: &dyn Store,
    invitation: &Invitation,
    deadline: Instant,
) -> Result<Option<(Roster, Vec<Door>)>> {
    let mut channel = match Channel::dial(invitation.address) {
        Err(error) if !socket::is_exhaustion(&error) => return Ok(None),
        dialled => dialled.or_fail("connect to rank 0")?,
    };
    // The address that reaches rank 0 is the one at which the others can reach us, whatever our name resolves to.
    let ip = channel.stream().local_addr().or_fail("connect to rank 0")?.ip();
    let (card, doors) = make_card(config, invitation.job, ip, deadline)?;
    channel.send(&card);

    let (give_up, mut seated) = (deadline + VERDICT_WITHIN, false);
    loop {
        match channel.receive_by(Channel::MEMBER_LIMIT, give_up.min(Instant::now() + REREAD_EVERY)) {
            Ok(Some(Answer::Seated)) => seated = true,
            Ok(Some(Answer::Complete(roster))) => return Ok(Some((roster, doors))),
            Ok(Some(Answer::Failed(error))) => return Err(error),
            Err(_) if seated => return Err(error!(PeerLost by 0, "connect: rank 0 died before the job had formed")),
            Err(_) => return Ok(None),
            Ok(None) if Instant::now() >= give_up => {
                let limit = config.timeout;
                return Err(error!(Timeout by 0, "connect timed out after {limit:?}: rank 0 does not answer"));
            }
            Ok(None) if !seated && read_invitation(store)?.is_some_and(|newer| newer != *invitation) => {
                return Ok(None);
            }
            Ok(None) => {}
        }
    }
}
