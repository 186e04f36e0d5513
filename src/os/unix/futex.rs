//! Sleeping on a word of memory that several processes share.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

/// Sleeps while `word` holds `expected`, for at most `limit`. May return early for any reason.
pub(crate) fn wait(word: &AtomicU32, expected: u32, limit: Duration) {
    let _ = futex::wait(word, Flags::empty(), expected, Some(&Timespec::try_from(limit).unwrap_or_default()));
}

pub(crate) fn wake_all(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}
