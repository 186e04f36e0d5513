//! A failed call returns its buffers to the program while peers may still be reading them. So the rank first sets a
//! flag, and a reader checks the flag after reading, before it trusts the data.

use std::sync::atomic::{Ordering, fence};

use super::map::Map;
use crate::group::context::Context;
use crate::types::error::Result;

/// To be called after reading from the buffers of `peers`. Makes sure that they were still in the call.
pub(super) fn confirm(map: &Map, context: &Context, mut peers: impl Iterator<Item = usize>) -> Result<()> {
    fence(Ordering::SeqCst);
    let gone = peers.find(|&peer| map.of(peer).withdrawn.0.load(Ordering::Relaxed) != 0);
    gone.map_or(Ok(()), |peer| Err(context.blame_link(peer, "it gave up the call")))
}

/// To be called before a failed call returns its buffers to the program.
#[cold]
pub(super) fn withdraw(map: &Map, rank: usize) {
    map.of(rank).withdrawn.0.store(1, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}
