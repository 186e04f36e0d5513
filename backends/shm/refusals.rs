//! The shared record of single-copy reads that the kernel has refused.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The ranks of a host record here that the kernel has refused a read, as it does once a rank has dropped privileges.
#[repr(C)]
pub(super) struct RefusedReads {
    has_any: AtomicU32,
    /// The first round of a collective in which a read was refused, with its bits flipped so that 0 means none.
    first_round: AtomicU64,
}

impl RefusedReads {
    /// Whether any read has been refused. Ranks may see the change at different times, so only a transfer, whose sender
    /// chooses the method alone, can act on it.
    #[inline]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Ordering::Relaxed) != 0
    }

    /// Records a refusal, and returns whether it is the first.
    pub fn record(&self) -> bool {
        self.has_any.swap(1, Ordering::Relaxed) == 0
    }

    /// Records that a read was refused in `round` of a collective. Call this before finishing that round.
    pub fn record_round(&self, round: u64) {
        self.first_round.fetch_max(!round, Ordering::Relaxed);
    }

    /// The first round before `end` in which a read was refused. Every rank gets the same answer, once all have
    /// finished the rounds before `end`.
    #[inline]
    pub fn first_before(&self, end: u64) -> Option<u64> {
        Some(!self.first_round.load(Ordering::Relaxed)).filter(|&round| round < end)
    }
}
