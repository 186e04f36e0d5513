//! Creates a group's endpoints, and completes their connections with a handshake.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use super::delivery;
use super::endpoints::Endpoints;
use super::periodic::PeriodicThread;
use super::requester::{LockedRequester, Requester};
use super::shared_worker::SharedWorker;
use super::tag::MessageKind;
use crate::backends::sys::ucp::*;
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::types::error::Result;

unsafe extern "C" fn note_broken(flag: *mut c_void, _: Endpoint, status: Status) {
    // SAFETY: the argument is the endpoint's entry of `broken`, which is kept until the endpoint has closed.
    unsafe { &*flag.cast::<AtomicI8>() }.store(status.0, Ordering::Relaxed);
}

impl Endpoints {
    /// Connects to every rank, with all of them taking part. UCX pairs two workers' endpoints in the order of their
    /// making, so groups that share a worker cannot leave that until first use.
    pub fn connect(
        shared: Arc<SharedWorker>,
        progress: Arc<PeriodicThread>,
        context: &Context,
        mut peers: Vec<(Vec<u8>, u16)>,
    ) -> Result<Requester> {
        let mut requester = Requester::new(Arc::new(Self {
            _progress: progress,
            shared: Arc::clone(&shared),
            control: Arc::clone(context.control()),
            context: Mutex::new(context.for_posted()),
            has_sent: peers.iter().map(|_| AtomicBool::new(false)).collect(),
            rank: context.rank(),
            group_ids: peers.iter().map(|peer| peer.1).collect(),
            handles: peers.iter().map(|_| AtomicPtr::default()).collect(),
            broken: peers.iter().map(|_| AtomicI8::new(0)).collect(),
            is_connected: AtomicBool::new(false),
        }));
        let (mut locked, mut others) =
            (requester.lock()?, peers.iter_mut().enumerate().filter(|(peer, _)| *peer != context.rank()));
        let created = others.try_for_each(|(peer, (address, _))| locked.create_endpoint(context, peer, address));
        let connected = created.and_then(|()| locked.handshake(context));
        drop(locked);
        // The other ranks have to hear the reason before they see our links close.
        connected.inspect_err(|error| context.announce(error))?;
        // Connecting ends with an exchange that each rank joins only once it has its handshake messages, so closing
        // need not wait for those.
        requester.endpoints.has_sent.iter().for_each(|has_sent| has_sent.store(false, Ordering::Relaxed));
        requester.endpoints.is_connected.store(true, Ordering::Relaxed);
        delivery::deliver_at_exit(&requester.endpoints);
        shared.release();
        Ok(requester)
    }
}

impl LockedRequester<'_> {
    fn create_endpoint(&mut self, context: &Context, peer: usize, address: &mut [u8]) -> Result<()> {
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
            status => return Err(self.link_error(context, peer, status)),
        }
        Ok(())
    }

    fn handshake(&mut self, context: &Context) -> Result<()> {
        let mut waiter = context.waiter();
        // A message in the second round says that its sender's connections are all made.
        for round in 0..2 {
            let mut requests = Vec::new();
            for peer in (0..context.size()).filter(|&peer| peer != context.rank()) {
                // SAFETY: there is no memory to keep valid. Only a send that needs an answer completes a connection.
                unsafe {
                    requests.push((
                        peer,
                        self.send(context, (peer, MessageKind::Handshake, round), (Span::EMPTY, true), round == 0)?,
                    ));
                    requests.push((peer, self.recv((Some(peer), MessageKind::Handshake, round), (Span::EMPTY, true))?));
                }
                if round == 0 {
                    requests.push((peer, self.flush(peer).map_err(|status| self.link_error(context, peer, status))?));
                }
            }
            for (peer, request) in &mut requests {
                while !self.is_done(context, *peer, request)? {
                    self.pause(&mut waiter, *peer)?;
                }
                waiter.progressed();
            }
        }
        Ok(())
    }
}
