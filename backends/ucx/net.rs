//! A UCX worker with its endpoints. It keeps track of every request, so that all can be ended after a failure.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::{AtomicI8, Ordering};
use std::time::{Duration, Instant};

use super::library;
use crate::backends::sys::ucp::*;
use crate::blocks::Span;
use crate::config::Config;
use crate::control::Awaited;
use crate::error::{Error, Result, error};
use crate::group::{Group, Waiter};
use crate::os::poll::PollSet;
use crate::os::process;

/// From this size up, a message stays with its sender until it is matched. Smaller ones never do.
pub(super) const RENDEZVOUS_FROM: usize = 128 << 10;
/// See [`Waiter::pause`].
pub(super) const POLL_COST: u32 = 1;
/// The longest that closing waits for peers, or for the hardware.
const CLOSE_WITHIN: Duration = Duration::from_millis(200);

const SETTINGS: [(&CStr, &CStr); 2] = [
    (c"RNDV_THRESH", c"131072"),
    // Without this, asking for peer error handling rules out shared memory.
    (c"MM_ERROR_HANDLING", c"y"),
];

/// What a message is for. With its sender's rank and a number, that makes its tag.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Head,
    Body,
    Confirmation,
    Stream,
    Lent,
    LentConfirmation,
    Greeting,
}

const RANK_SHIFT: u32 = 40;

fn tag(kind: Kind, rank: usize, number: u64) -> u64 {
    (kind as u64) << 60 | (rank as u64) << RANK_SHIFT | (number % (1 << RANK_SHIFT))
}

/// A place in the list of live requests, or `None` once done.
pub(super) type Request = Option<usize>;

pub(super) struct Net {
    api: Ucp,
    pub description: String,
    pub moves_cuda: bool,
    pub addresses: Vec<Vec<u8>>,
    rank: usize,
    context: Context,
    worker: Worker,
    events: i32,
    endpoints: Vec<Endpoint>,
    /// What UCX has reported about each endpoint.
    broken: Box<[AtomicI8]>,
    requests: Vec<Outcome>,
    vacant: Vec<usize>,
    poll: PollSet,
    /// UCX binds its CUDA transports to the context that is current, when it starts and when it ends.
    #[cfg(feature = "cuda")]
    device: Option<std::sync::Arc<crate::device::Device>>,
}

unsafe extern "C" fn note_broken(flag: *mut c_void, _: Endpoint, status: Status) {
    // SAFETY: the argument is the endpoint's entry of `broken`, which outlives the worker.
    unsafe { &*flag.cast::<AtomicI8>() }.store(status.0, Ordering::Relaxed);
}

impl Net {
    pub fn open(config: &Config, rank: usize, ranks: usize) -> Result<Self> {
        let (api, description) = library::load(config)?;
        let mut net = Self {
            api,
            description,
            moves_cuda: false,
            addresses: Vec::new(),
            rank,
            context: Context::default(),
            worker: Worker::default(),
            events: -1,
            endpoints: vec![Endpoint::default(); ranks],
            broken: (0..ranks).map(|_| AtomicI8::new(0)).collect(),
            requests: Vec::with_capacity(64 + 6 * ranks),
            vacant: Vec::with_capacity(64 + 6 * ranks),
            poll: PollSet::default(),
            #[cfg(feature = "cuda")]
            device: config.has_device().then(|| crate::device::Device::open(config)).transpose()?,
        };
        net.poll.reserve(1);
        // It starts a thread.
        net.with_device(|net| process::with_signals_blocked(|| net.start())).map(|()| net)
    }

    pub fn with_device<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> T {
        #[cfg(feature = "cuda")]
        let device = self.device.clone();
        #[cfg(feature = "cuda")]
        let _current = device.as_ref().map(|device| device.enter());
        body(self)
    }

