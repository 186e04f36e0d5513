//! The layout of the shared segment: one area for each rank, all zero at first. An area starts with a [`RankArea`],
//! and [`Geometry`] places the rest.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::cell::Cell;
use super::event_count::EventCount;
use super::fifo::FifoWords;
use super::geometry::{FixedParts, Geometry};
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

/// The start of one rank's part of the shared segment.
#[repr(C)]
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
}

/// An area has half of the pair buffers that its rank has with each other rank.
pub(super) const FIXED_PARTS: FixedParts =
    FixedParts { bytes: size_of::<RankArea>(), slots: SLOTS, slot_bytes: SLOT_BYTES, pair_buffers: PAIR_BUFFERS / 2 };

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
    geometry: Geometry,
}

impl Map {
    /// Makes the segment and maps it, together with the other ranks. It has an area for every rank of the group, but
    /// the buffers of other hosts' ranks are never touched.
    pub fn share(group: &Group) -> Result<Self> {
        let ranks = group.size();
        // Only a group on one host has collectives here, so other hosts' ranks need no sections.
        let local_ranks = (0..ranks).filter(|&rank| group.host_of(rank) == group.host_of(group.rank())).count();
        let geometry = Geometry::new(FIXED_PARTS, local_ranks);
        let memory = Arc::new(segments::share(group, ranks * geometry.area_stride, 0..0)?);
        resources::require_address_space()?;
        Ok(Self { start: memory.start().expose_provenance(), memory, ranks, geometry })
    }

    /// Takes the page faults for the first `bytes` of each of a rank's slots now, if the system can.
    pub fn fault_in(&self, rank: usize, bytes: usize, writes: bool) {
        for slot in &self.of(rank).slots {
            let offset = slot.data(bytes).addr() - self.start;
            self.memory.fault_in(offset..offset + bytes, writes);
        }
    }

    /// The most bytes in a pair buffer, or in a section of a slot that has one for each other rank.
    #[inline]
    pub fn section_bytes(&self) -> usize {
        self.geometry.section_bytes
    }

    /// The address of one of the rows that follow a rank's [`RankArea`].
    #[inline]
    fn row(&self, rank: usize, row: usize) -> *mut u8 {
        let area = std::ptr::from_ref(self.of(rank)).addr();
        std::ptr::with_exposed_provenance_mut(area + FIXED_PARTS.bytes + row * self.geometry.row_stride)
    }

    /// The address of `bytes` of data that `rank` publishes with its `slot`. If the slot has no room for them, they are
    /// in the row that extends it. They must then be at most a section for each other rank.
    #[inline]
    pub fn slot_data(&self, rank: usize, slot: &Slot, bytes: usize) -> *mut u8 {
        if bytes <= SLOT_BYTES {
            return slot.data(bytes);
        }
        let index = (std::ptr::from_ref(slot).addr() - self.of(rank).slots.as_ptr().addr()) / size_of::<Slot>();
        self.row(rank, FIXED_PARTS.pair_buffers + index)
    }

    /// The address of pair buffer number `buffer` of two ranks.
    #[inline]
    pub fn pair_buffer(&self, one: usize, other: usize, buffer: usize) -> *mut u8 {
        let (owner, other) = if (one < other) == (buffer < PAIR_BUFFERS / 2) { (one, other) } else { (other, one) };
        self.row(owner, buffer % (PAIR_BUFFERS / 2)).wrapping_add(section_of(owner, other) * self.section_bytes())
    }

    /// The rank in whose area `address` lies, if it is in the segment.
    #[cfg(test)]
    pub fn owner_of(&self, address: usize) -> Option<usize> {
        Some(address.checked_sub(self.start)? / self.geometry.area_stride).filter(|&rank| rank < self.ranks)
    }

    #[inline]
    pub fn refused_reads(&self) -> &RefusedReads {
        &self.of(0).refused_reads.0
    }

    #[inline]
    pub fn of(&self, rank: usize) -> &RankArea {
        assert!(rank < self.ranks);
        // SAFETY: the mapping holds this many areas, and it and their stride are aligned. Any bits are a valid area, and
        // all of it is atomic or in an `UnsafeCell`, so other processes may change it under a shared reference.
        unsafe { &*std::ptr::with_exposed_provenance(self.start + rank * self.geometry.area_stride) }
    }
}

/// Returns `word`. In unit tests, it also records the access.
#[inline(always)]
fn noted(word: &AtomicU64) -> &AtomicU64 {
    #[cfg(test)]
    crate::platform::kernels::reads::note(word, size_of_val(word));
    word
}

impl RingWords for Map {
    const SLOTS: u64 = SLOTS as u64;
    const MAX_AHEAD: u64 = (1 << MAX_DEPTH) - 1;

    #[inline]
    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        noted(&self.of(rank).slots[slot].stamp)
    }

    #[inline]
    fn finished(&self, rank: usize) -> &AtomicU64 {
        noted(&self.of(rank).finished.0)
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
