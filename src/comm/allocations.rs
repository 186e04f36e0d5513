//! The segments behind a group's shared buffers. Every rank has the same ones in the same places of its table, so a
//! place and an offset mean the same memory to all.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::platform::os::fork::NotInherited;
use crate::platform::os::mapping::Mapping;
use crate::platform::sync::lock;

const OFFSET_BITS: u32 = 48;

/// One segment, with a part for each rank.
pub(crate) struct Allocation {
    memory: NotInherited<Mapping>,
    /// Whole pages.
    own: Range<usize>,
    is_released: AtomicBool,
}

impl Allocation {
    pub const MAX_BYTES: usize = 1 << (OFFSET_BITS - 2);

    pub fn new(memory: Mapping, own: Range<usize>) -> Self {
        Self { memory: NotInherited::new(memory), own, is_released: AtomicBool::new(false) }
    }

    pub fn start(&self) -> *mut u8 {
        self.memory.start().wrapping_add(self.own.start)
    }

    /// Gives this rank's pages back. The segment stays mapped, for the others' parts, until all ranks have done so.
    ///
    /// # Safety
    /// Nothing in this process may use the part any more.
    pub unsafe fn release(&self) {
        // SAFETY: the caller's promise. A peer that is still reading, after a failure, discards what it gets.
        unsafe { self.memory.discard(self.own.clone()) };
        self.is_released.store(true, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Table(Vec<Option<Arc<Allocation>>>);

impl Table {
    pub const MAX_LIVE: usize = 1024;

    pub fn released(&self) -> Vec<u16> {
        let is_released =
            |entry: &Option<Arc<Allocation>>| entry.as_ref().is_some_and(|it| it.is_released.load(Ordering::Relaxed));
        (0..).zip(&self.0).filter(|(_, entry)| is_released(entry)).map(|(place, _)| place).collect()
    }

    /// Unmaps those that all ranks have released, and returns a free place.
    pub fn sweep(&mut self, is_released_by_all: impl Fn(u16) -> bool) -> Option<usize> {
        (0..).zip(&mut self.0).filter(|(place, _)| is_released_by_all(*place)).for_each(|(_, entry)| *entry = None);
        Some(self.0.iter().position(Option::is_none).unwrap_or(self.0.len())).filter(|&place| place < Self::MAX_LIVE)
    }

    /// What peers can [`resolve`](Self::resolve), if the bytes are in this rank's part of a segment. Adding to it moves on
    /// by as many bytes.
    pub fn locate(&self, start: *const u8, bytes: usize) -> Option<u64> {
        (0u64..).zip(&self.0).find_map(|(place, entry)| {
            let Allocation { memory, own, .. } = &**entry.as_ref()?;
            let offset = start.addr().checked_sub(memory.start().addr())?;
            (own.contains(&offset) && bytes <= own.end - offset).then_some(place << OFFSET_BITS | offset as u64)
        })
    }

    /// `None` unless that many bytes are mapped there.
    pub fn resolve(&self, location: u64, bytes: usize) -> Option<*const u8> {
        let memory = &self.0.get((location >> OFFSET_BITS) as usize)?.as_ref()?.memory;
        let offset = (location % (1 << OFFSET_BITS)) as usize;
        (bytes <= memory.bytes().checked_sub(offset)?).then(|| memory.start().wrapping_add(offset).cast_const())
    }
}

#[derive(Default)]
pub(crate) struct Allocations {
    /// Once it is set, it stays so. It is the same on all ranks.
    has_any: AtomicBool,
    table: Mutex<Table>,
}

impl Allocations {
    /// `None` if the group has never had a shared buffer.
    #[inline]
    pub fn table(&self) -> Option<MutexGuard<'_, Table>> {
        self.has_any.load(Ordering::Relaxed).then(|| lock(&self.table))
    }

    pub fn insert(&self, place: usize, allocation: Arc<Allocation>) {
        let Table(entries) = &mut *lock(&self.table);
        entries.resize(entries.len().max(place + 1), None);
        entries[place] = Some(allocation);
        self.has_any.store(true, Ordering::Relaxed);
    }
}
