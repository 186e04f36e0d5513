//! The shared-memory segments behind a group's shared buffers. Every rank has the same segments at the same indices of
//! its table, so an index and an offset mean the same memory to all.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::platform::os::fork::NotInherited;
use crate::platform::os::mapping::Mapping;
use crate::platform::sync::lock;

/// A *location* has an offset into a segment in this many low bits, and the segment's index above them.
const OFFSET_BITS: u32 = 48;

/// One segment, with a part for each rank.
pub(crate) struct SharedAllocation {
    memory: NotInherited<Mapping>,
    /// This rank's part of the segment, which is a whole number of pages.
    own: Range<usize>,
    is_released: AtomicBool,
}

impl SharedAllocation {
    pub const MAX_BYTES: usize = 1 << (OFFSET_BITS - 2);

    pub fn new(memory: Mapping, own: Range<usize>) -> Self {
        Self { memory: NotInherited::new(memory), own, is_released: AtomicBool::new(false) }
    }

    /// The address of this rank's part.
    pub fn start(&self) -> *mut u8 {
        self.memory.start().wrapping_add(self.own.start)
    }

    /// Gives this rank's pages back. The segment stays mapped, for the others' parts, until all ranks have done so.
    ///
    /// # Safety
    /// Nothing in this process may use this rank's part any more.
    pub unsafe fn release(&self) {
        // SAFETY: the caller promises that this process is done with the pages. A peer that is still reading them,
        // after a failure, discards what it gets.
        unsafe { self.memory.discard(self.own.clone()) };
        self.is_released.store(true, Ordering::Relaxed);
    }
}

/// The segments that a group has mapped, by index.
#[derive(Default)]
pub(crate) struct AllocationTable(Vec<Option<Arc<SharedAllocation>>>);

impl AllocationTable {
    pub const MAX_LIVE: usize = 1024;

    /// The indices, ascending, of the segments whose part this rank has released.
    pub fn released(&self) -> Vec<u16> {
        let is_released = |entry: &Option<Arc<SharedAllocation>>| {
            entry.as_ref().is_some_and(|it| it.is_released.load(Ordering::Relaxed))
        };
        (0..).zip(&self.0).filter(|(_, entry)| is_released(entry)).map(|(index, _)| index).collect()
    }

    /// Unmaps the segments that all ranks have released. Returns a free index, or `None` if the table is full.
    pub fn reclaim(&mut self, is_released_by_all: impl Fn(u16) -> bool) -> Option<usize> {
        (0..).zip(&mut self.0).filter(|(index, _)| is_released_by_all(*index)).for_each(|(_, entry)| *entry = None);
        Some(self.0.iter().position(Option::is_none).unwrap_or(self.0.len())).filter(|&index| index < Self::MAX_LIVE)
    }

    /// The location of `start`, which peers can [`resolve`](Self::resolve), if all the bytes are in this rank's part of
    /// a segment. Adding `n` to a location gives that of the byte `n` further on.
    pub fn locate(&self, start: *const u8, bytes: usize) -> Option<u64> {
        (0u64..).zip(&self.0).find_map(|(index, entry)| {
            let SharedAllocation { memory, own, .. } = &**entry.as_ref()?;
            let offset = start.addr().checked_sub(memory.start().addr())?;
            (own.contains(&offset) && bytes <= own.end - offset).then_some(index << OFFSET_BITS | offset as u64)
        })
    }

    /// The address of a location in this process, or `None` unless `bytes` bytes are mapped there.
    pub fn resolve(&self, location: u64, bytes: usize) -> Option<*const u8> {
        let memory = &self.0.get((location >> OFFSET_BITS) as usize)?.as_ref()?.memory;
        let offset = (location % (1 << OFFSET_BITS)) as usize;
        (bytes <= memory.bytes().checked_sub(offset)?).then(|| memory.start().wrapping_add(offset).cast_const())
    }
}

/// A group's [`AllocationTable`], which takes no lock until the group has had a shared buffer.
#[derive(Default)]
pub(crate) struct Allocations {
    /// Whether the group has ever had a shared buffer. It is the same on all ranks.
    has_any: AtomicBool,
    table: Mutex<AllocationTable>,
}

impl Allocations {
    /// `None` if the group has never had a shared buffer.
    #[inline]
    pub fn table(&self) -> Option<MutexGuard<'_, AllocationTable>> {
        self.has_any.load(Ordering::Relaxed).then(|| lock(&self.table))
    }

    pub fn insert(&self, index: usize, allocation: Arc<SharedAllocation>) {
        let AllocationTable(entries) = &mut *lock(&self.table);
        entries.resize(entries.len().max(index + 1), None);
        entries[index] = Some(allocation);
        self.has_any.store(true, Ordering::Relaxed);
    }
}
