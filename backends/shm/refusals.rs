//! The shared record of reads that the kernel has refused.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// Where the ranks of a host note that the kernel has refused a read, as it does once one has dropped privileges.
#[repr(C)]
pub(super) struct Denials {
    has_any: AtomicU32,
    /// The first round of a collective that had one, with its bits flipped, so that 0 means none.
    first_round: AtomicU64,
}

impl Denials {
    /// Ranks may see this at different times, so only a transfer can go by it.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed) != 0
    }

    /// Records a refusal, and returns whether it is the first.
    pub fn note(&self) -> bool {
        self.has_any.swap(1, Ordering::Relaxed) == 0
    }

    /// To be called before finishing that round.
    pub fn note_round(&self, round: u64) {
        self.first_round.fetch_max(!round, Ordering::Relaxed);
    }

    /// The first of the rounds before `end` that had one. It is the same on all ranks once all have finished those.
    #[inline]
    pub fn first_before(&self, end: u64) -> Option<u64> {
        Some(!self.first_round.load(Ordering::Relaxed)).filter(|&round| round < end)
    }
}
