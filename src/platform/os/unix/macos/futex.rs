//! Sleeping and waking across processes, with `os_sync_wait_on_address`, which needs macOS 14.4.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// A word to sleep on, in memory that several processes share. All zeros are a valid one.
#[repr(C)]
pub(crate) struct Futex {
    pub word: AtomicU32,
}

impl Futex {
    /// Sleeps while the word holds `expected`, for at most `limit`. May return early for any reason.
    pub fn wait(&self, expected: u32, limit: Duration) {
        let (word, nanos) = (self.word.as_ptr().cast(), (limit.as_nanos() as u64).max(1));
        let (flags, clock) = (libc::OS_SYNC_WAIT_ON_ADDRESS_SHARED, libc::OS_CLOCK_MACH_ABSOLUTE_TIME);
        // SAFETY: the call only reads the word, which is aligned and has four bytes.
        unsafe { libc::os_sync_wait_on_address_with_timeout(word, expected.into(), 4, flags, clock, nanos) };
    }

    /// Wakes all sleepers. Call it after changing the word; only Windows needs its `_former` value.
    pub fn wake_all(&self, _former: u32) {
        // SAFETY: the call uses the address only to find the sleepers, and does not access it.
        unsafe {
            libc::os_sync_wake_by_address_all(self.word.as_ptr().cast(), 4, libc::OS_SYNC_WAKE_BY_ADDRESS_SHARED)
        };
    }
}
