//! The queue of calls that the device has not finished. Its lock is never held during an NCCL or runtime call that can
//! block.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::device::{Current, Device, Event, PreparedRecord, StreamHandle};
use crate::group::context::Snapshot;
use crate::types::error::Result;

/// How many events are created ahead, which is more than the calls that a stream's queue holds. More are made if they
/// are needed.
const EVENTS: usize = 1024;

/// What the watchdog has to know about a call.
#[derive(Clone, Copy)]
pub(super) struct WatchedCall {
    /// The call's position among this rank's device calls, from 1.
    pub number: u64,
    pub call: Snapshot,
    /// The rank that the call waits for, if there is only one.
    pub peer: Option<usize>,
}

struct PendingCall {
    watched: WatchedCall,
    /// The event that is recorded after the call. A call that is being captured has none, and is over once NCCL has
    /// returned.
    event: Option<(Event, StreamHandle)>,
}

#[derive(Default)]
pub(super) struct Pending {
    entries: VecDeque<PendingCall>,
    /// Whether the caller is still enqueueing the last entry, which may block.
    is_enqueueing: bool,
    /// The events that no call is using.
    spare: Vec<Event>,
    /// How many device calls this rank has made.
    pub made: u64,
    /// The latest collective and the latest batch. They describe a call that has finished here, but that the other
    /// ranks have yet to confirm.
    pub last_collective: Option<Snapshot>,
    pub last_batch: Option<Snapshot>,
    pub last_batch_number: u64,
    /// Whether a call has been captured, and may be replayed without our knowing.
    pub has_graphs: bool,
    /// Whether the watchdog has found nothing to watch, and so polls less often.
    pub is_idle: bool,
}

impl Pending {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let spare = (0..EVENTS).map(|_| device.event()).collect::<Result<_>>()?;
        Ok(Self { entries: VecDeque::with_capacity(EVENTS + 1), spare, ..Self::default() })
    }

    /// Adds the next call, which has no `stream` if it is being captured. Returns the event to record after enqueueing
    /// the call, and before [`end_enqueue`](Self::end_enqueue).
    #[inline]
    pub fn begin_enqueue(
        &mut self,
        device: &Arc<Device>,
        stream: Option<StreamHandle>,
        (call, peer): (Snapshot, Option<usize>),
    ) -> Result<Option<PreparedRecord>> {
        self.made += 1;
        let take = |_| self.spare.pop().map_or_else(|| device.event(), Ok);
        let (watched, event) = (WatchedCall { number: self.made, call, peer }, stream.map(take).transpose()?);
        let event = event.zip(stream);
        let recording = event.as_ref().map(|(event, stream)| event.prepare_record(*stream));
        self.entries.push_back(PendingCall { watched, event });
        self.is_enqueueing = true;
        Ok(recording)
    }

    #[inline]
    pub fn end_enqueue(&mut self) {
        self.is_enqueueing = false;
        if self.entries.back().is_some_and(|entry| entry.event.is_none()) {
            self.entries.pop_back();
        }
    }

    #[inline]
    pub fn is_out_of_events(&self) -> bool {
        self.spare.is_empty()
    }

    /// Counts the calls, from the oldest, whose events are complete. A stream runs in order, so a binary search with a
    /// few queries does for many calls.
    fn count_complete(&self, current: &Current<'_>) -> Result<usize> {
        let recorded = self.entries.len() - usize::from(self.is_enqueueing);
        let at = |index: usize| self.entries[index].event.as_ref();
        let mut complete = 0;
        while complete < recorded {
            let stream = at(complete).map(|event| event.1).filter(|stream| !stream.is_per_thread());
            let end =
                (complete + 1..recorded).find(|&index| at(index).map(|event| event.1) != stream).unwrap_or(recorded);
            let mut incomplete = end;
            while complete < incomplete {
                let middle = complete.midpoint(incomplete);
                match at(middle).map(|(event, _)| current.is_complete(event)).transpose()? {
                    Some(true) => complete = middle + 1,
                    _ => incomplete = middle,
                }
            }
            if complete < end {
                break;
            }
        }
        Ok(complete)
    }

    /// Removes the calls whose events are complete, unless `check` then fails. An aborted stream, ours or a peer's,
    /// runs on with garbage, so a complete event proves nothing by itself.
    pub fn retire(&mut self, current: &Current<'_>, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let complete = self.count_complete(current)?;
        check()?;
        self.spare.extend(self.entries.drain(..complete).filter_map(|entry| Some(entry.event?.0)));
        Ok(())
    }

    /// How many calls have finished, counting from the first.
    pub fn finished(&self) -> u64 {
        self.oldest().map_or(self.made, |oldest| oldest.number - 1)
    }

    pub fn oldest(&self) -> Option<WatchedCall> {
        self.entries.front().map(|entry| entry.watched)
    }

    /// Whether a graph capture keeps us from querying the oldest call's event. It is false while the caller is
    /// enqueueing, since the caller may be blocked and then has to be timed.
    pub fn is_masked_by_capture(&self, current: &Current<'_>) -> bool {
        let event = self.entries.front().and_then(|entry| entry.event.as_ref());
        event.is_some_and(|(event, _)| current.is_masked_by_capture(event)) && !self.is_enqueueing
    }
}