    fn start(&mut self) -> Result<()> {
        let api = self.api;
        let check = |net: &Self, status: Status, attempt: &str| match status {
            Status::OK => Ok(()),
            _ => Err(error!(
                Unavailable,
                "{} cannot {attempt}: {}; check the UCX_ variables",
                net.description,
                net.describe(status)
            )),
        };
        let features = Bit::FEATURE_TAG.0 | Bit::FEATURE_WAKEUP.0;
        let mut context = Padded::new(ContextParams { field_mask: Bit::CONTEXT_FEATURES.0, features });
        let mut found =
            Padded::new(ContextAttributes { field_mask: Bit::CONTEXT_MEMORY_TYPES.0, ..Default::default() });
        let mut worker = Padded::new(WorkerParams {
            field_mask: Bit::WORKER_THREAD_MODE.0,
            thread_mode: Choice::ONE_THREAD_AT_A_TIME,
        });
        let mut settings = Settings::default();
        // SAFETY: each call gets live handles and structs whose masks name only fields that are set.
        unsafe {
            check(self, (api.read_settings)(ptr::null(), ptr::null(), &mut settings), "read its settings")?;
            let modify =
                |(name, value): &(&CStr, &CStr)| (api.modify_settings)(settings, name.as_ptr(), value.as_ptr());
            let status = SETTINGS.iter().map(modify).find(|&status| status != Status::OK).unwrap_or_else(|| {
                (api.init)(library::OLDEST[0], library::OLDEST[1], context.as_ptr(), settings, &mut self.context)
            });
            (api.release_settings)(settings);
            check(self, status, "start")?;
            check(self, (api.query_context)(self.context, found.as_ptr()), "list its memory types")?;
            let status = (api.create_worker)(self.context, worker.as_ptr(), &mut self.worker);
            check(self, status, "create a worker")?;
            let status = (api.event_descriptor)(self.worker, &mut self.events);
            check(self, status, "wait for events")?;
        }
        self.moves_cuda = cfg!(feature = "cuda") && found.0.memory_types & 1 << Choice::CUDA_MEMORY.0 != 0;
        Ok(())
    }

    fn describe(&self, status: Status) -> String {
        // SAFETY: it gives a string for any code.
        unsafe { crate::library::text((self.api.describe)(status)) }
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let mut found = Padded::new(WorkerAttributes { field_mask: Bit::WORKER_ADDRESS.0, ..Default::default() });
        // SAFETY: on success the address is as long as it says, and ours to release.
        unsafe {
            let status = (self.api.query_worker)(self.worker, found.as_ptr());
            if status != Status::OK {
                return Err(error!(Unavailable, "UCX has no address: {}", self.describe(status)));
            }
            let address = std::slice::from_raw_parts(found.0.address.0.cast(), found.0.address_length).to_vec();
            (self.api.release_address)(self.worker, found.0.address);
            Ok(address)
        }
    }

    #[cold]
    fn link_error(&self, group: &Group, peer: usize, status: Status) -> Error {
        group.blame_link(peer, format_args!("UCX: {}", self.describe(status)))
    }

    /// Connects to every rank, with all of them taking part. Doing it on first use would be cheaper, but release 1.13
    /// aborts the process if either side of a half-made connection closes, as it would when a rank fails just then.
    pub fn connect_all(&mut self, group: &Group) -> Result<()> {
        let (rank, mut waiter) = (self.rank, group.waiter());
        let peers = (0..group.size()).filter(|&peer| peer != rank);
        peers.clone().try_for_each(|peer| self.create_endpoint(group, peer))?;
        // A greeting in the second round says that its sender's connections are all made.
        for round in 0..2 {
            let mut requests = Vec::new();
            for peer in peers.clone() {
                // SAFETY: there is no memory to keep valid. Only a send that needs an answer completes a connection.
                unsafe {
                    requests.push((
                        peer,
                        self.send(group, (peer, Kind::Greeting, round), (Span::EMPTY, true), round == 0)?,
                    ));
                    requests.push((peer, self.recv((Some(peer), Kind::Greeting, round), (Span::EMPTY, true))?));
                }
            }
            if round == 0
                && let Some(peer) = peers.clone().next()
            {
                // SAFETY: the worker is live.
                let flush = self.track(unsafe { (self.api.flush)(self.worker, &RequestParams::default()) });
                requests.push((peer, flush.map_err(|status| self.link_error(group, peer, status))?));
            }
            for (peer, request) in &mut requests {
                while !self.is_done(group, *peer, request)? {
                    self.pause(&mut waiter, *peer)?;
                }
                waiter.progressed();
            }
        }
        Ok(())
    }

