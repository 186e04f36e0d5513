//! The choices that depend on the processor's family, in one table. They change only speed, never a result.
//!
//! Other code reads a field of [`Preferences`], and never asks which processor this is. A choice belongs here only if
//! its gain comes back in every run. To see that, switch it between batches of calls inside one job with `tune=off`:
//! two jobs differ by more than most gains. "Far" means that the ranks' cores share no cache.

use std::sync::atomic::{AtomicU8, Ordering};

#[derive(Clone, Copy, strum::FromRepr)]
#[repr(u8)]
enum Family {
    /// Any x86-64 processor that is not of AMD's design.
    Intel,
    /// AMD's processors before Zen 5.
    EarlierAmd,
    /// AMD's Zen 5 and later.
    Zen5,
    /// Any processor that is not x86-64.
    Other,
}

impl Family {
    /// Costs one load after the first call. A `LazyLock` would cost two.
    #[inline]
    fn current() -> Self {
        static CACHED: AtomicU8 = AtomicU8::new(u8::MAX);
        if !cfg!(target_arch = "x86_64") {
            return Self::Other;
        }
        Self::from_repr(CACHED.load(Ordering::Relaxed)).unwrap_or_else(|| {
            let family = Self::detect();
            CACHED.store(family as u8, Ordering::Relaxed);
            family
        })
    }

    /// Only AMD's designs have SSE4a, and Zen 5 is the first of them with AVX-VNNI.
    #[cold]
    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        return match (is_x86_feature_detected!("sse4a"), is_x86_feature_detected!("avxvnni")) {
            (false, _) => Self::Intel,
            (true, false) => Self::EarlierAmd,
            (true, true) => Self::Zen5,
        };
        #[cfg(not(target_arch = "x86_64"))]
        Self::Other
    }
}

/// The code that makes a copy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CopyRoutine {
    /// The C library's `memcpy`.
    Library,
    /// Our loop of vector loads and stores.
    OwnLoop,
    /// The instruction `rep movsb`.
    RepMovsb,
}

/// What is fastest on one family of processors.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "shm"), expect(dead_code, reason = "only shm reads the fields that concern a peer"))]
pub(crate) struct Preferences {
    /// How to copy `OWN_LOOP_FROM` bytes or more through the cache.
    pub(super) long_copy: CopyRoutine,
    /// Whether a streaming copy prefetches its source.
    pub(super) prefetches_in_streaming_copies: bool,
    /// Whether a fold prefetches further ahead of its reads than the least distance.
    pub(super) prefetches_far_in_folds: bool,
    /// Whether a copy prefetches its target, if a peer has lately read that memory.
    pub(super) prefetches_what_peer_read: bool,
    /// Whether a result that peers need too is folded into this rank's output and then copied to shared memory.
    /// Otherwise it is folded into shared memory and then copied to the output.
    pub(super) folds_locally_first: bool,
    /// Whether `shm` ranks pair buffers above slots, and streaming stores last, in the list of methods for the tuner.
    pub favours_pair_buffers: bool,
}

impl Preferences {
    /// The row for this processor. Once inlined, reading a field is a comparison of the cached family.
    #[inline(always)]
    pub fn current() -> Self {
        const PLAIN: Preferences = Preferences {
            long_copy: CopyRoutine::Library,
            prefetches_in_streaming_copies: false,
            prefetches_far_in_folds: false,
            prefetches_what_peer_read: false,
            folds_locally_first: false,
            favours_pair_buffers: false,
        };
        match Family::current() {
            // On these processors, a core that reads a changed cache line takes it away from the core that wrote it.
            Family::Intel => Self {
                // The C library's `rep movsb` beats our loop.
                long_copy: CopyRoutine::Library,
                // A broadcast of 256 KiB gains 11% on Ice Lake.
                prefetches_what_peer_read: true,
                // Pair buffers gain 10 to 17% on Ice Lake, from 16 KiB.
                favours_pair_buffers: true,
                ..PLAIN
            },
            Family::EarlierAmd => Self {
                // The C library may use `rep movsb`, which on Zen 3 is ten times slower when the target is 1 to 31
                // bytes past the source within a page, as it often is between large buffers.
                long_copy: CopyRoutine::OwnLoop,
                ..PLAIN
            },
            Family::Zen5 => Self {
                // A loop of vector stores takes 1.6 to 3 times as long when far, and a C library may choose one.
                long_copy: CopyRoutine::RepMovsb,
                // Without this, a broadcast of 32 MiB takes 7 to 43% longer. Up to 4 MiB it makes no difference.
                prefetches_in_streaming_copies: true,
                // Without this, a reduction of 256 KiB takes 7 to 30% longer when far, and at most 6% less when near.
                prefetches_far_in_folds: true,
                // Without this, a split all_reduce takes 22 to 62% longer when far.
                folds_locally_first: true,
                ..PLAIN
            },
            Family::Other => PLAIN,
        }
    }
}
