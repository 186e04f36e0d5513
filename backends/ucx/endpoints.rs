//! One group's endpoints, and making them.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicPtr, Ordering};

use super::hub::Hub;
use super::net::{Held, Kind, Net};
use crate::backends::sys::ucp::*;
use crate::blocks::Span;
use crate::error::Result;
use crate::group::Group;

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
    /// Set after the greetings, which are too short to fill a link.
    pub is_connected: AtomicBool,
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
            is_connected: AtomicBool::new(false),
        }));
        let (mut held, mut others) =
            (net.hold()?, peers.iter_mut().enumerate().filter(|(peer, _)| *peer != group.rank()));
        others.try_for_each(|(peer, (address, _))| held.create_endpoint(group, peer, address))?;
        held.greet_all(group)?;
        held.endpoints.is_connected.store(true, Ordering::Relaxed);
        drop(held);
        hub.give_back();
        Ok(net)
    }

    #[inline]
    pub fn handle(&self, peer: usize) -> Option<Endpoint> {
        Some(Endpoint(self.handles[peer].load(Ordering::Relaxed))).filter(|endpoint| !endpoint.0.is_null())
    }

    pub fn take(&self, peer: usize) -> Option<Endpoint> {
        self.handle(peer).inspect(|_| self.handles[peer].store(ptr::null_mut(), Ordering::Relaxed))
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
}
