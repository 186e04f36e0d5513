//! Sleeping until another rank changes some state in shared memory.

use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::platform::os::futex::Futex;

/// Wakes the ranks that sleep on some shared state. The count is odd while any rank might be asleep.
///
/// `notify` has no fence, which would stall every call until its stores had reached the other core. So it can miss a
/// rank that is going to sleep at that very moment. That costs one sleep, and a rank's first sleep is its shortest.
#[repr(transparent)]
pub(super) struct EventCount(Futex);

impl EventCount {
    /// Wakes any sleepers. Call this after changing the state.
    #[inline]
    pub fn notify(&self) {
        let count = self.0.word.load(Ordering::Relaxed);
        if count % 2 == 1
            && self.0.word.compare_exchange(count, count.wrapping_add(1), Ordering::Release, Ordering::Relaxed).is_ok()
        {
            self.0.wake_all(count);
        }
    }

    /// Sleeps until notified, for at most `limit`, unless `is_ready` finds that the state has already changed.
    pub fn sleep(&self, limit: Duration, is_ready: impl FnOnce() -> bool) {
        let count = self.0.word.fetch_or(1, Ordering::SeqCst) | 1;
        if !is_ready() {
            self.0.wait(count, limit);
        }
    }
}
