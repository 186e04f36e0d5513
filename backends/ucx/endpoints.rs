//! One group's endpoints: making them, and closing them so that UCX lets go of every buffer.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use super::hub::Hub;
use super::net::{Held, Kind, Net, Request};
use crate::backends::sys::ucp::*;
use crate::blocks::Span;
use crate::error::Result;
use crate::group::Group;

/// The longest that closing waits for peers, or for the hardware.
const CLOSE_WITHIN: Duration = Duration::from_millis(200);

/// Read and written only under the hub's lock.
pub(super) struct Endpoints {
    pub hub: Arc<Hub>,
    pub rank: usize,
    /// This group's number on each rank's hub.
    pub numbers: Vec<u16>,
    /// Null once closed.
    handles: Vec<AtomicPtr<c_void>>,
    /// What UCX has reported about each.
    broken: Box<[AtomicI8]>,
}

unsafe extern "C" fn note_broken(flag: *mut c_void, _: Endpoint, status: Status) {
    // SAFETY: the argument is the endpoint's entry of `broken`, which is kept until the endpoint has closed.
    unsafe { &*flag.cast::<AtomicI8>() }.store(status.0, Ordering::Relaxed);
}

impl Endpoints {
    /// Connects to every rank, with all of them taking part. Doing it on first use would be cheaper, but release 1.13
    /// aborts the process if either side of a half-made connection closes, as it would when a rank fails just then.
    pub fn connect(hub: Arc<Hub>, group: &Group, mut peers: Vec<(Vec<u8>, u16)>) -> Result<Net> {
        let mut net = Net::new(Arc::new(Self {
            hub: Arc::clone(&hub),
            rank: group.rank(),
            numbers: peers.iter().map(|peer| peer.1).collect(),
            handles: peers.iter().map(|_| AtomicPtr::default()).collect(),
            broken: peers.iter().map(|_| AtomicI8::new(0)).collect(),
        }));
        let (mut held, mut others) =
            (net.hold()?, peers.iter_mut().enumerate().filter(|(peer, _)| *peer != group.rank()));
        others.try_for_each(|(peer, (address, _))| held.create_endpoint(group, peer, address))?;
        held.greet_all(group)?;
        drop(held);
        hub.give_back();
        Ok(net)
    }

    #[inline]
    pub fn handle(&self, peer: usize) -> Option<Endpoint> {
        Some(Endpoint(self.handles[peer].load(Ordering::Relaxed))).filter(|endpoint| !endpoint.0.is_null())
    }

    #[inline]
    pub fn status(&self, peer: usize) -> Status {
        Status(self.broken[peer].load(Ordering::Relaxed))
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        // UCX may still have their addresses.
        if self.hub.lock().is_stuck {
            std::mem::forget(std::mem::take(&mut self.broken));
        }
    }
}

impl Held<'_> {
    fn create_endpoint(&mut self, group: &Group, peer: usize, address: &mut [u8]) -> Result<()> {
        let mut params = Padded::new(EndpointParams {
            field_mask: Bit::ENDPOINT_ADDRESS.0 | Bit::ENDPOINT_ERROR_MODE.0 | Bit::ENDPOINT_ERROR_HANDLER.0,
            address: WorkerAddress(address.as_mut_ptr().cast()),
            err_mode: Choice::HANDLE_PEER_ERRORS,
            on_error: note_broken,
            on_error_argument: ptr::from_ref(&self.endpoints.broken[peer]).cast_mut().cast(),
        });
        let mut endpoint = Endpoint::default();
        // SAFETY: the address came whole from that rank's worker.
        match unsafe { (self.api.create_endpoint)(self.worker, params.as_ptr(), &mut endpoint) } {
            Status::OK => self.endpoints.handles[peer].store(endpoint.0, Ordering::Relaxed),
            status => return Err(self.link_error(group, peer, status)),
        }
        Ok(())
    }

    fn greet_all(&mut self, group: &Group) -> Result<()> {
        let mut waiter = group.waiter();
        // A greeting in the second round says that its sender's connections are all made.
        for round in 0..2 {
            let mut requests = Vec::new();
            for peer in (0..group.size()).filter(|&peer| peer != group.rank()) {
                // SAFETY: there is no memory to keep valid. Only a send that needs an answer completes a connection.
                unsafe {
                    requests.push((
                        peer,
                        self.send(group, (peer, Kind::Greeting, round), (Span::EMPTY, true), round == 0)?,
                    ));
                    requests.push((peer, self.recv((Some(peer), Kind::Greeting, round), (Span::EMPTY, true))?));
                }
                if round == 0 {
                    requests.push((peer, self.flush(peer).map_err(|status| self.link_error(group, peer, status))?));
                }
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

    fn flush(&mut self, peer: usize) -> std::result::Result<Request, Status> {
        let Some(endpoint) = self.endpoints.handle(peer) else { return Ok(None) };
        // SAFETY: the endpoint is live.
        self.track(unsafe { (self.api.flush)(endpoint, &RequestParams::default()) })
    }

    /// Returns whether all of them ended in time.
    fn drain(&mut self, requests: &[Request]) -> bool {
        let start = Instant::now();
        while requests.iter().any(|&request| self.status(request) == Status::IN_PROGRESS) {
            if start.elapsed() >= CLOSE_WITHIN
                || (!self.progress() && self.unlocked(|| std::thread::sleep(Duration::from_micros(100))).is_err())
            {
                return false;
            }
        }
        true
    }

    /// A send that has returned may still be in a queue of ours.
    pub(super) fn flush_all(&mut self) {
        let requests: Vec<_> = (0..self.endpoints.handles.len()).filter_map(|peer| self.flush(peer).ok()).collect();
        self.drain(&requests);
    }

    /// Cancels what can be, closes the group's endpoints under the rest, and drains. UCX touches none of this net's
    /// buffers after this.
    pub(super) fn shut_down(&mut self) {
        if self.is_stuck() {
            return;
        }
        let force = RequestParams {
            op_attr_mask: Bit::REQUEST_FLAGS.0 as u32,
            flags: Bit::CLOSE_FORCE.0 as u32,
            ..Default::default()
        };
        // SAFETY: the worker and the requests are live.
        self.requests.live().for_each(|(_, request)| unsafe { (self.api.cancel)(self.worker, request) });
        // A step that did something may have put off a flush until the next step, and release 1.22 then resumes it even
        // on an endpoint that it has freed. So the last step before closing has to be an idle one.
        let start = Instant::now();
        while self.progress() && start.elapsed() < CLOSE_WITHIN {}
        // SAFETY: all handles are live, and no endpoint is used again after it is closed.
        unsafe {
            for (peer, handle) in self.endpoints.handles.iter().enumerate() {
                if let Some(endpoint) = self.endpoints.handle(peer) {
                    handle.store(ptr::null_mut(), Ordering::Relaxed);
                    let _ = self.track((self.api.close_endpoint)(endpoint, &force));
                }
            }
        }
        let mut requests: Vec<_> = self.requests.live().map(|(place, _)| Some(place)).collect();
        if self.drain(&requests) {
            return requests.iter_mut().for_each(|request| self.release(request));
        }
        tracing::warn!("a UCX request did not end, so its worker is given up");
        self.grip.iter_mut().for_each(|grip| grip.0.is_stuck = true);
    }
}
