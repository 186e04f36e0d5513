//! Gets a process that has the setting `join` onto a running job's wait list, and waits there until it is admitted.

use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use super::client::{REFUSED_FOR, addresses_of_rank_0, credentials};
use super::rendezvous::{Entry, Rendezvous};
use super::wait_list::{Admission, Answer, Applicant, Application, SILENT_FOR};
use super::{BootstrapHandle, REREAD_EVERY, WaitWarning};
use crate::bootstrap::config::{Config, Key, StoreKind};
use crate::bootstrap::net::FramedStream;
use crate::platform::os::socket::{self, Keepalive};
use crate::types::error::{Error, OrFail, Result, error, require};

/// The longest pause between two looks at the store. It is well below the time that a new list waits for callers.
const LONGEST_PAUSE: Duration = Duration::from_millis(40);

/// How an attempt through one handle has ended.
enum Outcome {
    Admitted(Box<(Admission, Applicant)>),
    /// Nobody keeps the list that the handle stands for, or not any more.
    NoList,
    /// The keeper and this process have failed to authenticate each other.
    Refused(Error),
}

/// Returns this process's place in the grown job, and its connection to the rank that has admitted it.
pub(crate) fn await_admission(config: &Config, deadline: Instant) -> Result<(Admission, Applicant)> {
    require!(
        !matches!(config.store_kind, StoreKind::Broadcast(_)),
        "join is set, but a running job cannot be found through a broadcast; expected another kind of rendezvous"
    );
    let config = &Config { rank: 1, ..config.clone() };
    let rendezvous = Rendezvous::open(config, Entry::WaitList, deadline);
    let admitted = rendezvous.and_then(|rendezvous| {
        Newcomer { rendezvous, warning: WaitWarning::after(Duration::ZERO), is_listed: false }.run()
    });
    admitted.map_err(|error| config.origins.name_file(&[&[Key::Join], &Key::RENDEZVOUS[..]].concat(), error))
}

struct Newcomer<'a> {
    rendezvous: Rendezvous<'a>,
    warning: WaitWarning,
    /// Whether this process is on a list at the moment.
    is_listed: bool,
}

impl Newcomer<'_> {
    fn run(&mut self) -> Result<(Admission, Applicant)> {
        let (mut pause, mut refused_since) = (Duration::from_millis(1), None);
        loop {
            let handle = self.rendezvous.entry.fetch()?;
            match handle.map_or(Ok(Outcome::NoList), |handle| self.apply(&handle))? {
                Outcome::Admitted(admitted) => return Ok(*admitted),
                Outcome::Refused(error)
                    if refused_since.get_or_insert_with(Instant::now).elapsed() >= REFUSED_FOR
                        || Instant::now() + LONGEST_PAUSE >= self.rendezvous.deadline =>
                {
                    return Err(error);
                }
                Outcome::Refused(_) => {}
                Outcome::NoList => (refused_since, self.is_listed) = (None, false),
            }
            self.check_wait()?;
            thread::sleep(pause);
            pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        }
    }

    /// Fails on an interrupt or at the deadline, and warns of a long wait.
    fn check_wait(&mut self) -> Result<()> {
        let (rendezvous, config) = (&self.rendezvous, self.rendezvous.config);
        config.interrupt.check(config.rank).map_err(|_| error!(Aborted, "connect: the newcomer was interrupted"))?;
        let state = || match self.is_listed {
            true => format!("the job {} has not called grow since this process asked", rendezvous.describe_location()),
            false => {
                format!("there is no job to join {}, or it has never called grow", rendezvous.describe_location())
            }
        };
        if Instant::now() >= rendezvous.deadline {
            return Err(error!(Timeout, "connect timed out after {:?}: {}", config.timeout, state()));
        }
        self.warning.warn_if_due(state);
        Ok(())
    }

    fn apply(&mut self, handle: &BootstrapHandle) -> Result<Outcome> {
        let (auth, refusal_reason) = credentials(&self.rendezvous, handle)?;
        for address in addresses_of_rank_0(&self.rendezvous, handle) {
            let mut stream = match FramedStream::dial_with_keepalive(address, &auth, Keepalive::Control(SILENT_FOR)) {
                Err(error) if !socket::is_exhaustion(&error) => continue,
                dialled => dialled.or_fail("connect to the job")?,
            };
            stream.send(&Application::new(self.rendezvous.config, handle.id));
            self.is_listed = false;
            loop {
                let limit = self.rendezvous.deadline.min(Instant::now() + REREAD_EVERY);
                match stream.receive_by(FramedStream::UNTRUSTED_LIMIT, limit) {
                    Ok(Some(Answer::Waiting)) => self.is_listed = true,
                    Ok(Some(Answer::Admitted(admission))) => {
                        return Ok(Outcome::Admitted(Box::new((admission.toggle_mask(&auth), Applicant(stream)))));
                    }
                    Ok(Some(Answer::Refused(error))) => return Err(error.during("connect")),
                    Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                        let reason = refusal_reason.unwrap_or_else(|| cause.to_string());
                        let refusal = error!(Mismatch, "connect: the job and this process do not admit each other");
                        return Ok(Outcome::Refused(refusal.noting(reason)));
                    }
                    Err(_) => break,
                    // A keeper that has been stopped and left behind holds the connection open for ever.
                    Ok(None) if self.is_replaced(handle) => return Ok(Outcome::NoList),
                    Ok(None) => self.check_wait()?,
                }
            }
        }
        Ok(Outcome::NoList)
    }

    fn is_replaced(&self, handle: &BootstrapHandle) -> bool {
        // Nobody else can serve the built-in store while the keeper does.
        !matches!(self.rendezvous.config.store_kind, StoreKind::Master)
            && self.rendezvous.entry.fetch().is_ok_and(|newer| newer.is_some_and(|newer| newer != *handle))
    }
}
