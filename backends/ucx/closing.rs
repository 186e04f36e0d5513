//! Closes a group's endpoints, so that UCX lets go of every buffer.
//!
//! Over TCP, an endpoint must not close while a send waits for room in its socket. UCX goes on watching that socket,
//! and when the peer closes too, it frees the endpoint and then handles the same event on it.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::requester::{LockedRequester, Request};
use crate::backends::sys::ucp::*;
use crate::platform::library;
use crate::types::error::ErrorKind;

/// The longest that a stage of closing waits for peers, or for the hardware. No returned send depends on it.
const CLOSE_WITHIN: Duration = Duration::from_millis(200);
/// After this much silence, no peer is taken to be in the middle of a message to us.
const QUIET: Duration = Duration::from_millis(20);
const MOST_LANES: usize = 64;

impl LockedRequester<'_> {
    /// Cancels the requests that can be cancelled, closes the group's endpoints, and waits for the other requests to
    /// end. Neither UCX nor a network card touches any of this requester's buffers afterwards: UCX ends a request only
    /// once the card has lost access to its buffer, and if one does not end, the worker is destroyed.
    pub(super) fn shut_down(&mut self) {
        self.note_suspect();
        self.cancel_all();
        let has_closed = self.close_all();
        let mut requests: Vec<_> = self.requests.live().map(|(slot, _)| Some(slot)).collect();
        if has_closed && self.drain(&requests) {
            requests.iter_mut().for_each(|request| self.release(request));
            return self.answer_probes();
        }
        let (endpoints, reason) = (self.endpoints, "another group failed in the middle of a message");
        self.state().fail_other_groups(&endpoints.control, reason);
        endpoints.shared.stop(self.state(), || reason.into());
    }

    /// Notes the rank whose silence or loss has failed this group, so that the other groups do not wait for it when
    /// they close.
    fn note_suspect(&mut self) {
        let control = &self.endpoints.control;
        let failure = control.health.own_failure().map(|error| control.export(error));
        let silence = failure.filter(|error| matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerLost));
        let suspects = &mut self.state().suspects;
        if let Some(node) = silence.and_then(|error| error.job_peer()).filter(|node| !suspects.contains(node)) {
            suspects.push(node);
        }
    }

    /// Closes every endpoint. Returns whether all could be closed in time.
    fn close_all(&mut self) -> bool {
        let is_connected = self.endpoints.is_connected.load(Ordering::Relaxed);
        let mut open: Vec<_> = (0..self.endpoints.group_ids.len())
            .map(|peer| (peer, is_connected && self.is_over_tcp(peer), None))
            .collect();
        let requests: Vec<_> = self.requests.live().map(|(slot, _)| Some(slot)).collect();
        let start = Instant::now();
        let mut last_activity = start;
        loop {
            // A step that did something may have put off a flush until the next step, and release 1.22 then resumes it
            // even on an endpoint that it has freed. So the last step before closing has to be an idle one.
            while self.progress() && start.elapsed() < CLOSE_WITHIN {
                last_activity = Instant::now();
            }
            let is_late = start.elapsed() >= CLOSE_WITHIN;
            // A peer that is half way through a message can close only if we take the rest.
            let may_leave = is_late || last_activity.elapsed() >= QUIET || self.have_ended(&requests);
            open.retain_mut(|(peer, is_over_tcp, probe)| {
                let may_close = !*is_over_tcp || (may_leave && self.has_room(*peer, probe));
                if may_close {
                    self.close(*peer);
                }
                !may_close
            });
            if open.is_empty() || is_late || !self.sleep_briefly() {
                return open.is_empty();
            }
        }
    }

    fn close(&mut self, peer: usize) {
        let force = RequestParams {
            op_attr_mask: Bit::REQUEST_FLAGS.0 as u32,
            flags: Bit::CLOSE_FORCE.0 as u32,
            ..Default::default()
        };
        if let Some(endpoint) = self.endpoints.take(peer) {
            // SAFETY: the endpoint is live, and this is its last use.
            let _ = self.track(unsafe { (self.api.close_endpoint)(endpoint, &force) });
        }
    }

    /// Whether no send to `peer` waits for room. UCX completes a send at once only when the last one has left, so it
    /// takes two probes to show that the first has left.
    fn has_room(&mut self, peer: usize, probe: &mut Request) -> bool {
        self.endpoints.status(peer) != Status::OK
            || (self.have_ended(&[*probe])
                && (0..2).all(|_| {
                    *probe = self.send_probe(peer, false);
                    probe.is_none()
                }))
    }

    fn cancel_all(&self) {
        // SAFETY: the worker and the requests are live.
        self.requests.live().for_each(|(_, request)| unsafe { (self.api.cancel)(self.worker, request) });
    }

    fn is_over_tcp(&self, peer: usize) -> bool {
        let Some(endpoint) = self.endpoints.handle(peer).filter(|_| self.endpoints.status(peer) == Status::OK) else {
            return false;
        };
        let mut names = [std::ptr::null(); MOST_LANES];
        let mut found = Padded::new(EndpointAttributes {
            field_mask: Bit::ENDPOINT_TRANSPORTS.0,
            unused: [0; _],
            transports: names.as_mut_ptr(),
            transport_count: MOST_LANES as _,
            transport_size: size_of_val(&names[0]),
        });
        // SAFETY: the endpoint is live, and UCX fills at most that many entries, each with a C string.
        unsafe {
            (self.api.query_endpoint)(endpoint, found.as_ptr()) != Status::OK
                || names.iter().any(|&name| library::text(name) == "tcp")
        }
    }

    fn have_ended(&self, requests: &[Request]) -> bool {
        requests.iter().all(|&request| self.status(request) != Status::IN_PROGRESS)
    }

    /// Sleeps with the worker unlocked. Returns whether the worker is still usable.
    fn sleep_briefly(&mut self) -> bool {
        self.unlocked(|| std::thread::sleep(Duration::from_micros(100))).is_ok()
    }

    /// Drives the worker until `requests` have ended. Returns whether all of them ended in time.
    fn drain(&mut self, requests: &[Request]) -> bool {
        let start = Instant::now();
        while !self.have_ended(requests) {
            if start.elapsed() >= CLOSE_WITHIN || (!self.progress() && !self.sleep_briefly()) {
                return false;
            }
        }
        true
    }
}
