//! Moves a large collective through the slots or the trays, a stretch at a time.

use std::ops::Range;

use super::large::Exchange;
use super::map::{self, SLOT_BYTES, Slot};
use super::method::Method;
use super::rounds::Rounds;
use super::trays::{self, Trays};
use crate::comm::blocks::Span;
use crate::comm::tuning::Choice;
use crate::platform::kernels::{self, Reduction, Stores};
use crate::types::error::Result;

/// How one round's data lies in a slot: a lane for each other rank, or one for all.
#[derive(Clone, Copy)]
pub(super) struct Lanes {
    count: usize,
    pub width: usize,
    /// If the lanes are in trays instead: the number of the call's first stretch.
    first_stretch: Option<u64>,
    /// The first rank that is given anything, and the one after the last.
    readers: (usize, usize),
}

impl Lanes {
    /// As wide as `longest` needs, and as the segment and a slot allow. A width is a whole number of elements of any type.
    #[inline]
    pub fn new(count: usize, longest: usize, choice: Choice) -> Self {
        let width = longest.max(1).next_multiple_of(if longest < 64 { 8 } else { 64 }).min(8.max(1 << choice.segment));
        let width = if width * count <= SLOT_BYTES { width } else { map::lane_bytes(count) };
        Self { count, width, first_stretch: None, readers: (0, 0) }
    }

    /// The number of the stretch that starts at `offset`, if it is in trays.
    #[inline]
    fn stretch(self, offset: usize) -> Option<u64> {
        self.first_stretch.map(|first| first + (offset / self.width) as u64)
    }

    /// What `writer` gave `reader` in this round, once that has arrived.
    #[inline(always)]
    fn receive(
        self,
        (rounds, trays): (&mut Rounds<'_>, &mut Trays),
        writer: usize,
        reader: usize,
        offset: usize,
    ) -> Result<*mut u8> {
        let slot = rounds.receive(writer)?;
        Ok(match self.stretch(offset) {
            Some(stretch) => rounds.map().tray(writer, reader, trays.empty(writer, stretch)),
            None => self.locate(slot, writer, reader),
        })
    }

    /// Where `writer` puts what is for `reader`.
    #[inline]
    pub fn locate(self, slot: &Slot, writer: usize, reader: usize) -> *mut u8 {
        let lane = if self.count == 1 { 0 } else { map::lane_of(writer, reader) };
        slot.data(self.count * self.width).wrapping_add(lane * self.width)
    }
}

impl Exchange<'_> {
    /// To be called once in a call, by every rank.
    #[inline]
    fn lanes(&mut self, is_personal: bool, readers: Range<usize>, longest: usize, choice: Choice) -> Lanes {
        let swaps = Method::of(choice).swaps();
        let lanes = Lanes::new(if is_personal || swaps { self.ranks - 1 } else { 1 }, longest, choice);
        let first_stretch = swaps.then(|| self.trays.begin(longest.max(1).div_ceil(lanes.width) as u64));
        Lanes { first_stretch, readers: (readers.start, readers.end), ..lanes }
    }

    /// Fills our lanes for the round `ahead` with the stretch of each block that starts at `offset`, and publishes them.
    #[inline]
    unsafe fn give(&mut self, lanes: Lanes, offset: usize, ahead: u64, stores: Stores) -> Result<()> {
        let slot = self.rounds.claim(ahead)?;
        for reader in self.others(lanes.readers.0..lanes.readers.1).take(lanes.count) {
            let Span { ptr, len } = self.input.get(reader).window(offset, lanes.width);
            let (to, is_cached) = match lanes.stretch(offset) {
                Some(stretch) => self.rounds.claim_tray(self.trays, reader, stretch, ahead)?,
                None => (lanes.locate(slot, self.rank, reader), false),
            };
            // SAFETY: the lane has been claimed, and a window is no wider.
            unsafe { kernels::copy(to, ptr, len, if is_cached { Stores::Cached } else { stores }) };
        }
        self.rounds.publish(ahead);
        Ok(())
    }

    /// Folds what every rank gave us in this round, in rank order.
    #[inline]
    unsafe fn fold(
        &mut self,
        reduction: Reduction,
        lanes: Lanes,
        offset: usize,
        to: *mut u8,
        stores: Stores,
    ) -> Result<()> {
        let (rank, own) = (self.rank, self.input.get(self.rank).window(offset, lanes.width));
        let sources = self.sources.list(self.pattern.terms);
        for (peer, source) in sources.iter_mut().enumerate() {
            let state = (&mut self.rounds, &mut *self.trays);
            *source = if peer == rank { own.ptr } else { lanes.receive(state, peer, rank, offset)? };
        }
        // SAFETY: every lane has arrived and stays until we finish the round. `to` is the caller's to write.
        unsafe { reduction.fold(to, sources, own.len, self.pattern.terms, stores) };
        Ok(())
    }

