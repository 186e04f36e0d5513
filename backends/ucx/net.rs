//! One thread's use of a group's endpoints. It keeps track of every request, so that all can be ended after a failure.

use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::task::Waker;
use std::time::Duration;

use super::endpoints::Endpoints;
use super::hub::{Core, Entered, Hub};
use super::tag::{GROUP_SHIFT, Kind, RANK_SHIFT, tag};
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

/// A place in the list of live requests, or `None` once done.
pub(super) type Request = Option<usize>;

pub(super) struct Requests {
    places: Vec<Outcome>,
    vacant: Vec<usize>,
}

impl Requests {
    pub fn live(&self) -> impl Iterator<Item = (usize, Outcome)> {
        self.places.iter().copied().enumerate().filter(|(_, request)| !request.0.is_null())
    }
}

/// The hub's lock. A net has it only during a call, and gives it up on the same thread.
pub(super) struct Grip(pub MutexGuard<'static, Core>);

// SAFETY: as said above, it never changes threads.
unsafe impl Send for Grip {}

pub(super) struct Net {
    grip: Option<Grip>,
    keeps_grip: bool,
    pub endpoints: Arc<Endpoints>,
    requests: Requests,
    heard: Heard,
}

#[derive(Default)]
struct Heard {
    /// How often the doorbell had rung before this thread last looked at its requests, and how often it has rung it since.
    rings: u64,
    own_rings: u64,
    /// Tries in a row at a long sleep that other threads have spoilt.
    disturbances: u32,
}

impl Net {
    pub fn new(endpoints: Arc<Endpoints>) -> Self {
        let room = 64 + 6 * endpoints.numbers.len();
        Self {
            grip: None,
            keeps_grip: false,
            endpoints,
            requests: Requests { places: Vec::with_capacity(room), vacant: Vec::with_capacity(room) },
            heard: Heard::default(),
        }
    }

    /// For another thread. Shutting either down closes the endpoints of both.
    pub fn twin(&self) -> Self {
        Self::new(Arc::clone(&self.endpoints))
    }

    #[inline(always)]
    pub fn hold(&mut self) -> Result<Held<'_>> {
        let Self { grip, keeps_grip, endpoints, requests, heard } = self;
        let (api, worker, _current) = (&endpoints.hub.api, Worker::default(), endpoints.hub.enter());
        let mut held = Held { api, grip, keeps_grip: *keeps_grip, worker, endpoints, requests, heard, _current };
        held.relock().map(|()| held)
    }

    /// Whether to keep the worker from one hold to the next. Unlocking stalls until a send has reached its peer's core.
    #[inline]
    pub fn keep_grip(&mut self, keeps_grip: bool) {
        self.keeps_grip = keeps_grip;
        self.grip = None;
    }

    pub fn waker(&self) -> Waker {
        Arc::clone(&self.endpoints.hub.doorbell).into()
    }

    /// UCX touches none of this net's buffers after this.
    pub fn shut_down(&mut self) {
        self.hold().map(|mut held| held.shut_down()).unwrap_or(());
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.keep_grip(false);
        self.deliver();
        self.shut_down();
    }
}

/// A net whose thread has the worker to itself. After an error from any of its methods, it may only be dropped.
pub(super) struct Held<'a> {
    pub api: &'a Ucp,
    /// `None` only while it pauses.
    pub grip: &'a mut Option<Grip>,
    keeps_grip: bool,
    pub worker: Worker,
    pub endpoints: &'a Endpoints,
    pub requests: &'a mut Requests,
    heard: &'a mut Heard,
    _current: Entered<'a>,
}

impl Drop for Held<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.keeps_grip {
            *self.grip = None;
        }
    }
}

