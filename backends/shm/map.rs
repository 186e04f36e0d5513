//! The layout of the shared segment: one [`RankArea`] for each rank, all zero at first.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::cell::Cell;
use super::event_count::EventCount;
use super::fifo::FifoWords;
use super::pair_buffers::PAIR_BUFFERS;
use super::refusals::RefusedReads;
use super::ring::RingWords;
use super::swap_buffers::SwapArea;
use crate::comm::group::Group;
use crate::comm::shared::segments;
use crate::platform::os::mapping::Mapping;
use crate::platform::os::resources;
use crate::types::error::Result;

const SLOTS: usize = 8;
/// The base-2 logarithm of the most rounds that are under way at once.
pub(super) const MAX_DEPTH: u8 = 2;
const CELLS: usize = 16;
/// The bytes of data that a slot holds, when the data starts on a cache line of its own.
pub(super) const SLOT_BYTES: usize = 256 << 10;

/// Gives a value two cache lines to itself, since processors fetch lines in pairs.
#[repr(C, align(128))]
pub(super) struct CachePadded<T>(pub T);

/// What one rank publishes in one round of a collective. Small data follows the header in the same cache line, so that
/// one transfer between cores brings both.
#[repr(C, align(128))]
pub(super) struct Slot {
    stamp: AtomicU64,
    pub signature: [AtomicU64; 3],
    data: UnsafeCell<[u8; 32 + SLOT_BYTES]>,
}

impl Slot {
    /// The address at which data of this length starts. Data too long for the first two cache lines starts on the
    /// second.
    #[inline]
    pub fn data(&self, bytes: usize) -> *mut u8 {
        self.data.get().cast::<u8>().wrapping_add(if bytes <= 96 { 0 } else { 32 })
    }
}

/// The queue through which one rank receives transfers from all the others.
#[repr(C)]
pub(super) struct Fifo {
    claimed: CachePadded<AtomicU64>,
    released: CachePadded<AtomicU64>,
    /// Notified when a writer posts a cell.
    pub filled: CachePadded<EventCount>,
    /// Notified when the owner releases a cell.
    pub emptied: CachePadded<EventCount>,
    pub cells: [Cell; CELLS],
    pub swap: SwapArea<CELLS>,
}

/// One rank's part of the shared segment.
#[repr(C, align(4096))]
pub(super) struct RankArea {
    finished: CachePadded<AtomicU64>,
    /// Notified when the rank publishes a slot or finishes a round.
    pub progress: CachePadded<EventCount>,
    /// Set once the rank's call has failed, after which peers cannot trust what they read from its own buffers.
    pub abandoned: CachePadded<AtomicU32>,
    /// All ranks use the record in rank 0's area.
    pub refused_reads: CachePadded<RefusedReads>,
    pub slots: [Slot; SLOTS],
    pub fifo: Fifo,
    /// Half of the pair buffers that the rank has with each other rank. Each element has a section for every peer.
    pair_buffers: [CachePadded<UnsafeCell<[u8; SLOT_BYTES]>>; PAIR_BUFFERS / 2],
}

/// The bytes in each of `count` equal sections of a slot. The result is a whole number of elements of any type.
#[inline]
pub(super) fn section_bytes(count: usize) -> usize {
    let most = SLOT_BYTES / count;
    most - most % if most < 64 { 8 } else { 64 }
}

/// The index of the section for `other`, when `owner` has one for each rank but itself.
#[inline]
pub(super) fn section_of(owner: usize, other: usize) -> usize {
    other - usize::from(other > owner)
}

/// This process's mapping of the shared segment.
#[derive(Clone)]
pub(super) struct Map {
    memory: Arc<Mapping>,
    /// The address of `memory`, kept here so that reading it takes one load and not two.
    start: usize,
    ranks: usize,
    pair_buffer_bytes: usize,
}

impl Map {
    /// Makes the segment and maps it, together with the other ranks. It has an area for every rank of the group, but
    /// the buffers of other hosts' ranks are never touched.
    pub fn share(group: &Group) -> Result<Self> {
        let ranks = group.size();
        let memory = Arc::new(segments::share(group, ranks * size_of::<RankArea>(), 0..0)?);
        resources::require_address_space()?;
        Ok(Self {
            start: memory.start().expose_provenance(),
            memory,
            ranks,
            pair_buffer_bytes: section_bytes(ranks.max(2) - 1),
        })
    }

    /// Takes the page faults for the first `bytes` of each of a rank's slots now, if the system can.
    pub fn fault_in(&self, rank: usize, bytes: usize, writes: bool) {
        for slot in &self.of(rank).slots {
            let offset = slot.data(bytes).addr() - self.start;
            self.memory.fault_in(offset..offset + bytes, writes);
        }
    }

    /// The address of pair buffer number `buffer` of two ranks. It is as long as a section of a slot that has one for
    /// each other rank.
    #[inline]
    pub fn pair_buffer(&self, one: usize, other: usize, buffer: usize) -> *mut u8 {
        let (owner, other) = if (one < other) == (buffer < PAIR_BUFFERS / 2) { (one, other) } else { (other, one) };
        let sections = self.of(owner).pair_buffers[buffer % (PAIR_BUFFERS / 2)].0.get().cast::<u8>();
        sections.wrapping_add(section_of(owner, other) * self.pair_buffer_bytes)
    }

    #[inline]
    pub fn refused_reads(&self) -> &RefusedReads {
        &self.of(0).refused_reads.0
    }

    #[inline]
    pub fn of(&self, rank: usize) -> &RankArea {
        // SAFETY: the mapping is page-aligned and holds this many areas. Any bits are a valid area, and all of it is
        // atomic or in an `UnsafeCell`, so other processes may change it under a shared reference.
        let areas: &[RankArea] =
            unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.start), self.ranks) };
        &areas[rank]
    }
}

impl RingWords for Map {
    const SLOTS: u64 = SLOTS as u64;
    const MAX_AHEAD: u64 = (1 << MAX_DEPTH) - 1;

    #[inline]
    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        &self.of(rank).slots[slot].stamp
    }

    #[inline]
    fn finished(&self, rank: usize) -> &AtomicU64 {
        &self.of(rank).finished.0
    }
}

impl FifoWords for Fifo {
    const CELLS: u64 = CELLS as u64;

    #[inline]
    fn claimed(&self) -> &AtomicU64 {
        &self.claimed.0
    }

    #[inline]
    fn released(&self) -> &AtomicU64 {
        &self.released.0
    }

    #[inline]
    fn stamp(&self, cell: usize) -> &AtomicU64 {
        &self.cells[cell].stamp
    }
}
