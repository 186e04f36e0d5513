//! Copies between buffers in host memory, through the cache or past it.

use super::isa::{self, Isa, IsaLevel, LINE};
use super::processor::{CopyRoutine, Preferences};

/// How a kernel writes its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    /// Ordinary stores, through the cache.
    Cached,
    /// Ordinary stores, with prefetches of the target, which another core still has in its cache.
    #[cfg(feature = "shm")]
    PrefetchingTarget,
    /// Non-temporal stores, which bypass the cache. They are faster when the result is too large to stay there, or when
    /// its reader shares no cache with us.
    Streaming,
}

impl Stores {
    /// A result this large would push itself out of a core's share of the cache before anyone reads it.
    const BEYOND_CACHE: usize = 16 << 20;

    #[inline]
    pub fn new(is_streaming: bool) -> Self {
        if is_streaming { Self::Streaming } else { Self::Cached }
    }

    /// How to write, through the cache, to memory that a peer has lately read.
    #[cfg(feature = "shm")]
    #[inline]
    pub fn for_peer() -> Self {
        if Preferences::current().prefetches_what_peer_read { Self::PrefetchingTarget } else { Self::Cached }
    }

    /// Whether a result that both this rank and its peers need is best folded into this rank's output, and then copied
    /// to shared memory with these stores. It always is with streaming stores, since what they write is slow to read
    /// back.
    #[cfg(feature = "shm")]
    #[inline]
    pub fn folds_locally_first(self) -> bool {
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
/// A streaming copy reads this many bytes before it writes any of them. On Intel's Ice Lake, a load waits for a
/// streaming store to the same offset in another page. That makes a plain loop three times slower when the target is a
/// few bytes past the source within a page.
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
    #[cfg(test)]
    super::reads::note(from, bytes);
    // The routine is compared twice, since a `match` on it compiles to a table of jumps.
    let routine = || Preferences::current().long_copy;
    // SAFETY: the caller's promise.
    unsafe {
        if stores == Stores::Cached && (bytes < OWN_LOOP_FROM || routine() == CopyRoutine::Library) {
            to.copy_from_nonoverlapping(from, bytes);
        } else if stores == Stores::Cached && routine() == CopyRoutine::RepMovsb {
            isa::rep_movsb(to, from, bytes);
        } else {
            by_own_loop(to, from, bytes, stores);
        }
    }
}

/// Copies with the best vector instructions that the processor has. The ranges must be valid and disjoint.
#[inline]
pub(super) unsafe fn by_own_loop(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    // SAFETY: the caller promises valid and disjoint ranges, and each instruction set is used only once detected.
    unsafe {
        match IsaLevel::best() {
            IsaLevel::Baseline => by_lines::<isa::Baseline>(to, from, bytes, stores),
            #[cfg(target_arch = "x86_64")]
            IsaLevel::Avx2 | IsaLevel::Avx512 => by_lines_avx2(to, from, bytes, stores),
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn by_lines_avx2(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    // SAFETY: the caller promises valid and disjoint ranges, and has detected AVX2.
    unsafe { by_lines::<isa::Avx>(to, from, bytes, stores) }
}

#[inline(always)]
unsafe fn by_lines<I: Isa>(to: *mut u8, from: *const u8, bytes: usize, stores: Stores) {
    let head = (to.addr().wrapping_neg() % LINE).min(bytes);
    let tail = head + (bytes - head) / LINE * LINE;
    // SAFETY: the head, the whole lines and the tail together make up the caller's ranges, and the whole lines are
    // aligned in `to`.
    unsafe {
        to.add(tail).copy_from_nonoverlapping(from.add(tail), bytes - tail);
        match stores {
            Stores::Cached => I::copy_lines(to.add(head), from.add(head), tail - head),
            #[cfg(feature = "shm")]
            Stores::PrefetchingTarget => {
                isa::prefetch_for_write(to.add(head), to.add(tail.min(head + isa::PREFETCH_DISTANCE)));
                for at in (head..tail).step_by(LINE) {
                    if at + isa::PREFETCH_DISTANCE < tail {
                        isa::prefetch_for_write(
                            to.add(at + isa::PREFETCH_DISTANCE),
                            to.add(at + isa::PREFETCH_DISTANCE + 1),
                        );
                    }
                    I::copy_lines(to.add(at), from.add(at), LINE);
                }
            }
            Stores::Streaming => {
                let singles = tail - (tail - head) % STREAMED_TILE;
                let prefetches =
                    singles > isa::FAR_PREFETCH_DISTANCE && Preferences::current().prefetches_in_streaming_copies;
                let prefetch_until = if prefetches { singles } else { 0 };
                for at in (head..singles).step_by(STREAMED_TILE) {
                    if at + isa::FAR_PREFETCH_DISTANCE < prefetch_until {
                        isa::prefetch(from.add(at + isa::FAR_PREFETCH_DISTANCE), STREAMED_TILE);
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
