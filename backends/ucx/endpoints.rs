//! One group's endpoints.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use super::periodic::PeriodicThread;
use super::shared_worker::SharedWorker;
use crate::backends::sys::ucp::*;
use crate::group::context::Context;
use crate::group::control::Control;

/// A group's endpoint to each peer. The atomic fields are read and written only under the shared worker's lock.
pub(super) struct Endpoints {
    /// Keeps the worker's progress thread running for as long as the group is open.
    pub _progress: Arc<PeriodicThread>,
    pub shared: Arc<SharedWorker>,
    pub control: Arc<Control>,
    /// The context for waiting while the group closes. It is locked before the shared worker, never under its lock.
    pub context: Mutex<Context>,
    pub rank: usize,
    /// This group's id on each rank's worker.
    pub group_ids: Vec<u16>,
    /// The endpoint to each peer, which is null once it is closed.
    pub handles: Vec<AtomicPtr<c_void>>,
    /// The status that UCX's error handler has reported for each endpoint.
    pub broken: Box<[AtomicI8]>,
    /// Whether each peer has been sent anything that it is not known to have.
    pub has_sent: Vec<AtomicBool>,
    /// Set after the handshake. Until then no link can be full, since the handshake's messages are too short.
    pub is_connected: AtomicBool,
}

impl Endpoints {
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
