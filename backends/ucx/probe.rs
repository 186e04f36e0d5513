//! Probes are empty messages with no group or sender, by which a rank that closes learns the state of a link.

use super::tag::{MessageKind, tag};
use crate::backends::sys::ucp::*;
use crate::comm::blocks::Span;

pub(super) const TAG: u64 = tag(MessageKind::Probe, 0, 0, 0);

/// Receives the probes that have arrived, which answers those whose senders are waiting.
///
/// # Safety
/// The worker must be live, and this thread must have it to itself.
pub(super) unsafe fn answer_all(api: &Ucp, worker: Worker) {
    let (params, mut has_found) = (RequestParams::for_memory(true, Bit::REQUEST_NEVER_IMMEDIATE.0), true);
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
