//! Issues one thread's UCX requests on a group's endpoints, and keeps track of them, so that all can be ended after a
//! failure.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use super::endpoints::Endpoints;
use super::shared_worker::{Entered, SharedWorker, WorkerState};
use super::tag::{GROUP_SHIFT, MessageKind, RANK_SHIFT, tag};
use super::{log, probe};
use crate::backends::sys::ucp::*;
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::types::error::{Error, Result, error};

/// From this size up, a message stays with its sender until it is matched. Smaller ones never do.
pub(super) const RENDEZVOUS_FROM: usize = 128 << 10;
/// See [`Waiter::pause`].
pub(super) const POLL_COST: u32 = 1;

/// A request's slot in [`Requests`], or `None` once it is done.
pub(super) type Request = Option<usize>;

/// The live UCX requests. A vacant slot holds null.
pub(super) struct Requests {
    slots: Vec<Outcome>,
    vacant: Vec<usize>,
}

impl Requests {
    pub fn live(&self) -> impl Iterator<Item = (usize, Outcome)> {
        self.slots.iter().copied().enumerate().filter(|(_, request)| !request.0.is_null())
    }
}

/// The shared worker's lock, in a form that a requester can keep.
pub(super) struct WorkerGuard(pub MutexGuard<'static, WorkerState>);

// SAFETY: a requester has the lock only during a call, and releases it on the same thread, so a guard never changes
// threads.
unsafe impl Send for WorkerGuard {}

/// One thread's access to a group's endpoints. UCX is called through the result of [`lock`](Self::lock).
pub(super) struct Requester {
    guard: Option<WorkerGuard>,
    keeps_lock: bool,
    pub endpoints: Arc<Endpoints>,
    requests: Requests,
    seen: DoorbellCounts,
}

/// What one thread has seen of the doorbell, from which it tells whether it may sleep.
#[derive(Default)]
struct DoorbellCounts {
    /// How often the doorbell had rung before this thread last looked at its requests.
    rings: u64,
    /// How often this thread has rung the doorbell since then.
    own_rings: u64,
    /// How many long sleeps in a row other threads have prevented by ringing.
    disturbances: u32,
}

impl Requester {
    pub fn new(endpoints: Arc<Endpoints>) -> Self {
        let room = 64 + 6 * endpoints.group_ids.len();
        Self {
            guard: None,
            keeps_lock: false,
            endpoints,
            requests: Requests { slots: Vec::with_capacity(room), vacant: Vec::with_capacity(room) },
            seen: DoorbellCounts::default(),
        }
    }

    /// A second requester on the same endpoints. Shutting either down closes the endpoints of both.
    pub fn for_another_thread(&self) -> Self {
        Self::new(Arc::clone(&self.endpoints))
    }

    #[inline(always)]
    pub fn lock(&mut self) -> Result<LockedRequester<'_>> {
        let Self { guard, keeps_lock, endpoints, requests, seen } = self;
        let (api, worker, _current) = (&endpoints.shared.api, Worker::default(), endpoints.shared.enter());
        let mut locked =
            LockedRequester { api, guard, keeps_lock: *keeps_lock, worker, endpoints, requests, seen, _current };
        locked.relock().map(|()| locked)
    }

    /// Sets whether the worker stays locked from one [`lock`](Self::lock) to the next, and unlocks it for now. Keeping
    /// it saves time, since unlocking stalls until a send has reached its peer's core.
    #[inline]
    pub fn keep_locked(&mut self, keeps_lock: bool) {
        self.keeps_lock = keeps_lock;
        self.guard = None;
    }

    pub fn waker(&self) -> Waker {
        Arc::clone(&self.endpoints.shared.doorbell).into()
    }

    /// Closes the endpoints. UCX touches none of this requester's buffers afterwards.
    pub fn shut_down(&mut self) {
        self.lock().map(|mut locked| locked.shut_down()).unwrap_or(());
    }
}

impl Drop for Requester {
    fn drop(&mut self) {
        self.keep_locked(false);
        self.deliver();
        self.shut_down();
    }
}

/// A requester whose thread has the worker to itself. After an error from any of its methods, it may only be dropped.
pub(super) struct LockedRequester<'a> {
    pub api: &'a Ucp,
    /// `None` only while the thread waits in [`unlocked`](Self::unlocked).
    pub guard: &'a mut Option<WorkerGuard>,
    keeps_lock: bool,
    pub worker: Worker,
    pub endpoints: &'a Endpoints,
    pub requests: &'a mut Requests,
    seen: &'a mut DoorbellCounts,
    _current: Entered<'a>,
}

impl Drop for LockedRequester<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.keeps_lock {
            *self.guard = None;
        }
    }
}

