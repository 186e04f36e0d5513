//! One thread's view of a group: which call it is in, how it waits, and how a failure ends that call.
//!
//! A [`Context`] numbers the calls and holds the current one. A [`Waiter`] waits on behalf of that call, and an
//! [`AbortHandle`] ends it from another thread.

mod abort;
mod agree;
mod backoff;
mod blame;
mod progress;
mod wait;

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::abort::AbortHandle;
use self::backoff::Backoff;
pub(crate) use self::progress::CallProgress;
pub use self::wait::Waiter;
use crate::group::control::{Awaited, Control, GroupGuard, Membership, Reservation, Track};
use crate::platform::os::fork::OwnerProcess;
use crate::types::error::{Error, ErrorKind, Result, require};
use crate::types::signature::Signature;

/// A call that has made no progress for this long logs a warning.
pub(crate) const WARN_AFTER: Duration = Duration::from_secs(60);

/// A rank's place in one group, and the call that one of its threads is making there.
pub(crate) struct Context {
    guard: Arc<GroupGuard>,
    /// A copy of the guard's `control`. Every call reads it, and this copy saves following a pointer.
    control: Arc<Control>,
    owner_process: OwnerProcess,
    track: Track,
    backend: String,
    rank: usize,
    size: usize,
    timeout: Duration,
    call: Cell<CurrentCall>,
    last_collective: Cell<Signature>,
    backoff: Cell<Backoff>,
    /// Whether this view describes a call that is still waiting, and not one that has timed out.
    only_warns: bool,
}

/// The call in progress.
#[derive(Clone, Copy)]
struct CurrentCall {
    name: &'static str,
    is_collective: bool,
    timeout: Duration,
    /// When the clock started, if it did before the call first had to wait.
    start: Option<Instant>,
}

/// A copy of a context's current call, which [`Context::restore`] makes current again.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot {
    call: CurrentCall,
    signature: Signature,
}

impl Snapshot {
    pub fn timeout(&self) -> Duration {
        self.call.timeout
    }

    /// Returns the call's sequence number, if it is a collective.
    pub fn sequence(&self) -> Option<u64> {
        self.collective().map(Signature::sequence)
    }

    pub fn collective(&self) -> Option<Signature> {
        self.call.is_collective.then_some(self.signature)
    }

    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { call: CurrentCall { timeout, ..self.call }, ..self }
    }
}

impl Context {
    /// Creates the context of a group that is still connecting, and has been since `start`.
    pub(crate) fn new(guard: GroupGuard, timeout: Duration, start: Instant) -> Self {
        Self {
            rank: guard.control.health.rank,
            size: guard.control.membership.members.by_rank.len(),
            owner_process: guard.control.node.owner_process,
            control: Arc::clone(&guard.control),
            guard: Arc::new(guard),
            track: Track::Calls,
            backend: String::new(),
            timeout,
            call: Cell::new(CurrentCall { name: "connect", is_collective: false, timeout, start: Some(start) }),
            last_collective: Cell::default(),
            backoff: Cell::new(Backoff::measure()),
            only_warns: false,
        }
    }

    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn backend(&self) -> &str {
        &self.backend
    }

