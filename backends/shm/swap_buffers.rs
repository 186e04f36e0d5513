//! Swap buffers do for transfers what pair buffers do for collectives: a rank sends in the memory that it has just
//! read, which is still in its cache.
//!
//! Transfers follow no common schedule, so these buffers belong to no pair of ranks, and change hands instead. Each
//! rank holds a few, and each cell of a FIFO has one as its *spare*. A writer sends its most recently used buffer with
//! a cell, and takes the cell's spare. The reader keeps the buffer that came, and leaves its least recently used one as
//! the new spare. Every step is one buffer for another, so in any pattern of messages no rank runs out or has to wait,
//! and a rank that dies holds nothing that the others need. The FIFO's own protocol orders all accesses.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU32, Ordering};

use super::cell::CELL_BYTES;

/// The buffers that each rank holds. They are enough for the longest eager message.
const HELD: usize = 4;

/// A buffer's number in the whole segment.
pub(super) type BufferId = u32;

#[repr(C, align(128))]
struct Buffer(UnsafeCell<[u8; CELL_BYTES]>);

/// The spares of a FIFO of `CELLS` cells, and the memory of the buffers that it and its owner start with.
#[repr(C)]
pub(super) struct SwapArea<const CELLS: usize> {
    /// Each cell's spare plus one, or 0 while that is the buffer that the cell started with.
    spares: [AtomicU32; CELLS],
    first_spares: [Buffer; CELLS],
    first_held: [Buffer; HELD],
}

impl<const CELLS: usize> SwapArea<CELLS> {
    fn id(rank: usize, index: usize) -> BufferId {
        (rank * (CELLS + HELD) + index) as BufferId
    }

    /// The address of a buffer, which is [`CELL_BYTES`] long. `area_of` gives a rank's area. Another process wrote the
    /// id, so `area_of` has to accept any number.
    #[inline]
    pub fn locate<'a>(id: BufferId, area_of: impl FnOnce(usize) -> &'a Self) -> *mut u8 {
        let (area, index) = (area_of(id as usize / (CELLS + HELD)), id as usize % (CELLS + HELD));
        area.first_spares.get(index).unwrap_or_else(|| &area.first_held[index - CELLS]).0.get().cast()
    }
}

/// A writer's copy of one FIFO's spares. A spare does not change between the release of its cell and the next claim, so
/// the owner's cache line is read only once for each pass through the cells.
#[derive(Clone, Copy)]
struct KnownSpares<const CELLS: usize> {
    /// How many of the FIFO's tickets had been released when the copy was made.
    released: u64,
    spares: [u32; CELLS],
}

/// One rank's record of the buffers.
pub(super) struct SwapBuffers<const CELLS: usize> {
    /// The buffers that this rank holds, the most recently used first.
    held: [BufferId; HELD],
    /// How many of those this rank has read. The rest are spares that it has taken.
    cached: usize,
    known: Vec<KnownSpares<CELLS>>,
}

