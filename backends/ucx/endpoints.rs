//! One group's endpoints.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use super::hub::Hub;
use super::periodic::PeriodicThread;
use crate::backends::sys::ucp::*;
use crate::group::context::Context;
use crate::group::control::Control;

/// Read and written only under the hub's lock.
pub(super) struct Endpoints {
    pub _progress: Arc<PeriodicThread>,
    pub hub: Arc<Hub>,
    pub control: Arc<Control>,
    /// For waiting while the group closes. It is locked before the hub, not under it.
    pub context: Mutex<Context>,
    pub rank: usize,
    /// This group's number on each rank's hub.
    pub numbers: Vec<u16>,
    /// Null once closed.
    pub handles: Vec<AtomicPtr<c_void>>,
    /// What UCX has reported about each.
    pub broken: Box<[AtomicI8]>,
    /// Whether each peer has been sent anything that it is not known to have.
    pub has_sent: Vec<AtomicBool>,
    /// Set after the greetings, which are too short to fill a link.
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