impl LockedRequester<'_> {
    #[inline]
    fn shared(&self) -> &'static SharedWorker {
        // SAFETY: the requester keeps the shared worker alive, and releases the lock before it is dropped.
        unsafe { &*Arc::as_ptr(&self.endpoints.shared) }
    }

    /// Takes the lock unless this thread has it, and fails if the worker is no longer usable.
    #[inline]
    fn relock(&mut self) -> Result<()> {
        let (shared, state) = (self.shared(), self.state());
        if !state.is_usable() {
            // The caller is about to give its buffers back, so the worker has to be destroyed first.
            return Err(error!(Backend, "UCX has stopped: {}", shared.stop(state, log::last_fatal)));
        }
        self.worker = state.worker;
        Ok(())
    }

    #[inline]
    pub fn state(&mut self) -> &mut WorkerState {
        let shared = self.shared();
        &mut self.guard.get_or_insert_with(|| WorkerGuard(shared.lock())).0
    }

    pub fn has_stopped(&mut self) -> bool {
        self.state().stopped.is_some()
    }

    /// Runs `body` with the worker unlocked, so that other threads can use it.
    #[inline]
    pub fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> Result<T> {
        *self.guard = None;
        let value = body();
        self.relock().map(|()| value)
    }

    #[cold]
    pub fn link_error(&mut self, context: &Context, peer: usize, status: Status) -> Error {
        let cause = self.endpoints.shared.describe(status);
        if status == Status::NO_MEMORY {
            return error!(Backend, "UCX cannot reach rank {peer}: {cause}; raise `ulimit -v` or `-l`");
        }
        // A shortage on this rank shows as a broken link too, and is no fault of the peer's.
        if let Err(stopped) = self.relock() {
            return stopped;
        }
        self.unlocked(|| context.blame_link(peer, format_args!("UCX: {cause}"))).unwrap_or_else(|stopped| stopped)
    }

    /// Gives the request of a UCX operation a slot, unless the operation is done already.
    #[inline]
    pub fn track(&mut self, outcome: Outcome) -> std::result::Result<Request, Status> {
        let Some(request) = outcome.request()? else { return Ok(None) };
        let Requests { slots, vacant } = &mut *self.requests;
        let slot = vacant.pop().unwrap_or_else(|| {
            slots.push(request);
            slots.len() - 1
        });
        slots[slot] = request;
        Ok(Some(slot))
    }

    /// With `until_matched`, the request is done only once the receiver has matched the message.
    ///
    /// # Safety
    /// `span` must stay valid until the request is done or the requester is shut down.
    #[inline]
    pub unsafe fn send(
        &mut self,
        context: &Context,
        (peer, kind, number): (usize, MessageKind, u64),
        (span, is_host): (Span, bool),
        until_matched: bool,
    ) -> Result<Request> {
        let Some(endpoint) = self.endpoints.handle(peer) else {
            return Err(context.own_failure().unwrap_or_else(|| error!(Backend, "the UCX endpoints are closed")));
        };
        self.endpoints.has_sent[peer].store(true, Ordering::Relaxed);
        let send = if until_matched { self.api.send_synchronously } else { self.api.send };
        let tag = tag(kind, self.endpoints.group_ids[peer], self.endpoints.rank, number);
        // SAFETY: the caller's promise.
        let outcome = unsafe { send(endpoint, span.ptr.cast(), span.len, tag, &RequestParams::for_memory(is_host, 0)) };
        self.track(outcome).map_err(|status| self.link_error(context, peer, status))
    }

    /// Sends a message with no bytes.
    pub fn send_empty(&mut self, context: &Context, address: (usize, MessageKind, u64)) -> Result<Request> {
        // SAFETY: there is no memory to keep valid.
        unsafe { self.send(context, address, (Span::EMPTY, true), false) }
    }

    /// Sends a probe. With `until_answered`, the request ends once the peer's UCX has taken in the probe and every
    /// earlier message. If the link fails, the request ends as it would on success.
    pub fn send_probe(&mut self, peer: usize, until_answered: bool) -> Request {
        let (endpoint, params) = (self.endpoints.handle(peer)?, RequestParams::for_memory(true, 0));
        let send = if until_answered { self.api.send_synchronously } else { self.api.send };
        // SAFETY: the endpoint is live, and there is no memory to keep valid.
        self.track(unsafe { send(endpoint, Span::EMPTY.ptr.cast(), 0, probe::TAG, &params) }).ok()?
    }

    pub fn answer_probes(&mut self) {
        // SAFETY: this thread holds the worker.
        unsafe { probe::answer_all(self.api, self.worker) }
    }

    pub fn flush(&mut self, peer: usize) -> std::result::Result<Request, Status> {
        let Some(endpoint) = self.endpoints.handle(peer) else { return Ok(None) };
        // SAFETY: the endpoint is live.
        self.track(unsafe { (self.api.flush)(endpoint, &RequestParams::default()) })
    }

    /// Receives from `peer`, or from any rank.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    #[inline]
    pub unsafe fn recv(
        &mut self,
        (peer, kind, number): (Option<usize>, MessageKind, u64),
        (span, is_host): (Span, bool),
    ) -> Result<Request> {
        let tag = tag(kind, self.endpoints.group_ids[self.endpoints.rank], peer.unwrap_or(0), number);
        let mask = if peer.is_some() { !0 } else { !0 << GROUP_SHIFT };
        // Only a request tells who the sender was, and how long the message.
        let params = RequestParams::for_memory(is_host, Bit::REQUEST_NEVER_IMMEDIATE.0);
        // SAFETY: the caller's promise.
        let outcome = unsafe { (self.api.recv)(self.worker, span.ptr.cast(), span.len, tag, mask, &params) };
        self.track(outcome)
            .map_err(|status| error!(Backend, "UCX cannot receive: {}", self.endpoints.shared.describe(status)))
    }

    #[inline]
    pub fn release(&mut self, request: &mut Request) {
        if let Some(slot) = request.take() {
            // SAFETY: the request is live, and this is its last use.
            unsafe { (self.api.free)(std::mem::take(&mut self.requests.slots[slot])) };
            self.requests.vacant.push(slot);
        }
    }

    #[inline]
    pub fn status(&self, request: Request) -> Status {
        // SAFETY: the request is live.
        request.map_or(Status::OK, |slot| unsafe { (self.api.test)(self.requests.slots[slot]) })
    }

    /// Whether a request to or from `peer` is done.
    #[inline]
    pub fn is_done(&mut self, context: &Context, peer: usize, request: &mut Request) -> Result<bool> {
        match self.status(*request) {
            Status::OK => {
                self.release(request);
                Ok(true)
            }
            // A receive belongs to no endpoint, so it does not fail when the peer's endpoint does.
            Status::IN_PROGRESS => match self.endpoints.status(peer) {
                status if status != Status::OK && !self.progress() => Err(self.link_error(context, peer, status)),
                _ => Ok(false),
            },
            status => Err(self.link_error(context, peer, status)),
        }
    }

    /// The sender and the length of a receive from any rank, once it is done.
    #[inline]
    pub fn test_recv(&mut self, request: &mut Request) -> Result<Option<(usize, usize)>> {
        let (Some(slot), mut received) = (*request, Received::default()) else { return Ok(None) };
        // SAFETY: the request is a live receive.
        let status = unsafe { (self.api.test_recv)(self.requests.slots[slot], &mut received) };
        let sender = ((received.sender_tag % (1 << GROUP_SHIFT)) >> RANK_SHIFT) as usize;
        match status {
            Status::IN_PROGRESS => Ok(None),
            Status::OK if sender < self.endpoints.group_ids.len() => {
                self.release(request);
                Ok(Some((sender, received.length)))
            }
            status => {
                Err(error!(Backend, "UCX received a malformed message: {}", self.endpoints.shared.describe(status)))
            }
        }
    }

    /// Drives the worker once. Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and the lock keeps other threads out.
        let was_busy = unsafe { (self.api.progress)(self.worker) != 0 };
        if was_busy {
            self.endpoints.shared.doorbell.ring();
            self.seen.own_rings += 1;
        }
        was_busy
    }

    /// Sleeps for at most `limit`, or until the worker has events or another thread has driven it.
    pub fn sleep(&mut self, limit: Duration) -> Result<()> {
        let shared = &*self.endpoints.shared;
        let seen = shared.doorbell.rings();
        let new_rings = seen - std::mem::replace(&mut self.seen.rings, seen);
        let is_disturbed = new_rings > std::mem::take(&mut self.seen.own_rings) && limit >= Duration::from_millis(1);
        self.seen.disturbances = if is_disturbed { self.seen.disturbances.saturating_add(1) } else { 0 };
        // Ignore the doorbell for a while, or a busy group would keep the threads that wait in other groups spinning.
        if self.seen.disturbances > 4 {
            return self.unlocked(|| std::thread::sleep(limit / 8));
        }
        if new_rings > 0 {
            return Ok(());
        }
        // SAFETY: the worker is live.
        let status = unsafe { (self.api.arm)(self.worker) };
        let has_events = status != Status::OK || {
            shared.doorbell.prepare_to_sleep();
            self.unlocked(|| shared.doorbell.sleep(seen, shared.events, limit))?
        };
        // While a send waits for room or for its connection, UCX reports events that lead to nothing.
        if has_events && !self.progress() && shared.doorbell.rings() == seen {
            self.unlocked(|| std::thread::sleep(limit.min(Duration::from_millis(2))))?;
        }
        Ok(())
    }

    /// One step of waiting for `peer`.
    #[inline]
    pub fn pause(&mut self, waiter: &mut Waiter<'_>, peer: usize) -> Result<()> {
        // What UCX did may have nothing to do with this call, so it does not count as progress.
        let was_busy = self.progress();
        if waiter.spin(POLL_COST) {
            return Ok(());
        }
        let limit = self.unlocked(|| waiter.pause(|| Awaited::Rank(peer), POLL_COST))??;
        limit.filter(|_| !was_busy).map_or(Ok(()), |limit| self.sleep(limit))
    }
}