    /// Copies what the ranks that we take from gave us in this round.
    #[inline]
    unsafe fn take(&mut self, lanes: Lanes, offset: usize) -> Result<()> {
        for peer in self.others(self.pattern.sources.clone()) {
            let from = lanes.receive((&mut self.rounds, self.trays), peer, self.rank, offset)?;
            let Span { ptr, len } = self.output.get(peer).window(offset, lanes.width);
            // SAFETY: the lane stays until we finish the round, and the window is inside the output.
            unsafe { kernels::copy(ptr, from, len, self.result_stores.reading_peer(len)) };
        }
        Ok(())
    }

    /// Any collective, a stretch of every block in each round. A stretch is given before it is overwritten, so this
    /// works in place. `part` ends where the longest block does. With trays it has to start at 0.
    #[inline]
    pub unsafe fn through_slots(&mut self, part: Range<usize>, choice: Choice) -> Result<()> {
        let Range { start, end: longest } = part;
        let stores = Method::of(choice).stores(longest);
        let lanes = self.lanes(self.pattern.scatters, self.pattern.destinations.clone(), longest, choice);
        let lead = ((1 << choice.depth) - 1).min(lanes.first_stretch.map_or(u64::MAX, |_| trays::LEAD));
        let (mut offset, mut given, mut ahead, mut kept) = (start, start, 0, start);
        loop {
            // SAFETY: passed on from `run`.
            unsafe {
                while self.pattern.sends && given < longest.max(1) && ahead <= lead {
                    self.give(lanes, given, ahead, stores)?;
                    (given, ahead) = (given + lanes.width, ahead + 1);
                }
                match self.reduction {
                    Some(_) if self.pattern.sources.is_empty() => {}
                    Some(reduction) => {
                        let to = self.output.get(self.rank).window(offset, lanes.width).ptr;
                        self.fold(reduction, lanes, offset, to, self.result_stores)?;
                    }
                    None => {
                        if self.pattern.sends {
                            // Giving it has just brought it into the cache.
                            self.keep_own(offset, lanes.width);
                            kept = offset + lanes.width;
                        } else if let Some(peer) = self.others(self.pattern.sources.clone()).next() {
                            self.keep_own_until(peer, &mut kept);
                        }
                        self.take(lanes, offset)?;
                    }
                }
            }
            self.rounds.finish();
            (offset, ahead) = (offset + lanes.width, ahead.saturating_sub(1));
            if offset >= longest {
                if self.reduction.is_none() {
                    // SAFETY: passed on from `run`.
                    unsafe { self.keep_own(kept, usize::MAX) };
                }
                return Ok(());
            }
        }
    }

    /// `all_reduce` or `reduce` with the work split: each rank folds one block, and the next round spreads the results.
    pub unsafe fn split_reduction(&mut self, root: Option<usize>, choice: Choice) -> Result<()> {
        let Some(reduction) = self.reduction else { return Ok(()) };
        let stores = Method::of(choice).stores(self.input.bytes());
        (self.input, self.output) = (self.input.cut_evenly(self.ranks), self.output.cut_evenly(self.ranks));
        let longest = self.input.longest();
        let parts = self.lanes(true, 0..self.ranks, longest, choice);
        let results = Lanes { count: 1, first_stretch: None, ..parts };
        for offset in (0..longest.max(1)).step_by(parts.width) {
            let kept = self.output.get(self.rank).window(offset, parts.width);
            // SAFETY: passed on from `run`. The next round's slot is claimed before it is written.
            unsafe {
                if offset == 0 || choice.depth == 0 {
                    self.give(parts, offset, 0, stores)?;
                }
                // A stretch takes two rounds, so the ring has room for no deeper pipeline than this.
                if choice.depth > 0 && offset + parts.width < longest {
                    self.give(parts, offset + parts.width, 2, stores)?;
                }
                if root == Some(self.rank) {
                    self.fold(reduction, parts, offset, kept.ptr, self.result_stores)?;
                    self.rounds.finish();
                } else {
                    let shared = results.locate(self.rounds.claim(1)?, 0, 0);
                    let via_output = root.is_none() && stores.copies_to_peer();
                    if via_output {
                        self.fold(reduction, parts, offset, kept.ptr, Stores::Cached)?;
                        kernels::copy(shared, kept.ptr, kept.len, stores);
                    } else {
                        self.fold(reduction, parts, offset, shared, stores)?;
                    }
                    self.rounds.finish();
                    self.rounds.publish(0);
                    kernels::copy(kept.ptr, shared, if via_output { 0 } else { kept.len }, self.result_stores);
                }
                self.take(results, offset)?;
            }
            self.rounds.finish();
        }
        Ok(())
    }
}