    fn create_endpoint(&mut self, group: &Group, peer: usize) -> Result<()> {
        let mut params = Padded::new(EndpointParams {
            field_mask: Bit::ENDPOINT_ADDRESS.0 | Bit::ENDPOINT_ERROR_MODE.0 | Bit::ENDPOINT_ERROR_HANDLER.0,
            address: WorkerAddress(self.addresses[peer].as_mut_ptr().cast()),
            err_mode: Choice::HANDLE_PEER_ERRORS,
            on_error: note_broken,
            on_error_argument: ptr::from_ref(&self.broken[peer]).cast_mut().cast(),
        });
        // SAFETY: the address came whole from that rank's worker.
        match unsafe { (self.api.create_endpoint)(self.worker, params.as_ptr(), &mut self.endpoints[peer]) } {
            Status::OK => Ok(()),
            status => Err(self.link_error(group, peer, status)),
        }
    }

    #[inline]
    fn track(&mut self, outcome: Outcome) -> std::result::Result<Request, Status> {
        match outcome.0.addr() as isize {
            0 => Ok(None),
            code if (Status::LAST.0.into()..0).contains(&code) => Err(Status(code as i8)),
            _ => {
                let place = self.vacant.pop().unwrap_or_else(|| {
                    self.requests.push(outcome);
                    self.requests.len() - 1
                });
                self.requests[place] = outcome;
                Ok(Some(place))
            }
        }
    }

    #[inline]
    fn params(is_host: bool, more: u64) -> RequestParams {
        let memory_type = if is_host { Choice::HOST_MEMORY } else { Choice::CUDA_MEMORY };
        RequestParams { op_attr_mask: (Bit::REQUEST_MEMORY_TYPE.0 | more) as u32, memory_type, ..Default::default() }
    }

