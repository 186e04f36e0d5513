//! A running job's list of the processes that ask to join it.
//!
//! One rank keeps the [`WaitList`], and publishes its address in the job's store. A thread checks each caller as it
//! comes, so `grow` only has to take those that are waiting.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::rendezvous::{Entry, Rendezvous, StoreEntry};
use super::{BootstrapHandle, address, request, root};
use crate::bootstrap::config::{Config, JobIdentity};
use crate::bootstrap::net::{Authenticator, FramedStream, Listener};
use crate::platform::os::poll::{PollSet, Waker};
use crate::platform::os::{process, socket};
use crate::platform::sync::lock;
use crate::types::error::{Error, OrFail, Result, error};

/// The most processes that wait at once.
const MAX_WAITING: usize = 256;
/// The time that processes which were already polling the store need to get on a new list.
const SETTLING_TIME: Duration = Duration::from_millis(200);
/// An entry in a store may expire or be replaced, so it is written again when it is this old.
const REPUBLISH_AFTER: Duration = Duration::from_secs(1);
/// A newcomer and the keeper give their connection up when the other's host has been silent for this long. The newcomer
/// then looks for the list again, since another rank may have taken over.
pub(super) const SILENT_FOR: Duration = Duration::from_secs(8);

/// What a process sends to get on the list. It must stay readable across protocol versions.
#[derive(Serialize, Deserialize)]
pub(super) struct Application {
    pub handle_id: u128,
    pub settings: Vec<(String, String)>,
    pub job: JobIdentity,
}

impl Application {
    pub fn new(config: &Config, handle_id: u128) -> Self {
        let mut settings = request::compared_settings(config);
        settings.retain(|(name, _)| name != "world_size");
        // The aliases name a launch, and a newcomer may come from another.
        Self { handle_id, settings, job: JobIdentity { name: config.job.name.clone(), aliases: Vec::new() } }
    }

