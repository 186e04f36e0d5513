//! The latest collectives of a rank. The calling thread writes them with no lock, and the control thread reads them.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::types::error::{Error, error};
use crate::types::signature::Signature;

const LENGTH: usize = 64;

pub(crate) struct History([[AtomicU64; 3]; LENGTH]);

impl Default for History {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Default::default()))
    }
}

impl History {
    /// Adds a collective. The first word holds the sequence number, so it doubles as the entry's version, and is zero
    /// while the entry is being written.
    #[inline]
    pub fn record(&self, call: Signature) {
        let entry = &self.0[call.sequence() as usize % LENGTH];
        entry[0].store(0, Ordering::Relaxed);
        fence(Ordering::Release);
        entry[1].store(call.0[1], Ordering::Relaxed);
        entry[2].store(call.0[2], Ordering::Relaxed);
        entry[0].store(call.0[0], Ordering::Release);
    }

    /// Returns the collectives that are still remembered, oldest first.
    pub fn recent(&self) -> Vec<Signature> {
        let read = |entry: &[AtomicU64; 3]| {
            let words = [0, 1, 2].map(|word| entry[word].load(Ordering::Acquire));
            (words[0] != 0 && words[0] == entry[0].load(Ordering::Relaxed)).then_some(Signature(words))
        };
        let mut calls: Vec<_> = self.0.iter().filter_map(read).collect();
        calls.sort_by_key(|call| call.sequence());
        calls
    }

    /// Returns the error for the first collective on which this rank and `peer` differ, if both still remember one.
    pub fn compare(&self, rank: usize, peer: usize, theirs: &[Signature]) -> Option<Error> {
        self.recent().into_iter().find_map(|ours| {
            let &theirs = theirs.iter().find(|theirs| theirs.sequence() == ours.sequence())?;
            (ours != theirs).then(|| mismatch(rank, ours, peer, theirs))
        })
    }
}

/// The error for two ranks whose signatures of the same collective differ.
pub(crate) fn mismatch(rank: usize, ours: Signature, peer: usize, theirs: Signature) -> Error {
    if ours.same_arguments(theirs) {
        return error!(Mismatch by peer, "rank {rank} and rank {peer} disagreed on a collective before {ours}");
    }
    error!(Mismatch by peer, "ranks disagree: rank {rank} made {ours}, but rank {peer} made {theirs}")
}
