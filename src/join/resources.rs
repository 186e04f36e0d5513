//! Finds out early that a rank is short of something, while it can still tell the others through rank 0.

use crate::error::{OrFail, Result, error};
use crate::os::poll::Waker;
use crate::os::process;

/// For the control thread, its links and the first exchange over them.
pub(super) fn check(ranks: usize) -> Result<()> {
    let links = (ranks - 1).min(2 * ranks.next_power_of_two().ilog2() as usize);
    check_descriptors(1 + links)?;
    process::check_room_for_thread((1 << 20) + ranks * 1024).or_fail("start the control thread")
}

pub(super) fn check_descriptors(count: usize) -> Result<()> {
    let opened = (0..count).map(|_| Waker::new()).collect::<std::io::Result<Vec<_>>>();
    opened.map(drop).map_err(|cause| error!(Backend, "out of file descriptors: {cause}; raise `ulimit -n`"))
}
