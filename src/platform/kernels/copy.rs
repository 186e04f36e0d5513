use super::isa::{self, Isa, LINE, Level};
use super::processor::{CopyRoutine, Preferences};

/// How a kernel writes its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Cached, asking ahead for lines that another core still holds.
    #[cfg(feature = "shm")]
    Reclaiming,
    /// Cached, asking ahead for the source, which another core has just written.
    #[cfg(feature = "shm")]
    Fetching,
    /// Past the cache: faster when the result is too large to stay there, or its reader shares no cache with us.
    Streaming,
}

impl Stores {
    /// A result this large would push itself out of a core's share of the cache before anyone reads it.
    const BEYOND_CACHE: usize = 16 << 20;
    /// A shorter copy is faster by the C library.
    #[cfg(feature = "shm")]
    const FETCH_FROM: usize = 16 << 10;

    #[inline]
    pub fn new(is_streaming: bool) -> Self {
        if is_streaming { Self::Streaming } else { Self::Cached }
    }

    /// How to write, through the cache, to memory that a peer has lately read.
    #[cfg(feature = "shm")]
    #[inline]
    pub fn for_peer() -> Self {
        if Preferences::current().prefetches_what_peer_read { Self::Reclaiming } else { Self::Cached }
    }

    /// These stores, for a copy of `bytes` bytes that a peer has just written.
    #[cfg(feature = "shm")]
    #[inline]
    pub fn reading_peer(self, bytes: usize) -> Self {
        if self == Self::Cached && bytes >= Self::FETCH_FROM && Preferences::current().prefetches_what_peer_wrote {
            Self::Fetching
        } else {
            self
        }
    }

    /// Whether a result that is needed here and by peers is best made here, and then copied with these stores. What was streamed
    /// out of the cache is slow to read back.
    #[cfg(feature = "shm")]
    #[inline]
    pub fn copies_to_peer(self) -> bool {
        self == Self::Streaming || Preferences::current().folds_locally_first
    }

    /// How to write part of a result that has `bytes` bytes in all.
    #[inline]
    pub fn for_result(bytes: usize) -> Self {
        Self::new(bytes >= Self::BEYOND_CACHE)
    }
}

/// From this many bytes, the C library's copy may use `rep movsb`, and whether that is best depends on the processor.
const OWN_LOOP_FROM: usize = 2048;
/// Read whole before any of it is written. On Intel's Ice Lake, a load waits for a streaming store to the same place
/// within another page, which at those same distances makes a plain loop three times slower.
const STREAMED_TILE: usize = 512;

/// Copies `bytes` bytes, unless the two pointers are equal.
///
/// # Safety
/// Both ranges must be valid, and either the same or disjoint.
#[inline]
pub(crate) unsafe fn copy(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    if bytes == 0 || std::ptr::eq(to, from) {
        return;
    }
    // The routine is compared twice, since a `match` on it compiles to a table of jumps.
    let routine = || Preferences::current().long_copy;
    // SAFETY: the caller's promise.
    unsafe {
        if stores == Stores::Cached && (bytes < OWN_LOOP_FROM || routine() == CopyRoutine::Library) {
            to.copy_from_nonoverlapping(from, bytes);
        } else if stores == Stores::Cached && routine() == CopyRoutine::RepMovsb {
            isa::move_string(to, from, bytes);
        } else {
            by_own_loop(to, from, bytes, stores);
        }
    }
}

#[inline]
pub(super) unsafe fn by_own_loop(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    // SAFETY: passed on from `copy`, and each instruction set is used only once detected.
    unsafe {
        match Level::best() {
            Level::Baseline => by_lines::<isa::Baseline>(to, from, bytes, stores),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => by_lines_avx2(to, from, bytes, stores),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_lines_avx2(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    // SAFETY: passed on from `copy`.
    unsafe { by_lines::<isa::Avx>(to, from, bytes, stores) }
}

#[inline(always)]
unsafe fn by_lines<I: Isa>(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = head + (bytes - head) / LINE * LINE;
    // SAFETY: the three parts tile the ranges that `copy` was given, and the middle one starts on a line of `to`.
    unsafe {
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
        match stores {
            Stores::Cached => I::copy_lines(to.add(head), from.add(head), tail - head),
            #[cfg(feature = "shm")]
            Stores::Reclaiming => {
                isa::prefetch_for_write(to.add(head), to.add(tail.min(head + isa::READ_AHEAD)));
                for at in (head..tail).step_by(LINE) {
                    if at + isa::READ_AHEAD < tail {
                        isa::prefetch_for_write(to.add(at + isa::READ_AHEAD), to.add(at + isa::READ_AHEAD + 1));
                    }
                    I::copy_lines(to.add(at), from.add(at), LINE);
                }
            }
            #[cfg(feature = "shm")]
            Stores::Fetching => {
                for at in (head..tail).step_by(LINE) {
                    if at + isa::FETCH_AHEAD < tail {
                        isa::fetch_from_peer(from.add(at + isa::FETCH_AHEAD));
                    }
                    I::copy_lines(to.add(at), from.add(at), LINE);
                }
            }
            Stores::Streaming => {
                let singles = tail - (tail - head) % STREAMED_TILE;
                let prefetches = singles > isa::FAR_AHEAD && Preferences::current().prefetches_in_streaming_copies;
                let fetches_until = if prefetches { singles } else { 0 };
                for at in (head..singles).step_by(STREAMED_TILE) {
                    if at + isa::FAR_AHEAD < fetches_until {
                        isa::read_ahead(from.add(at + isa::FAR_AHEAD), STREAMED_TILE);
                    }
                    let tile = from.add(at).cast::<[u8; STREAMED_TILE]>().read();
                    for line in (0..STREAMED_TILE).step_by(LINE) {
                        I::stream_line(to.add(at + line), tile.as_ptr().add(line));
                    }
                }
                for at in (singles..tail).step_by(LINE) {
                    I::stream_line(to.add(at), from.add(at));
                }
                isa::finish_streaming();
            }
        }
        to.copy_from_nonoverlapping(from, head);
    }
}
