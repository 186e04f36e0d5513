//! Grows a job, on its members and on the newcomers.
//!
//! The members and the processes on the [wait list](WaitList) form a new job, in the way that the first was formed. Once
//! its backend has connected, they vote on keeping it. Until then the old job is untouched, so an attempt that fails
//! costs it only the time.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::bootstrap::config::{Config, Interrupt, JobIdentity, MAX_RANKS, Secret, StoreKind};
use crate::bootstrap::join::{self, Admission, Applicant, NewRoot, Roster, WaitList};
use crate::bootstrap::net::{self, Listener};
use crate::comm::backend::Backend;
use crate::comm::communicator::Communicator;
use crate::comm::group::{Connector, Group};
use crate::comm::regroup;
use crate::group::control::{Control, Membership};
use crate::group::status::Notice;
use crate::platform::sync::{self, lock};
use crate::types::error::panic::{self, backend_panicked};
use crate::types::error::wire::Sent;
use crate::types::error::{Error, ErrorKind, Result, error};
use crate::types::operation::Operation;

/// While no newcomer is there, the members hear from the list's keeper this often.
const ROUND: Duration = Duration::from_millis(200);
/// How long a newcomer that is stopped, or that some rank cannot reach, may hold up the members at each of the two steps
/// of forming the job.
const STEP_WITHIN: Duration = Duration::from_secs(30);
/// How often a newcomer is admitted to a job that then fails to form, before it gives up.
const TRIES: usize = 5;

/// The members that have formed the job wait for those that have not, so a step has to end well within their timeout.
fn step_limit(config: &Config) -> Duration {
    STEP_WITHIN.min(config.timeout / 2)
}

/// Why an attempt to grow has failed on this rank.
enum Failure {
    /// No rank keeps the new job.
    Abandoned(Error),
    /// The program wants the call ended, or the others may have kept the new job.
    Fatal(Error),
}

/// One rank's part in one attempt to form the grown job.
struct Attempt<'a> {
    /// The settings that this process has connected with.
    config: &'a Config,
    /// This rank's old job, unless it is a newcomer.
    parent: Option<&'a Arc<Control>>,
    /// The connections between the list's keeper and the newcomers. The end of one means that its rank is lost.
    applicants: Arc<Mutex<Vec<Applicant>>>,
}

impl Attempt<'_> {
    /// The settings for forming the new job.
    fn forming(&self, (rank, world_size): (usize, usize), secret: u128) -> Config {
        let (secret, job) = (Some(Secret(format!("{secret:032x}"))), JobIdentity::default());
        Config { rank, world_size, secret, job, is_one_host: false, ..self.config.clone() }
    }

    fn form(&self, admission: &Admission, root: Option<NewRoot>) -> std::result::Result<(Roster, Listener), Failure> {
        let (rank, program, interrupted) = (admission.rank, self.config.interrupt.clone(), Arc::new(OnceLock::new()));
        let (parent, applicants, noted) =
            (self.parent.cloned(), Arc::clone(&self.applicants), Arc::clone(&interrupted));
        let interrupt = Interrupt::new(move || {
            program.check(rank).map_err(|error| noted.set(error)).is_err()
                || parent.as_ref().is_some_and(|parent| parent.health.has_failed())
                || !lock(&applicants).iter_mut().all(Applicant::is_connected)
        });
        let config = Config { interrupt, ..self.forming((rank, admission.size), admission.secret) };
        let deadline = Instant::now() + step_limit(&config);
        let formed = match root {
            Some(root) => root.join(&config, deadline),
            None => join::join_new_root(&config, &admission.root, deadline),
        };
        formed.map_err(|error| match (interrupted.get(), error.kind()) {
            (Some(interruption), _) => Failure::Fatal(interruption.clone()),
            (_, ErrorKind::Aborted) => Failure::Abandoned(error!(PeerLost, "a rank was lost while the job formed")),
            _ => Failure::Abandoned(error),
        })
    }

    /// `new_job` makes the grown job from its settings.
    fn run(
        &self,
        admission: &Admission,
        root: Option<NewRoot>,
        new_job: impl FnOnce(Config) -> Arc<Job>,
    ) -> std::result::Result<Box<dyn Communicator>, Failure> {
        let &Admission { rank, size, members, .. } = admission;
        let aborts = || self.parent.map(|parent| parent.aborts());
        let (aborts_before, (roster, listener)) = (aborts(), self.form(admission, root)?);
        let local_rank = Some(self.config.local_rank());
        let job = new_job(Config { rank, world_size: size, local_rank, ..self.config.clone() });
        let group = job.start((roster, Some(listener)), Membership::grown(size, members), Instant::now());
        let group = group.map_err(Failure::Abandoned)?;
        self.parent.inspect(|parent| parent.set_connecting_child(Arc::downgrade(group.context.control())));
        let connected = job.connect_whole(&group, step_limit(self.config));
        self.parent.inspect(|parent| parent.set_connecting_child(Default::default()));
        let connected = connected.map_err(|error| match (error.kind(), error.peer()) {
            (ErrorKind::Aborted, Some(peer)) if peer == rank => Failure::Fatal(error),
            _ => Failure::Abandoned(error),
        })?;
        match regroup::confirm_growth(&group, || aborts() != aborts_before) {
            Ok(true) => Ok(connected),
            Ok(false) => Err(Failure::Abandoned(error!(PeerLost, "a rank was lost while the job connected"))),
            Err(error) => {
                // If the old job's ranks could shrink now, they and the grown job might both go on.
                self.parent.inspect(|parent| parent.renounce(&error));
                Err(Failure::Fatal(error))
            }
        }
    }
}

