//! The calls that the device has not finished. Its lock is never held over a vendor's call that can block.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::device::{Current, Device, Event, Recording, StreamHandle};
use crate::group::context::Snapshot;
use crate::types::error::Result;

/// More than a stream's queue holds of calls. More are made if they are needed.
const EVENTS: usize = 1024;

/// What the watchdog has to know of a call.
#[derive(Clone, Copy)]
pub(super) struct Watched {
    /// Counts this rank's device calls, from 1.
    pub number: u64,
    pub call: Snapshot,
    /// The rank that it waits for, if there is only one.
    pub peer: Option<usize>,
}

struct Entry {
    watched: Watched,
    /// A call that is being captured has none, and is over once the vendor has returned.
    event: Option<(Event, StreamHandle)>,
}

#[derive(Default)]
pub(super) struct Pending {
    entries: VecDeque<Entry>,
    /// Whether the caller is still enqueueing the last, which may block.
    is_open: bool,
    spare: Vec<Event>,
    pub made: u64,
    /// For when a call has finished here, and the other ranks have yet to confirm it.
    pub last_collective: Option<Snapshot>,
    pub last_batch: Option<Snapshot>,
    pub last_batch_number: u64,
    /// Whether a call has been captured, and may be replayed without our knowing.
    pub has_graphs: bool,
    /// Whether the watchdog has found nothing to watch, and looks less often.
    pub is_idle: bool,
}

impl Pending {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        let spare = (0..EVENTS).map(|_| device.event()).collect::<Result<_>>()?;
        Ok(Self { entries: VecDeque::with_capacity(EVENTS + 1), spare, ..Self::default() })
    }

    /// Starts to watch the next call. Returns the recording to make after it, and before [`close`](Self::close).
    #[inline]
    pub fn open(
        &mut self,
        device: &Arc<Device>,
        stream: Option<StreamHandle>,
        (call, peer): (Snapshot, Option<usize>),
    ) -> Result<Option<Recording>> {
        self.made += 1;
        let take = |_| self.spare.pop().map_or_else(|| device.event(), Ok);
        let (watched, event) = (Watched { number: self.made, call, peer }, stream.map(take).transpose()?);
        let event = event.zip(stream);
        let recording = event.as_ref().map(|(event, stream)| event.recording_on(*stream));
        self.entries.push_back(Entry { watched, event });
        self.is_open = true;
        Ok(recording)
    }

    #[inline]
    pub fn close(&mut self) {
        self.is_open = false;
        if self.entries.back().is_some_and(|entry| entry.event.is_none()) {
            self.entries.pop_back();
        }
    }

    #[inline]
    pub fn is_out_of_events(&self) -> bool {
        self.spare.is_empty()
    }

    /// How many calls from the oldest the device has passed. A stream runs in order, so a few queries do for many calls.
    fn count_passed(&self, current: &Current<'_>) -> Result<usize> {
        let recorded = self.entries.len() - usize::from(self.is_open);
        let at = |index: usize| self.entries[index].event.as_ref();
        let mut passed = 0;
        while passed < recorded {
            let stream = at(passed).map(|event| event.1).filter(|stream| !stream.is_per_thread());
            let end =
                (passed + 1..recorded).find(|&index| at(index).map(|event| event.1) != stream).unwrap_or(recorded);
            let mut unpassed = end;
            while passed < unpassed {
                let middle = passed.midpoint(unpassed);
                match at(middle).map(|(event, _)| current.has_passed(event)).transpose()? {
                    Some(true) => passed = middle + 1,
                    _ => unpassed = middle,
                }
            }
            if passed < end {
                break;
            }
        }
        Ok(passed)
    }

    /// Forgets the calls that the device has passed, unless `check` then fails. An aborted stream, ours or a peer's, runs
    /// on with garbage, so having passed proves nothing by itself.
    pub fn retire(&mut self, current: &Current<'_>, check: impl FnOnce() -> Result<()>) -> Result<()> {
        let passed = self.count_passed(current)?;
        check()?;
        self.spare.extend(self.entries.drain(..passed).filter_map(|entry| Some(entry.event?.0)));
        Ok(())
    }

    /// How many calls have finished, counting from the first.
    pub fn finished(&self) -> u64 {
        self.oldest().map_or(self.made, |oldest| oldest.number - 1)
    }

    pub fn oldest(&self) -> Option<Watched> {
        self.entries.front().map(|entry| entry.watched)
    }

    /// Whether a capture keeps us from asking if the oldest call has finished, while the caller is not blocked.
    pub fn is_hidden(&self, current: &Current<'_>) -> bool {
        let event = self.entries.front().and_then(|entry| entry.event.as_ref());
        event.is_some_and(|(event, _)| current.is_hidden(event)) && !self.is_open
    }
}