    /// With `until_matched`, the request is done only once the receiver has matched the message.
    ///
    /// # Safety
    /// `span` must stay valid until the request is done or the net is shut down.
    #[inline]
    pub unsafe fn send(
        &mut self,
        group: &Group,
        (peer, kind, number): (usize, Kind, u64),
        (span, is_host): (Span, bool),
        until_matched: bool,
    ) -> Result<Request> {
        let send = if until_matched { self.api.send_synchronously } else { self.api.send };
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            send(
                self.endpoints[peer],
                span.ptr.cast(),
                span.len,
                tag(kind, self.rank, number),
                &Self::params(is_host, 0),
            )
        };
        self.track(outcome).map_err(|status| self.link_error(group, peer, status))
    }

    /// Sends a message with no bytes.
    pub fn signal(&mut self, group: &Group, address: (usize, Kind, u64)) -> Result<Request> {
        // SAFETY: there is no memory to keep valid.
        unsafe { self.send(group, address, (Span::EMPTY, true), false) }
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
        let mask = if peer.is_some() { !0 } else { 0xf << 60 };
        // Only a request tells who the sender was, and how long the message.
        let params = Self::params(is_host, Bit::REQUEST_NEVER_IMMEDIATE.0);
        // SAFETY: the caller's promise.
        let outcome = unsafe {
            (self.api.recv)(self.worker, span.ptr.cast(), span.len, tag(kind, peer.unwrap_or(0), number), mask, &params)
        };
        self.track(outcome).map_err(|status| error!(Backend, "UCX cannot receive: {}", self.describe(status)))
    }

    #[inline]
    fn release(&mut self, request: &mut Request) {
        if let Some(place) = request.take() {
            // SAFETY: the request is live, and this is its last use.
            unsafe { (self.api.free)(std::mem::take(&mut self.requests[place])) };
            self.vacant.push(place);
        }
    }

    /// Whether a request to or from `peer` is done.
    #[inline]
    pub fn is_done(&mut self, group: &Group, peer: usize, request: &mut Request) -> Result<bool> {
        // SAFETY: the request is live.
        match request.map_or(Status::OK, |place| unsafe { (self.api.test)(self.requests[place]) }) {
            Status::OK => {
                self.release(request);
                Ok(true)
            }
            // A receive belongs to no endpoint, so it does not fail with one.
            Status::IN_PROGRESS => match Status(self.broken[peer].load(Ordering::Relaxed)) {
                status if status != Status::OK && !self.progress() => Err(self.link_error(group, peer, status)),
                _ => Ok(false),
            },
            status => Err(self.link_error(group, peer, status)),
        }
    }

    /// The sender and the length of a receive from any rank, once it is done.
    #[inline]
    pub fn arrival(&mut self, request: &mut Request) -> Result<Option<(usize, usize)>> {
        let (Some(place), mut received) = (*request, Received::default()) else { return Ok(None) };
        // SAFETY: the request is a live receive.
        let status = unsafe { (self.api.test_recv)(self.requests[place], &mut received) };
        let sender = (received.sender_tag >> RANK_SHIFT) as usize % (1 << 20);
        match status {
            Status::IN_PROGRESS => Ok(None),
            Status::OK if sender < self.endpoints.len() => {
                self.release(request);
                Ok(Some((sender, received.length)))
            }
            status => Err(error!(Backend, "UCX received a malformed message: {}", self.describe(status))),
        }
    }

    /// Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and `&mut self` keeps other threads out.
        unsafe { (self.api.progress)(self.worker) != 0 }
    }

    pub fn sleep(&mut self, limit: Duration) {
        // SAFETY: as above.
        if unsafe { (self.api.arm)(self.worker) } == Status::OK {
            self.poll.clear();
            // SAFETY: the descriptor is open for as long as the worker lives.
            let position = self.poll.add(&unsafe { std::os::fd::BorrowedFd::borrow_raw(self.events) }, true, false);
            self.poll.wait(Some(limit));
            if !self.poll.is_ready(position) {
                return;
            }
        }
        // While a send waits for room or for its connection, UCX reports events that lead to nothing.
        if !self.progress() {
            std::thread::sleep(limit.min(Duration::from_millis(2)));
        }
    }

    /// One step of waiting for `peer`.
    #[inline]
    pub fn pause(&mut self, waiter: &mut Waiter<'_>, peer: usize) -> Result<()> {
        // What UCX did may have nothing to do with this call, so it does not count as progress.
        let was_busy = self.progress();
        if let Some(limit) = waiter.pause(|| Awaited::Rank(peer), POLL_COST)?.filter(|_| !was_busy) {
            self.sleep(limit);
        }
        Ok(())
    }

    /// Returns whether all of them ended in time.
    fn drain(&mut self, mut requests: Vec<Request>) -> bool {
        let start = Instant::now();
        // SAFETY: the requests are live.
        let is_pending =
            |net: &Self, place: usize| unsafe { (net.api.test)(net.requests[place]) } == Status::IN_PROGRESS;
        while requests.iter().flatten().any(|&place| is_pending(self, place)) && start.elapsed() < CLOSE_WITHIN {
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
        let is_drained = !requests.iter().flatten().any(|&place| is_pending(self, place));
        requests.iter_mut().for_each(|request| self.release(request));
        is_drained
    }

    /// Cancels what can be, closes the endpoints under the rest, and drains. UCX touches no buffer after this.
    pub fn shut_down(&mut self) {
        if self.worker != Worker::default() {
            self.with_device(Self::end_worker);
        }
    }

    fn end_worker(&mut self) {
        let live = |net: &Self| {
            (0..net.requests.len()).filter(|&place| !net.requests[place].0.is_null()).map(Some).collect::<Vec<_>>()
        };
        let force = RequestParams {
            op_attr_mask: Bit::REQUEST_FLAGS.0 as u32,
            flags: Bit::CLOSE_FORCE.0 as u32,
            ..Default::default()
        };
        // SAFETY: all handles are live, and none is used again after it is closed or destroyed.
        unsafe {
            live(self).into_iter().flatten().for_each(|place| (self.api.cancel)(self.worker, self.requests[place]));
            for endpoint in std::mem::take(&mut self.endpoints).into_iter().filter(|endpoint| !endpoint.0.is_null()) {
                let _ = self.track((self.api.close_endpoint)(endpoint, &force));
            }
            if self.drain(live(self)) {
                (self.api.destroy_worker)(self.worker);
            } else {
                // Destroying it now could abort the process. With its endpoints closed and nobody driving it, it is inert.
                tracing::warn!("a UCX request did not end, so its worker is leaked");
                self.context = Context::default();
                std::mem::forget(std::mem::take(&mut self.broken));
            }
            self.worker = Worker::default();
        }
    }

    fn close(&mut self) {
        // SAFETY: each handle is live if it is not null.
        unsafe {
            if self.worker != Worker::default() {
                // A send that has returned may still be in a queue of ours.
                let flush = self.track((self.api.flush)(self.worker, &RequestParams::default()));
                self.drain(flush.into_iter().collect());
                self.shut_down();
            }
            if self.context != Context::default() {
                (self.api.cleanup)(self.context);
            }
        }
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.with_device(Self::close);
    }
}
