//! A failed call returns its buffers to the program while peers may still be reading them. So the rank first sets a
//! flag, and a reader checks the flag after reading, before it trusts the data.

use std::sync::atomic::{Ordering, fence};

use super::map::Map;
use crate::group::context::Context;
use crate::types::error::Result;

/// Fails if any of `peers` has abandoned its call. Call this after reading from their buffers.
pub(super) fn check_peers(map: &Map, context: &Context, mut peers: impl Iterator<Item = usize>) -> Result<()> {
    fence(Ordering::SeqCst);
    let gone = peers.find(|&peer| map.of(peer).abandoned.0.load(Ordering::Relaxed) != 0);
    gone.map_or(Ok(()), |peer| Err(context.blame_link(peer, "it gave up the call")))
}

/// Marks `rank` as having abandoned its call. Call this before a failed call returns its buffers to the program.
#[cold]
pub(super) fn mark(map: &Map, rank: usize) {
    map.of(rank).abandoned.0.store(1, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}
