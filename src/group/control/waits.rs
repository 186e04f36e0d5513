//! What a rank is waiting for in one group. The waiting threads write it with no lock, and any thread reads it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::group::failure::{Awaited, Members, WaitState};

/// A kind of work that waits independently of the others, so that a rank can have one wait on each track at a time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Track {
    Calls,
    /// Posted sends and receives.
    Posted,
    /// The oldest call that a vendor's library has yet to finish.
    Stream,
}

#[derive(Default)]
pub(super) struct Waits {
    /// One word for each track. The lowest bit is set once the wait is long. The bits above it hold 0 when the track is
    /// not waiting, 1 for any rank, 2 for the device, or else the awaited rank plus 3.
    awaited: [AtomicUsize; 3],
    /// For each track, until when its call counts as moving data, as a [stamp](super::monitor::Monitor::stamp).
    flowing_until: [AtomicU64; 3],
}

impl Waits {
    #[inline]
    pub fn set_awaited(&self, track: Track, awaited: Option<Awaited>, is_long: bool) {
        let code =
            |awaited: Awaited| awaited.rank().map_or(1 + usize::from(awaited == Awaited::Device), |rank| rank + 3);
        self.awaited[track as usize].store(2 * awaited.map_or(0, code) + usize::from(is_long), Ordering::Relaxed);
    }

    pub fn set_flowing(&self, track: Track, until: u64) {
        self.flowing_until[track as usize].store(until, Ordering::Relaxed);
    }

    pub fn is_flowing(&self, track: Track, now: u64) -> bool {
        now < self.flowing_until[track as usize].load(Ordering::Relaxed)
    }

    /// Whether any track is in a long wait.
    pub fn has_long_wait(&self) -> bool {
        self.awaited.iter().any(|word| !word.load(Ordering::Relaxed).is_multiple_of(2))
    }

    /// Returns what `track` is waiting for, if it has a wait that is worth reporting.
    pub fn get(&self, track: Track, must_be_long: bool, members: &Members) -> Option<WaitState> {
        let word = self.awaited[track as usize].load(Ordering::Relaxed);
        match (word / 2, track) {
            _ if must_be_long && word.is_multiple_of(2) => None,
            (0, _) | (1 | 2, Track::Posted) => None,
            (1, _) => Some(WaitState::WaitingForAny),
            (2, _) => Some(WaitState::WaitingForDevice),
            (code, Track::Calls | Track::Stream) => members.by_rank.get(code - 3).copied().map(WaitState::WaitingFor),
            (code, Track::Posted) => members.by_rank.get(code - 3).copied().map(WaitState::WaitingForPosted),
        }
    }
}