    /// Fails if `newcomer` does not fit the job that this describes.
    fn check(&self, newcomer: &Self) -> Result<()> {
        if let Some([ours, theirs]) = self.job.difference(&newcomer.job).filter(|_| !newcomer.job.name.is_empty()) {
            return Err(error!(
                Mismatch,
                "the newcomer is of {theirs}, but it has found {ours}; if they are meant to be one, give them the same \
                 ?job= in the rendezvous"
            ));
        }
        match self.settings.iter().zip(&newcomer.settings).find(|(ours, theirs)| ours != theirs) {
            Some(((key, ours), (_, theirs))) => {
                Err(error!(Mismatch, "{key} is {ours} in the job, but {theirs} on the newcomer"))
            }
            None => Ok(()),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    Refused(#[serde(with = "crate::types::error::wire")] Error),
    Waiting,
    /// The secret in it is [masked](Admission::toggle_mask).
    Admitted(Admission),
}

/// All that a rank needs to take part in forming the grown job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Admission {
    pub root: BootstrapHandle,
    pub secret: u128,
    pub rank: usize,
    pub size: usize,
    /// How many of the ranks were in the job before.
    pub members: usize,
}

impl Admission {
    /// Hides the secret from anyone who lacks that of `auth`, or reveals it again.
    pub(super) fn toggle_mask(self, auth: &Authenticator) -> Self {
        Self { secret: self.secret ^ auth.derive("anyccl admission", self.root.id), ..self }
    }
}

/// The connection between a newcomer and the list's keeper. Both hold it until the attempt to grow is over.
pub(crate) struct Applicant(pub(super) FramedStream);

impl Applicant {
    /// Whether the other side is still there. It has nothing more to send.
    pub fn is_connected(&mut self) -> bool {
        matches!(self.0.receive::<()>(FramedStream::UNTRUSTED_LIMIT), Ok(None))
    }

    /// The address at which the newcomer has reached this host.
    pub fn own_address(&self) -> Option<IpAddr> {
        Some(self.0.stream().local_addr().ok()?.ip().to_canonical())
    }
}

struct Shared {
    waiting: Mutex<Vec<Applicant>>,
    arrived: Condvar,
    stop: AtomicBool,
    waker: Waker,
}

pub(crate) struct WaitList {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    entry: StoreEntry,
    handle: BootstrapHandle,
    auth: Authenticator,
    opened: Instant,
    published: Mutex<Instant>,
}

impl WaitList {
    /// Opens the job's store as rank 0 did when the job formed, and starts to accept newcomers.
    pub fn open(config: &Config) -> Result<Self> {
        // The job is running, so it does not wait for a host's name to appear.
        let (config, now) = (&Config { rank: 0, ..config.clone() }, Instant::now());
        let rendezvous = Rendezvous::open(config, Entry::WaitList, now)?;
        let (handle, listener) = root::listen(&rendezvous, address::of_rank_0(config, rendezvous.served_at, now)?)?;
        let waker = Waker::new().or_fail("start the wait list")?;
        let (waiting, arrived, stop) = Default::default();
        let (shared, auth) = (Arc::new(Shared { waiting, arrived, stop, waker }), listener.auth.clone());
        let (state, job) = (Arc::clone(&shared), Application::new(config, handle.id));
        let serve = move || state.serve(listener, &job);
        let thread = process::spawn_without_signals("anyccl-wait-list", serve).or_fail("start the wait list")?;
        let (opened, entry) = (Instant::now(), rendezvous.entry);
        let list = Self { shared, thread: Some(thread), entry, handle, auth, opened, published: Mutex::new(opened) };
        list.entry.publish(&list.handle).map(|()| list)
    }

    /// Takes up to `most` of the waiting processes off the list. If there is none, it waits for one for up to `limit`.
    pub fn take(&self, most: usize, limit: Duration) -> Vec<Applicant> {
        let mut published = lock(&self.published);
        if published.elapsed() >= REPUBLISH_AFTER {
            *published = Instant::now();
            self.entry.publish(&self.handle).unwrap_or_else(|error| tracing::warn!("grow: {error}"));
        }
        let deadline = Instant::now() + limit;
        thread::sleep(SETTLING_TIME.saturating_sub(self.opened.elapsed()));
        let (waiting, left) = (lock(&self.shared.waiting), deadline.saturating_duration_since(Instant::now()));
        let waited = self.shared.arrived.wait_timeout_while(waiting, left, |waiting| waiting.len().min(most) == 0);
        let mut waiting = waited.unwrap_or_else(PoisonError::into_inner).0;
        waiting.retain_mut(Applicant::is_connected);
        let count = waiting.len().min(most);
        // A socket stays open for as long as the thread sleeps on it.
        (count > 0).then(|| self.shared.waker.wake());
        waiting.drain(..count).collect()
    }

    pub fn admit(&self, applicant: &mut Applicant, admission: Admission) {
        applicant.0.send(&Answer::Admitted(admission.toggle_mask(&self.auth)));
    }
}

impl Drop for WaitList {
    fn drop(&mut self) {
        self.entry.withdraw(&self.handle);
        self.shared.stop.store(true, Ordering::Release);
        self.shared.waker.wake();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl Shared {
    fn serve(&self, mut listener: Listener, job: &Application) {
        let (mut poll, mut has_warned) = (PollSet::default(), false);
        loop {
            self.waker.reset();
            if self.stop.load(Ordering::Acquire) {
                return;
            }
            let Ok(callers) = listener.admit::<Application>() else {
                // The process is out of descriptors, so the callers have to wait. Do not spin meanwhile.
                thread::sleep(Duration::from_millis(10));
                continue;
            };
            if listener.auth.has_refused() && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("grow: turned away a caller that does not have the job's secret");
            }
            let mut waiting = lock(&self.waiting);
            waiting.retain_mut(Applicant::is_connected);
            for (application, mut stream) in callers.into_iter().filter(|caller| caller.0.handle_id == job.handle_id) {
                match job.check(&application) {
                    Err(error) => {
                        tracing::warn!("grow: turned away a newcomer: {error}");
                        stream.send(&Answer::Refused(error));
                    }
                    // A caller that is hung up on asks again.
                    Ok(()) if waiting.len() >= MAX_WAITING => {}
                    Ok(()) => {
                        let _ = socket::set_keepalive(stream.stream(), socket::Keepalive::Control(SILENT_FOR));
                        stream.send(&Answer::Waiting);
                        waiting.push(Applicant(stream));
                        self.arrived.notify_all();
                    }
                }
            }
            poll.clear();
            self.waker.watch(&mut poll);
            waiting.iter().for_each(|applicant| _ = applicant.0.watch(&mut poll));
            drop(waiting);
            let due = listener.watch(&mut poll);
            poll.wait(due);
        }
    }
}