/// Connects a process that has the setting `join`.
pub(super) fn join_running(
    config: &Config,
    candidates: &[Arc<dyn Backend>],
    start: Instant,
) -> Result<Box<dyn Communicator>> {
    let mut tries = 1..TRIES;
    for backend in candidates {
        panic::catch(|| backend.preload(config))
            .map_err(|message| backend_panicked(backend.name(), config.rank, &message))?;
    }
    loop {
        let notice = Notice::of_waiting_process(config).publish();
        let (admission, keeper) = join::await_admission(config, sync::deadline(start, config.timeout))?;
        drop(notice);
        let attempt = Attempt { config, parent: None, applicants: Arc::new(Mutex::new(vec![keeper])) };
        let is_another_ranks_fault = |error: &Error| match error.peer() {
            Some(peer) if peer >= admission.members => peer != admission.rank,
            _ => matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::Aborted),
        };
        match attempt.run(&admission, None, |config| Job::new(config, candidates.into(), None)) {
            Ok(communicator) => return Ok(communicator),
            Err(Failure::Abandoned(error)) if is_another_ranks_fault(&error) && tries.next().is_some() => {
                tracing::info!("asking to join again: {error}");
            }
            Err(Failure::Abandoned(error) | Failure::Fatal(error)) => {
                return Err(error.during(format_args!("joining as rank {}", admission.rank)));
            }
        }
    }
}

/// What the list's keeper tells the members when there are newcomers.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    newcomers: usize,
    /// An address at which a newcomer from another host has reached the keeper.
    outward: Option<IpAddr>,
    /// The members derive the new job's secret from this and the old job's.
    nonce: u128,
}

/// The members' side.
impl Job {
    pub(super) fn admit_newcomers(&self, group: &Group, wait: Duration) -> Result<Option<Box<dyn Communicator>>> {
        let (context, deadline) = (&group.context, sync::deadline(Instant::now(), wait));
        context.begin_own_collective(Operation::Grow)?;
        // All ranks have taken part by the time that they find no keeper, so the call must not be recorded as refused.
        let list = match self.choose_keeper(group) {
            Ok(Ok(list)) => list,
            Ok(Err(refusal)) => return context.end(Ok(())).and(Err(refusal)),
            Err(error) => return Err(context.fail(error)),
        };
        let mut rounds = std::iter::repeat_with(|| self.take_round(group, list.as_deref(), deadline));
        let grown = rounds.find_map(Result::transpose).unwrap_or(Ok(None));
        context.end(grown.map_err(|error| if error.is_refusal() { error!(Backend, "{error}") } else { error }))
    }

