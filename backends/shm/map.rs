//! The layout of the shared segment: one [`Region`] for each rank, all zero at first.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use super::bell::Bell;
use super::inbox::InboxWords;
use super::refusals::Denials;
use super::ring::RingWords;
use super::trays::TRAYS;
use crate::comm::group::Group;
use crate::comm::shared::segments;
use crate::platform::os::mapping::Mapping;
use crate::platform::os::resources;
use crate::types::error::Result;

const SLOTS: usize = 8;
/// The logarithm of the most rounds that are under way at once.
pub(super) const DEEPEST: u8 = 2;
const CELLS: usize = 16;
/// Bytes of data in a slot and in a cell, when it starts on a cache line of its own.
pub(super) const SLOT_BYTES: usize = 256 << 10;
pub(super) const CELL_BYTES: usize = 64 << 10;

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Apart<T>(pub T);

/// Small data follows the header in the same cache line, so that one transfer between cores brings both.
#[repr(C, align(128))]
pub(super) struct Slot {
    stamp: AtomicU64,
    pub signature: [AtomicU64; 3],
    data: UnsafeCell<[u8; 32 + SLOT_BYTES]>,
}

impl Slot {
    /// Where `bytes` bytes of data go.
    #[inline]
    pub fn data(&self, bytes: usize) -> *mut u8 {
        self.data.get().cast::<u8>().wrapping_add(if bytes <= 96 { 0 } else { 32 })
    }
}

#[repr(C, align(128))]
pub(super) struct Cell {
    stamp: AtomicU64,
    pub sender: AtomicU16,
    /// The size class of the sender's batch, or 0, and the method that it has for it.
    pub example: [AtomicU8; 2],
    pub len: AtomicU32,
    data: UnsafeCell<[u8; Cell::CAPACITY]>,
}

impl Cell {
    /// With room for a frame's head.
    pub const CAPACITY: usize = 112 + CELL_BYTES;

    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.data.get().cast()
    }

    #[inline]
    pub fn filled(&self) -> usize {
        (self.len.load(Ordering::Relaxed) as usize).min(Self::CAPACITY)
    }
}

#[repr(C)]
pub(super) struct Inbox {
    claimed: Apart<AtomicU64>,
    released: Apart<AtomicU64>,
    pub filled: Apart<Bell>,
    pub emptied: Apart<Bell>,
    pub cells: [Cell; CELLS],
}

#[repr(C, align(4096))]
pub(super) struct Region {
    finished: Apart<AtomicU64>,
    /// Rung when the rank publishes a slot or finishes a round.
    pub bell: Apart<Bell>,
    /// Set once the rank has failed, and so no longer answers for the buffers that it lent.
    pub withdrawn: Apart<AtomicU32>,
    /// Only rank 0's is used.
    pub denials: Apart<Denials>,
    pub slots: [Slot; SLOTS],
    pub inbox: Inbox,
    /// Half of the trays that the rank has with each other one.
    trays: [Apart<UnsafeCell<[u8; SLOT_BYTES]>>; TRAYS / 2],
}

/// The bytes in each of `count` equal lanes of a slot. That is a whole number of elements of any type.
#[inline]
pub(super) fn lane_bytes(count: usize) -> usize {
    let most = SLOT_BYTES / count;
    most - most % if most < 64 { 8 } else { 64 }
}

/// Which of the lanes that `owner` has for the other ranks is that of `other`.
#[inline]
pub(super) fn lane_of(owner: usize, other: usize) -> usize {
    other - usize::from(other > owner)
}

#[derive(Clone)]
pub(super) struct Map {
    memory: Arc<Mapping>,
    /// The address of the memory, which is then one load away.
    start: usize,
    ranks: usize,
    tray_bytes: usize,
}

impl Map {
    /// It has a region for every rank, but the buffers of other hosts' ranks are never touched.
    pub fn share(group: &Group) -> Result<Self> {
        let ranks = group.size();
        let memory = Arc::new(segments::share(group, ranks * size_of::<Region>(), 0..0)?);
        resources::require_address_space()?;
        Ok(Self { start: memory.start().expose_provenance(), memory, ranks, tray_bytes: lane_bytes(ranks.max(2) - 1) })
    }

    /// Takes the page faults for the first `bytes` of each of a rank's slots now, if the system can.
    pub fn fault_in(&self, rank: usize, bytes: usize, writes: bool) {
        for slot in &self.of(rank).slots {
            let offset = slot.data(bytes).addr() - self.start;
            self.memory.fault_in(offset..offset + bytes, writes);
        }
    }

    /// One of the trays of two ranks. It holds as much as a slot's lane for each other rank does.
    #[inline]
    pub fn tray(&self, one: usize, other: usize, tray: usize) -> *mut u8 {
        let (owner, other) = if (one < other) == (tray < TRAYS / 2) { (one, other) } else { (other, one) };
        let lanes = self.of(owner).trays[tray % (TRAYS / 2)].0.get().cast::<u8>();
        lanes.wrapping_add(lane_of(owner, other) * self.tray_bytes)
    }

    #[inline]
    pub fn denials(&self) -> &Denials {
        &self.of(0).denials.0
    }

    #[inline]
    pub fn of(&self, rank: usize) -> &Region {
        // SAFETY: the mapping is page-aligned and holds this many regions. Any bits are a valid region, and all of it
        // is atomic or in an `UnsafeCell`, so other processes may change it under a shared reference.
        let regions: &[Region] =
            unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.start), self.ranks) };
        &regions[rank]
    }
}

impl RingWords for Map {
    const SLOTS: u64 = SLOTS as u64;
    const LEAD: u64 = (1 << DEEPEST) - 1;

    #[inline]
    fn stamp(&self, rank: usize, slot: usize) -> &AtomicU64 {
        &self.of(rank).slots[slot].stamp
    }

    #[inline]
    fn finished(&self, rank: usize) -> &AtomicU64 {
        &self.of(rank).finished.0
    }
}

impl InboxWords for Inbox {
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