impl<const CELLS: usize> SwapBuffers<CELLS> {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self {
            held: std::array::from_fn(|index| SwapArea::<CELLS>::id(rank, CELLS + index)),
            cached: 0,
            known: vec![KnownSpares { released: 0, spares: [0; CELLS] }; ranks],
        }
    }

    /// Returns the buffer to send with a claimed `cell` of `peer`'s FIFO, and takes that cell's spare in its place.
    /// Also returns whether we were the last to read the buffer, in which case it is likely to be in our cache.
    ///
    /// `released` is the count of released tickets that allowed the claim.
    #[inline]
    pub fn for_send(&mut self, peer: usize, area: &SwapArea<CELLS>, cell: usize, released: u64) -> (BufferId, bool) {
        let known = &mut self.known[peer];
        if known.released != released {
            *known =
                KnownSpares { released, spares: area.spares.each_ref().map(|spare| spare.load(Ordering::Relaxed)) };
        }
        let spare = known.spares[cell].checked_sub(1).unwrap_or(SwapArea::<CELLS>::id(peer, cell));
        let [newest, rest @ ..] = self.held;
        self.held = std::array::from_fn(|index| rest.get(index).copied().unwrap_or(spare));
        let is_cached = self.cached > 0;
        self.cached -= usize::from(is_cached);
        (newest, is_cached)
    }

    /// Keeps the buffer that came with `cell` of our own FIFO, and leaves another as the spare. Call this after reading
    /// the buffer, and before releasing the cell.
    #[inline]
    pub fn keep(&mut self, area: &SwapArea<CELLS>, cell: usize, buffer: BufferId) {
        let [rest @ .., oldest] = self.held;
        self.held = std::array::from_fn(|index| index.checked_sub(1).map_or(buffer, |index| rest[index]));
        self.cached = HELD.min(self.cached + 1);
        area.spares[cell].store(oldest.wrapping_add(1), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashSet, VecDeque};

    use proptest::prelude::*;

    use super::*;

    const CELLS: usize = 2;
    const RANKS: usize = 3;

    /// The ranks' FIFOs, with the buffer that each posted cell carries, if it carries one.
    struct Job {
        areas: Vec<Box<SwapArea<CELLS>>>,
        ranks: Vec<SwapBuffers<CELLS>>,
        posted: [VecDeque<Option<BufferId>>; RANKS],
        released: [usize; RANKS],
        /// What each writer has seen of `released`.
        seen: [[usize; RANKS]; RANKS],
    }

    impl Job {
        fn new() -> Self {
            // SAFETY: any bits are a valid area, and a new segment is all zero.
            let areas = (0..RANKS).map(|_| Box::new(unsafe { std::mem::zeroed() })).collect();
            let (ranks, (posted, released, seen)) =
                ((0..RANKS).map(|rank| SwapBuffers::new(rank, RANKS)).collect(), Default::default());
            Self { areas, ranks, posted, released, seen }
        }

        fn send(&mut self, from: usize, to: usize, swaps: bool) -> Option<BufferId> {
            let (ticket, seen) = (self.released[to] + self.posted[to].len(), &mut self.seen[from][to]);
            if ticket >= *seen + CELLS {
                *seen = self.released[to];
            }
            if ticket >= *seen + CELLS {
                return None;
            }
            let buffer = swaps.then(|| self.ranks[from].for_send(to, &self.areas[to], ticket % CELLS, *seen as u64).0);
            self.posted[to].push_back(buffer);
            buffer
        }

        fn receive(&mut self, rank: usize) -> Option<BufferId> {
            let (buffer, cell) = (self.posted[rank].pop_front()?, self.released[rank] % CELLS);
            self.released[rank] += 1;
            buffer.inspect(|&buffer| self.ranks[rank].keep(&self.areas[rank], cell, buffer))
        }

        fn addresses_in_use(&self) -> Vec<*mut u8> {
            let ids =
                self.ranks.iter().flat_map(|rank| rank.held).chain(self.posted.iter().flatten().flatten().copied());
            ids.map(|id| SwapArea::locate(id, |rank| &*self.areas[rank])).collect()
        }
    }

    proptest! {
        #[test]
        fn no_buffer_ever_has_two_owners(steps in prop::collection::vec((0..RANKS, 0..RANKS, 0..4), 0..300)) {
            let mut job = Job::new();
            for (from, to, kind) in steps {
                _ = if from == to || kind == 0 { job.receive(to) } else { job.send(from, to, kind > 1) };
                let addresses = job.addresses_in_use();
                prop_assert_eq!(addresses.iter().collect::<HashSet<_>>().len(), addresses.len());
            }
        }
    }

    #[test]
    fn each_rank_of_a_ring_sends_in_the_buffer_that_it_has_just_read() {
        let (mut job, mut read) = (Job::new(), None);
        for _ in 0..10 {
            let sent = [0, 1, 2].map(|rank| job.send(rank, (rank + 1) % RANKS, true).unwrap());
            assert_eq!(sent, read.unwrap_or(sent));
            read = Some([0, 1, 2].map(|rank| job.receive(rank).unwrap()));
        }
    }
}
