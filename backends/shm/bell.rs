use std::sync::atomic::Ordering;
use std::time::Duration;

use crate::platform::os::futex::Futex;

/// Wakes the ranks that sleep on some shared state. It is odd while any might.
///
/// Ringing has no fence, which would stall every call until its stores had reached the other core. So a ring can
/// miss a rank that is going to sleep at that very moment. That costs one sleep, and a rank's first is its shortest.
#[repr(transparent)]
pub(super) struct Bell(Futex);

impl Bell {
    /// To be called after changing the state.
    #[inline]
    pub fn ring(&self) {
        let count = self.0.word.load(Ordering::Relaxed);
        if count % 2 == 1
            && self.0.word.compare_exchange(count, count.wrapping_add(1), Ordering::Release, Ordering::Relaxed).is_ok()
        {
            self.0.wake_all(count);
        }
    }

    pub fn sleep(&self, limit: Duration, is_ready: impl FnOnce() -> bool) {
        let count = self.0.word.fetch_or(1, Ordering::SeqCst) | 1;
        if !is_ready() {
            self.0.wait(count, limit);
        }
    }
}