    #[inline]
    pub(crate) fn waiter(&self) -> Waiter<'_> {
        Waiter::new(self)
    }

    pub(crate) fn host_of(&self, rank: usize) -> Option<usize> {
        self.control.hosts.get(rank).copied()
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.control().hosts.iter().any(|&host| host != 0)
    }

    pub(crate) fn job_rank(&self, rank: usize) -> Option<usize> {
        self.control.membership.members.by_rank.get(rank).map(|member| member.node)
    }

    pub(crate) fn owner_process(&self) -> OwnerProcess {
        self.owner_process
    }

    /// Returns a second context for the same group, at the same call, for another backend or thread.
    pub(crate) fn clone_view(&self) -> Self {
        Self {
            guard: Arc::clone(&self.guard),
            control: Arc::clone(&self.control),
            backend: self.backend.clone(),
            call: self.call.clone(),
            last_collective: self.last_collective.clone(),
            backoff: self.backoff.clone(),
            ..*self
        }
    }

    pub(crate) fn for_backend(&self, name: &str) -> Self {
        Self { backend: name.into(), ..self.clone_view() }
    }

    /// Returns a second context for the same group, whose waits are published as those of posted transfers.
    pub(crate) fn for_posted(&self) -> Self {
        Self { track: Track::Posted, ..self.clone_view() }
    }

    pub(crate) fn reserve_context_id(&self) -> Reservation {
        self.guard.node_guard.reserve()
    }

    /// Joins a new group of some of the same ranks, and returns its context. The new group has yet to connect.
    pub(crate) fn child(&self, reservation: Reservation, membership: Membership, rank: usize) -> Self {
        Self::new(GroupGuard::new(reservation, membership, rank), self.timeout, Instant::now())
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Copies the current call, for a thread that will watch over it after it has returned.
    #[inline]
    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot { call: self.call.get(), signature: self.signature() }
    }

    /// Makes the call in `snapshot` the current one, so that this context's errors describe that call. It is meant for
    /// a [`clone_view`](Self::clone_view) that makes no calls of its own.
    pub(crate) fn restore(&self, snapshot: Snapshot) {
        self.call.set(snapshot.call);
        self.last_collective.set(snapshot.signature);
    }

    /// Gives one deadline to all the waiters that the current call will make.
    pub(crate) fn start_clock(&self) {
        self.start_clock_at(Instant::now());
    }

    pub(crate) fn start_clock_at(&self, start: Instant) {
        self.call.set(CurrentCall { start: Some(start), ..self.call.get() });
    }

    /// Poisons this rank and tells the others. Only the first error counts.
    pub(crate) fn announce(&self, error: &Error) {
        self.control().fail(error.clone(), self.sequence());
    }

    #[inline]
    pub(crate) fn control(&self) -> &Arc<Control> {
        &self.control
    }

    pub(crate) fn abort_handle(&self) -> AbortHandle {
        AbortHandle::new(self.control())
    }

    /// The signature of the current collective.
    #[inline]
    pub(crate) fn signature(&self) -> Signature {
        self.last_collective.get()
    }

    /// Starts a call. A collective, refused or not, takes the next sequence number, and gets its signature.
    #[inline]
    pub(crate) fn begin(
        &self,
        name: &'static str,
        collective: Option<Signature>,
        timeout: Option<Duration>,
    ) -> Option<Signature> {
        let timeout = timeout.unwrap_or(self.timeout);
        self.call.set(CurrentCall { name, is_collective: collective.is_some(), timeout, start: None });
        collective.map(|signature| signature.after(self.signature())).inspect(|&signature| self.record(signature))
    }

    #[inline]
    fn record(&self, signature: Signature) {
        self.last_collective.set(signature);
        self.control().health.history.record(signature);
    }

    /// Fails if the communicator is poisoned.
    #[inline]
    pub(crate) fn check_usable(&self) -> Result<()> {
        self.check_process()?;
        self.own_failure().map_or(Ok(()), |error| Err(self.export_failure(error).during("the communicator has failed")))
    }

    /// Prepares an error for returning to the program, and records it in the rank's other groups, since the program may
    /// stop calling those only when it sees the error.
    #[cold]
    fn export_failure(&self, error: Error) -> Error {
        self.control().record_cause_in_other_groups(&error);
        self.control().export(error)
    }

    #[inline]
    pub(crate) fn check_process(&self) -> Result<()> {
        check_process(self.owner_process)
    }

    #[inline]
    pub(crate) fn own_failure(&self) -> Option<Error> {
        let health = &self.control().health;
        health.is_troubled().then(|| health.own_failure()).flatten()
    }

    /// Fails a call before it sends anything, if the job has failed or one of `receivers` is gone.
    #[inline]
    pub(crate) fn check_can_send(&self, mut receivers: impl Iterator<Item = usize>) -> Result<()> {
        let health = &self.control().health;
        if !health.is_troubled() {
            return Ok(());
        }
        let obstacle = health.fatal().or_else(|| receivers.find_map(|peer| health.obstacle(Awaited::Rank(peer), None)));
        obstacle.map_or(Ok(()), Err)
    }

    pub(crate) fn sequence(&self) -> Option<u64> {
        self.snapshot().sequence()
    }

    fn describe_call(&self) -> String {
        let call = self.call.get();
        if call.is_collective { self.signature().to_string() } else { call.name.into() }
    }

    /// Ends the current call.
    #[inline]
    pub(crate) fn end<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect(|_| self.control.recorder.end(true)).map_err(|error| self.fail(error))
    }

    /// Ends the current call with `error`. Unless that is a refusal, it poisons this rank and tells the others.
    #[cold]
    pub(crate) fn fail(&self, error: Error) -> Error {
        let control = self.control();
        if error.is_refusal() && self.call.get().is_collective {
            self.record(self.signature().refused());
            control.recorder.amend(self.signature().into());
        }
        if self.track == Track::Calls {
            control.recorder.end(false);
        }
        control.set_awaited(self.track, None, false);
        if error.is_refusal() {
            return error.during(self.call.get().name);
        }
        tracing::info!(rank = self.rank, kind = ?error.kind(), "{} failed: {error}", self.describe_call());
        self.announce(&error);
        // The trace is written on this thread, since the program may be about to exit.
        control.node.write_trace_after_failure();
        let error = self.export_failure(error);
        match error.kind() {
            // These errors name their calls themselves, because other ranks pass them on.
            ErrorKind::Timeout | ErrorKind::Mismatch => error,
            _ => error.during(self.describe_call()),
        }
    }
}

/// Fails in a process that was forked from `owner_process`.
#[inline]
pub(crate) fn check_process(owner_process: OwnerProcess) -> Result<()> {
    require!(
        owner_process.is_current(),
        "this is a forked child, and the communicator belongs to its parent; connect anew here"
    );
    Ok(())
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} on {}", self.rank, self.size, self.backend)
    }
}