impl Held<'_> {
    #[inline]
    fn hub(&self) -> &'static Hub {
        // SAFETY: the net keeps its hub alive, and has let go of the lock before it is dropped.
        unsafe { &*Arc::as_ptr(&self.endpoints.hub) }
    }

    #[inline]
    fn relock(&mut self) -> Result<()> {
        let (hub, core) = (self.hub(), self.core());
        if !core.is_usable() {
            // The caller is about to give its buffers back, so the worker has to go first.
            return Err(error!(Backend, "UCX has stopped: {}", hub.stop(core, log::last_fatal)));
        }
        self.worker = core.worker;
        Ok(())
    }

    #[inline]
    pub fn core(&mut self) -> &mut Core {
        let hub = self.hub();
        &mut self.grip.get_or_insert_with(|| Grip(hub.lock())).0
    }

    pub fn has_stopped(&mut self) -> bool {
        self.core().stopped.is_some()
    }

    /// Lets other threads have the worker meanwhile.
    #[inline]
    pub fn unlocked<T>(&mut self, body: impl FnOnce() -> T) -> Result<T> {
        *self.grip = None;
        let value = body();
        self.relock().map(|()| value)
    }

    #[cold]
    pub fn link_error(&mut self, context: &Context, peer: usize, status: Status) -> Error {
        let cause = self.endpoints.hub.describe(status);
        if status == Status::NO_MEMORY {
            return error!(Backend, "UCX cannot reach rank {peer}: {cause}; raise `ulimit -v` or `-l`");
        }
        // A shortage on this rank shows as a broken link too, and is no fault of the peer's.
        if let Err(stopped) = self.relock() {
            return stopped;
        }
        self.unlocked(|| context.blame_link(peer, format_args!("UCX: {cause}"))).unwrap_or_else(|stopped| stopped)
    }

    #[inline]
    pub fn track(&mut self, outcome: Outcome) -> std::result::Result<Request, Status> {
        let Some(request) = outcome.request()? else { return Ok(None) };
        let Requests { places, vacant } = &mut *self.requests;
        let place = vacant.pop().unwrap_or_else(|| {
            places.push(request);
            places.len() - 1
        });
        places[place] = request;
        Ok(Some(place))
    }

    /// With `until_matched`, the request is done only once the receiver has matched the message.
    ///
    /// # Safety
    /// `span` must stay valid until the request is done or the net is shut down.
    #[inline]
    pub unsafe fn send(
        &mut self,
        context: &Context,
        (peer, kind, number): (usize, Kind, u64),
        (span, is_host): (Span, bool),
        until_matched: bool,
    ) -> Result<Request> {
        let Some(endpoint) = self.endpoints.handle(peer) else {
            return Err(context.own_failure().unwrap_or_else(|| error!(Backend, "the UCX endpoints are closed")));
        };
        self.endpoints.has_sent[peer].store(true, Ordering::Relaxed);
        let send = if until_matched { self.api.send_synchronously } else { self.api.send };
        let tag = tag(kind, self.endpoints.numbers[peer], self.endpoints.rank, number);
        // SAFETY: the caller's promise.
        let outcome = unsafe { send(endpoint, span.ptr.cast(), span.len, tag, &RequestParams::for_memory(is_host, 0)) };
        self.track(outcome).map_err(|status| self.link_error(context, peer, status))
    }

    /// Sends a message with no bytes.
    pub fn signal(&mut self, context: &Context, address: (usize, Kind, u64)) -> Result<Request> {
        // SAFETY: there is no memory to keep valid.
        unsafe { self.send(context, address, (Span::EMPTY, true), false) }
    }

    /// With `until_answered`, the request ends once the peer's UCX has taken in this and every earlier message. A link's
    /// failure ends it like success.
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
        (peer, kind, number): (Option<usize>, Kind, u64),
        (span, is_host): (Span, bool),
    ) -> Result<Request> {
        let tag = tag(kind, self.endpoints.numbers[self.endpoints.rank], peer.unwrap_or(0), number);
        let mask = if peer.is_some() { !0 } else { !0 << GROUP_SHIFT };
        // Only a request tells who the sender was, and how long the message.
        let params = RequestParams::for_memory(is_host, Bit::REQUEST_NEVER_IMMEDIATE.0);
        // SAFETY: the caller's promise.
        let outcome = unsafe { (self.api.recv)(self.worker, span.ptr.cast(), span.len, tag, mask, &params) };
        self.track(outcome)
            .map_err(|status| error!(Backend, "UCX cannot receive: {}", self.endpoints.hub.describe(status)))
    }

    #[inline]
    pub fn release(&mut self, request: &mut Request) {
        if let Some(place) = request.take() {
            // SAFETY: the request is live, and this is its last use.
            unsafe { (self.api.free)(std::mem::take(&mut self.requests.places[place])) };
            self.requests.vacant.push(place);
        }
    }

    #[inline]
    pub fn status(&self, request: Request) -> Status {
        // SAFETY: the request is live.
        request.map_or(Status::OK, |place| unsafe { (self.api.test)(self.requests.places[place]) })
    }

    /// Whether a request to or from `peer` is done.
    #[inline]
    pub fn is_done(&mut self, context: &Context, peer: usize, request: &mut Request) -> Result<bool> {
        match self.status(*request) {
            Status::OK => {
                self.release(request);
                Ok(true)
            }
            // A receive belongs to no endpoint, so it does not fail with one.
            Status::IN_PROGRESS => match self.endpoints.status(peer) {
                status if status != Status::OK && !self.progress() => Err(self.link_error(context, peer, status)),
                _ => Ok(false),
            },
            status => Err(self.link_error(context, peer, status)),
        }
    }

    /// The sender and the length of a receive from any rank, once it is done.
    #[inline]
    pub fn arrival(&mut self, request: &mut Request) -> Result<Option<(usize, usize)>> {
        let (Some(place), mut received) = (*request, Received::default()) else { return Ok(None) };
        // SAFETY: the request is a live receive.
        let status = unsafe { (self.api.test_recv)(self.requests.places[place], &mut received) };
        let sender = ((received.sender_tag % (1 << GROUP_SHIFT)) >> RANK_SHIFT) as usize;
        match status {
            Status::IN_PROGRESS => Ok(None),
            Status::OK if sender < self.endpoints.numbers.len() => {
                self.release(request);
                Ok(Some((sender, received.length)))
            }
            status => Err(error!(Backend, "UCX received a malformed message: {}", self.endpoints.hub.describe(status))),
        }
    }

    /// Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and the lock keeps other threads out.
        let was_busy = unsafe { (self.api.progress)(self.worker) != 0 };
        if was_busy {
            self.endpoints.hub.doorbell.ring();
            self.heard.own_rings += 1;
        }
        was_busy
    }

    pub fn sleep(&mut self, limit: Duration) -> Result<()> {
        let hub = &*self.endpoints.hub;
        let heard = hub.doorbell.rings();
        let news = heard - std::mem::replace(&mut self.heard.rings, heard);
        let is_disturbed = news > std::mem::take(&mut self.heard.own_rings) && limit >= Duration::from_millis(1);
        self.heard.disturbances = if is_disturbed { self.heard.disturbances.saturating_add(1) } else { 0 };
        // Otherwise a busy group would keep every thread that waits in another spinning.
        if self.heard.disturbances > 4 {
            return self.unlocked(|| std::thread::sleep(limit / 8));
        }
        if news > 0 {
            return Ok(());
        }
        // SAFETY: the worker is live.
        let status = unsafe { (self.api.arm)(self.worker) };
        let has_events = status != Status::OK || {
            hub.doorbell.lie_down();
            self.unlocked(|| hub.doorbell.sleep(heard, hub.events, limit))?
        };
        // While a send waits for room or for its connection, UCX reports events that lead to nothing.
        if has_events && !self.progress() && hub.doorbell.rings() == heard {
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
