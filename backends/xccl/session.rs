//! The vendor's communicator and its calls on the device, which the caller's thread and the watchdog take turns on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::library::Loaded;
use crate::backends::sys::nccl::{Code, Comm};
use crate::call::Call;
use crate::control::Awaited;
use crate::device::{Allocation, Current, Device, Event, StreamHandle};
use crate::error::Result;
use crate::group::{Group, Snapshot};

const EVENTS: usize = 256;
/// The last few events are kept for streams that have none pending.
const RESERVED_EVENTS: usize = 32;

/// A call on the device; or several on one stream, if they came faster than events were free.
pub(super) struct Pending {
    event: Event,
    stream: StreamHandle,
    pub call: Snapshot,
    pub timeout: Duration,
    /// A rank, if there is only one that it may be waiting for.
    pub awaited: Awaited,
}

/// Whoever holds this may be inside the vendor's library, which nobody may be during an abort.
pub(super) struct Session {
    /// Null before it is made and after it is aborted.
    pub comm: Comm,
    /// Whether a call has been captured, and may be replayed without our knowing.
    pub has_graphs: bool,
    /// For the tuner. It is freed after the abort and on that thread, since freeing waits for the device.
    pub spare_byte: Option<Allocation>,
    pub pending: VecDeque<Pending>,
    spare: Vec<Event>,
    /// When the oldest pending call was first seen to be the oldest. Time behind others does not count against it.
    pub oldest_since: Option<Instant>,
    /// Whether the watchdog has found nothing to watch, and looks less often.
    pub is_dozing: bool,
    pub was_used: bool,
}

impl Session {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let spare = (0..EVENTS).map(|_| device.event()).collect::<Result<_>>()?;
        Ok(Self {
            comm: Comm::default(),
            pending: VecDeque::with_capacity(EVENTS),
            spare,
            oldest_since: None,
            has_graphs: false,
            spare_byte: None,
            is_dozing: false,
            was_used: false,
        })
    }

    /// Watches the call that was just enqueued.
    ///
    /// # Safety
    /// The stream must be live.
    #[inline]
    pub unsafe fn track(
        &mut self,
        current: &Current<'_>,
        stream: StreamHandle,
        group: &Group,
        call: &Call<'_, '_>,
    ) -> Result<()> {
        let (snapshot, first) = (group.snapshot(), call.transfers.first().and_then(|first| first.peer));
        let only = first.filter(|_| call.transfers.iter().all(|transfer| transfer.peer == first));
        let awaited = only.filter(|&peer| peer != group.rank()).map_or(Awaited::Device, Awaited::Rank);
        let is_short = self.spare.len() <= RESERVED_EVENTS;
        let entry = match is_short.then(|| self.pending.iter().rposition(|entry| entry.stream == stream)).flatten() {
            Some(position) => {
                let entry = &mut self.pending[position];
                (entry.call, entry.timeout, entry.awaited) =
                    (snapshot, entry.timeout.saturating_add(snapshot.timeout()), awaited);
                position
            }
            None => {
                let event = self.spare.pop().map_or_else(|| self.pending[0].event.device().event(), Ok)?;
                self.pending.push_back(Pending { event, stream, call: snapshot, timeout: snapshot.timeout(), awaited });
                self.pending.len() - 1
            }
        };
        // SAFETY: the caller's promise.
        unsafe { current.record(&self.pending[entry].event, stream) }
    }

    /// Forgets the calls that are done. Returns whether that was all of them.
    pub fn retire(&mut self, current: &Current<'_>) -> Result<bool> {
        while let Some(oldest) = self.pending.front()
            && current.has_passed(&oldest.event)?
        {
            self.spare.extend(self.pending.pop_front().map(|done| done.event));
            self.oldest_since = None;
        }
        Ok(self.pending.is_empty())
    }

    /// Sees through a call that returned `code`. If that fails while the vendor is still working on it, this aborts at
    /// once: the call could otherwise still be launched on buffers that the program has freed.
    #[inline]
    pub fn finish(&mut self, library: &Loaded, code: Code, group: &Group) -> Result<()> {
        // SAFETY: a call that is in progress has a communicator, and holding the session keeps other threads out.
        unsafe { library.finish(self.comm, code, group) }.inspect_err(|error| {
            // With a graph alive the abort may never return, so that is left to the watchdog.
            if code == Code::IN_PROGRESS && !self.has_graphs {
                group.announce(error);
                abort(library, std::mem::take(&mut self.comm), group);
            }
        })
    }
}

/// `comm` must have been taken out of the session.
pub(super) fn abort(library: &Loaded, comm: Comm, group: &Group) {
    if comm != Comm::default() {
        // An aborted kernel feeds its peers garbage, so they have to know of the failure before their streams drain.
        group.await_spread();
        // SAFETY: it has left the session, so no other thread is using it or can.
        unsafe { (library.api.abort)(comm) };
    }
}