    /// Makes sure that exactly one rank keeps a wait list, and returns it on that rank. The inner error says that no
    /// rank can.
    fn choose_keeper(&self, group: &Group) -> Result<Result<Option<Arc<WaitList>>>> {
        let (context, own) = (&group.context, lock(&self.wait_list).clone());
        if let Some(keeper) = context.agree_in_collective(own.is_some())?.iter().position(|&has_list| has_list) {
            (keeper != group.rank() && own.is_some()).then(|| self.close_wait_list());
            return Ok(Ok(own.filter(|_| keeper == group.rank())));
        }
        let mut cause = error!(Unsupported, "the job was formed through a broadcast");
        let has_store = !matches!(self.config.store_kind, StoreKind::Broadcast(_));
        // Only a rank on the master's host can serve the built-in store, so each host gets a turn.
        for keeper in (0..group.size()).filter(|&rank| has_store && group.host_of(rank) == Some(rank)) {
            let opened = (keeper == group.rank()).then(|| WaitList::open(&self.config).map(Arc::new)).transpose();
            match context.agree(Ok(opened.clone().err().map(Sent)))?.swap_remove(keeper) {
                Some(Sent(error)) if keeper == 0 => cause = error,
                Some(_) => {}
                None => return Ok(opened.inspect(|list| lock(&self.wait_list).clone_from(list))),
            }
        }
        Ok(Err(error!(Unsupported, "grow: no rank can open the rendezvous to newcomers: {cause}")))
    }

    /// Looks for newcomers once, and tries to admit them. Returns the result of `grow`, or `None` to look again.
    fn take_round(
        &self,
        group: &Group,
        list: Option<&WaitList>,
        deadline: Instant,
    ) -> Result<Option<Option<Box<dyn Communicator>>>> {
        let (context, members) = (&group.context, group.size());
        self.config.interrupt.check(group.rank())?;
        context.own_failure().map_or(Ok(()), Err)?;
        let limit = deadline.saturating_duration_since(Instant::now()).min(ROUND).min(self.config.timeout / 4);
        let applicants = list.map(|list| list.take(MAX_RANKS - members, limit)).unwrap_or_default();
        let outward = applicants.iter().filter_map(Applicant::own_address).find(|ip| !ip.is_loopback());
        let own = Some(Offer { newcomers: applicants.len(), outward, nonce: net::nonce()? });
        let is_over = list.is_some() && Instant::now() >= deadline;
        let all = context.agree(Ok((own.filter(|offer| offer.newcomers > 0), is_over)))?;
        let is_last = all.iter().any(|&(_, is_over)| is_over);
        let Some(offer) = all.iter().find_map(|&(offer, _)| offer) else { return Ok(is_last.then_some(None)) };

        match self.try_to_admit(group, offer, list, applicants)? {
            Ok(grown) => Ok(Some(Some(grown))),
            Err(reason) => {
                list.inspect(|_| tracing::warn!("grow: the newcomers were not admitted: {reason}"));
                // This fails if it is a member that was lost.
                context.exchange(&[]).map(|_| is_last.then_some(None))
            }
        }
    }

    /// The inner error says why no rank has kept the grown job.
    fn try_to_admit(
        &self,
        group: &Group,
        offer: Offer,
        list: Option<&WaitList>,
        applicants: Vec<Applicant>,
    ) -> Result<Result<Box<dyn Communicator>>> {
        let (control, rank, members) = (group.context.control(), group.rank(), group.size());
        let (size, secret) = (members + offer.newcomers, control.node.auth.derive("anyccl grow", offer.nonce));
        let attempt =
            Attempt { config: &self.config, parent: Some(control), applicants: Arc::new(Mutex::new(applicants)) };
        // A job on one host listens on loopback, where a newcomer from another host cannot reach it.
        let own = control.node.roster.addresses.get(control.node.rank).map(|address| address.ip());
        let ip = own.filter(|ip| !ip.is_loopback()).or(offer.outward).or(own).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let root = (rank == 0).then(|| NewRoot::listen(&attempt.forming((0, size), secret), ip));
        let handle =
            root.as_ref().map(|root| root.as_ref().map(|root| root.handle.clone()).map_err(|e| Sent(e.clone())));
        let admission = match group.context.agree(Ok(handle))?.swap_remove(0) {
            Some(Ok(root)) => Admission { root, secret, rank, size, members },
            Some(Err(Sent(error))) => return Ok(Err(error)),
            None => return Err(error!(Backend by 0, "rank 0 sent a malformed control message")),
        };
        for (rank, applicant) in (members..).zip(lock(&attempt.applicants).iter_mut()) {
            list.inspect(|list| list.admit(applicant, Admission { rank, ..admission.clone() }));
        }
        let new_job = |config| Self::new(config, self.candidates.clone(), Some(&self.wait_list));
        match attempt.run(&admission, root.and_then(Result::ok), new_job) {
            Ok(grown) => Ok(Ok(grown)),
            Err(Failure::Abandoned(reason)) => Ok(Err(reason)),
            Err(Failure::Fatal(error)) => Err(error),
        }
    }
}
