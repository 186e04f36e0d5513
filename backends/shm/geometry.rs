//! The sizes and offsets in the shared segment that depend on the number of ranks.
//!
//! A first-level cache picks a line's set by its offset in a 4 KiB page, and a set holds 8 lines or a few more. A rank
//! that reads the same place in more areas or sections than that would evict its own lines. So with more ranks, areas and
//! sections lie an odd number of line pairs apart, which takes them through every set in turn, in a cache of any size.

/// The fewest lines in one set of a first-level cache.
const WAYS: usize = 8;
const PAGE: usize = 4096;
/// Processors fetch lines in pairs, so every part of the segment starts on a pair.
const LINE_PAIR: usize = 128;
/// Sections are kept this long, though a slot has no room for them. A shorter chunk would not repay the cache miss on
/// its stamp and the TLB miss, and the processor's prefetcher starts afresh in each page.
const SHORTEST_SECTION: usize = (8 << 10) + LINE_PAIR;
/// The most bytes in a section for each other rank, which is enough for 128 ranks. It is about a core's share of the
/// caches, and all that a rank writes in one round should stay there until it is read.
const MOST_IN_SECTIONS: usize = 128 * SHORTEST_SECTION;

/// The parts of an area that are the same for any number of ranks.
#[derive(Clone, Copy)]
pub(super) struct FixedParts {
    /// The bytes at the start of an area, before the pair buffers.
    pub bytes: usize,
    pub slots: usize,
    pub slot_bytes: usize,
    /// The number of pair buffers that an area has for each other rank.
    pub pair_buffers: usize,
}

/// An area has its fixed parts, then rows of pair buffers, and then any rows that extend its slots. A row has a section
/// for each other rank.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    /// The bytes from the start of one area to that of the next.
    pub area_stride: usize,
    /// The bytes from the start of one row to that of the next.
    pub row_stride: usize,
    /// The bytes in a section, which is a whole number of elements of any type.
    pub section_bytes: usize,
}

impl Geometry {
    pub fn new(fixed: FixedParts, ranks: usize) -> Self {
        let (others, is_staggered) = (ranks.max(2) - 1, ranks > WAYS);
        let share = (fixed.slot_bytes / others).max(SHORTEST_SECTION.min(MOST_IN_SECTIONS / others));
        let section_bytes = if is_staggered { ((share / LINE_PAIR - 1) | 1) * LINE_PAIR } else { share / 64 * 64 };
        let row_stride = fixed.slot_bytes.max(others * section_bytes);
        let rows = fixed.pair_buffers + if row_stride > fixed.slot_bytes { fixed.slots } else { 0 };
        // The extra page keeps two ranks from sharing one, since a page can be near only one of them.
        let gap = if is_staggered { PAGE + LINE_PAIR } else { 0 };
        Self { area_stride: (fixed.bytes + rows * row_stride).next_multiple_of(PAGE) + gap, row_stride, section_bytes }
    }
}
