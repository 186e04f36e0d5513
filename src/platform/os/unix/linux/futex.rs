//! Sleeping and waking across processes, with Linux's futex.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// A word to sleep on, in memory that several processes share. All zeros are a valid one.
#[repr(C)]
pub(crate) struct Futex {
    pub word: AtomicU32,
}

impl Futex {
    /// Sleeps while the word holds `expected`, for at most `limit`. May return early for any reason.
    pub fn wait(&self, expected: u32, limit: Duration) {
        let _ = futex::wait(&self.word, Flags::empty(), expected, Some(&Timespec::try_from(limit).unwrap_or_default()));
    }

    /// Wakes all sleepers. Call it after changing the word; only Windows needs its `_former` value.
    pub fn wake_all(&self, _former: u32) {
        let _ = futex::wake(&self.word, Flags::empty(), i32::MAX as u32);
    }
}
