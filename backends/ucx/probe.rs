//! Probes are empty messages with no group or sender, by which a rank that closes learns the state of a link.

use super::net::{Held, Kind, Request, tag};
use crate::backends::sys::ucp::*;
use crate::comm::blocks::Span;

const TAG: u64 = tag(Kind::Probe, 0, 0, 0);

impl Held<'_> {
    /// With `until_answered`, the request ends once the peer's UCX has taken in this and every earlier message. A link's
    /// failure ends it like success.
    pub fn send_probe(&mut self, peer: usize, until_answered: bool) -> Request {
        let (endpoint, params) = (self.endpoints.handle(peer)?, Self::params(true, 0));
        let send = if until_answered { self.api.send_synchronously } else { self.api.send };
        // SAFETY: the endpoint is live, and there is no memory to keep valid.
        self.track(unsafe { send(endpoint, Span::EMPTY.ptr.cast(), 0, TAG, &params) }).ok()?
    }

    pub fn answer_probes(&mut self) {
        // SAFETY: this thread holds the worker.
        unsafe { answer_all(self.api, self.worker) }
    }
}

/// Receives the probes that have arrived, which answers those whose senders are waiting.
///
/// # Safety
/// The worker must be live, and this thread must have it to itself.
pub(super) unsafe fn answer_all(api: &Ucp, worker: Worker) {
    let (params, mut has_found) = (Held::params(true, Bit::REQUEST_NEVER_IMMEDIATE.0), true);
    while has_found {
        // SAFETY: the caller's promise. There is no memory to keep valid, and the request has ended when it is freed.
        unsafe {
            let request = (api.recv)(worker, Span::EMPTY.ptr.cast(), 0, TAG, !0, &params);
            let Ok(Some(request)) = request.request() else { return };
            has_found = (api.test)(request) != Status::IN_PROGRESS;
            (api.cancel)(worker, request);
            (api.free)(request);
        }
    }
}
