//! Moves a large collective through the slots or the pair buffers, one chunk of each block at a time.

use std::ops::Range;

use super::large::LargeCall;
use super::map::{self, Map, SLOT_BYTES, Slot};
use super::method::Method;
use super::nodes::Nodes;
use super::pair_buffers::{self, PairBuffers};
use super::rounds::Rounds;
use crate::comm::blocks::Span;
use crate::comm::tuning::Choice;
use crate::platform::kernels::{self, Reduction, Stores};
use crate::types::error::Result;

/// Where one round's chunks lie. A slot is cut into a section for each other rank, or has one section that all read.
#[derive(Clone, Copy)]
pub(super) struct ChunkLayout {
    /// The number of sections in a slot.
    count: usize,
    /// The bytes in a section, and so in a whole chunk.
    pub width: usize,
    /// The number of the call's first chunk, if the chunks go in pair buffers and not in the slot.
    first_chunk: Option<u64>,
    /// The first rank that is sent anything, and the one after the last.
    readers: (usize, usize),
}

impl ChunkLayout {
    /// Makes sections as wide as `longest` needs, within the tuner's segment length and the room in a slot. A width is
    /// a whole number of elements of any type. `count` is 1, or the number of other ranks.
    #[inline]
    pub fn new(map: &Map, count: usize, longest: usize, choice: Choice) -> Self {
        let width = longest.max(1).next_multiple_of(if longest < 64 { 8 } else { 64 }).min(8.max(1 << choice.segment));
        let width = width.min(if count == 1 { SLOT_BYTES } else { map.section_bytes() });
        Self { count, width, first_chunk: None, readers: (0, 0) }
    }

    /// The number of the chunk that starts at `offset`, if the chunks go in pair buffers.
    #[inline]
    fn chunk(self, offset: usize) -> Option<u64> {
        self.first_chunk.map(|first| first + (offset / self.width) as u64)
    }

    /// Waits for the chunk that `writer` sends to `reader` in this round, and returns its address.
    #[inline(always)]
    fn receive(
        self,
        (rounds, pair_buffers): (&mut Rounds<'_>, &mut PairBuffers),
        writer: usize,
        reader: usize,
        offset: usize,
    ) -> Result<*mut u8> {
        let slot = rounds.receive(writer)?;
        Ok(match self.chunk(offset) {
            Some(chunk) => rounds.map().pair_buffer(writer, reader, pair_buffers.for_receive(writer, chunk)),
            None => self.locate(rounds.map(), slot, writer, reader),
        })
    }

    /// The section of `writer`'s slot that holds the chunk for `reader`.
    #[inline]
    pub fn locate(self, map: &Map, slot: &Slot, writer: usize, reader: usize) -> *mut u8 {
        let section = if self.count == 1 { 0 } else { map::section_of(writer, reader) };
        map.slot_data(writer, slot, self.count * self.width).wrapping_add(section * self.width)
    }
}

impl LargeCall<'_> {
    /// Lays out the call's chunks. `is_per_reader` says that each reader gets different data. Every rank has to call
    /// this exactly once in a call, so that all number the chunks alike.
    #[inline]
    fn chunk_layout(
        &mut self,
        is_per_reader: bool,
        readers: Range<usize>,
        longest: usize,
        choice: Choice,
    ) -> ChunkLayout {
        let uses_pair_buffers = Method::of(choice).uses_pair_buffers();
        let count = if is_per_reader || uses_pair_buffers { self.ranks - 1 } else { 1 };
        let layout = ChunkLayout::new(self.rounds.map(), count, longest, choice);
        let first_chunk =
            uses_pair_buffers.then(|| self.pair_buffers.begin(longest.max(1).div_ceil(layout.width) as u64));
        ChunkLayout { first_chunk, readers: (readers.start, readers.end), ..layout }
    }

    /// Writes the chunk at `offset` of each reader's block, and publishes them for the round `ahead`.
    #[inline]
    unsafe fn send_chunks(&mut self, layout: ChunkLayout, offset: usize, ahead: u64, stores: Stores) -> Result<()> {
        let slot = self.rounds.claim(ahead)?;
        for reader in self.others(layout.readers.0..layout.readers.1).take(layout.count) {
            let Span { ptr, len } = self.input.get(reader).window(offset, layout.width);
            let (to, is_cached) = match layout.chunk(offset) {
                Some(chunk) => self.rounds.claim_pair_buffer(self.pair_buffers, reader, chunk, ahead)?,
                None => (layout.locate(self.rounds.map(), slot, self.rank, reader), false),
            };
            // SAFETY: the section or pair buffer has been claimed, and the window is no wider than it.
            unsafe { kernels::copy(to, ptr, len, if is_cached { Stores::Cached } else { stores }) };
        }
        self.rounds.publish(ahead);
        Ok(())
    }

    /// Folds the chunks that the ranks send us in this round into `to`, in rank order.
    #[inline]
    unsafe fn fold(
        &mut self,
        reduction: Reduction,
        layout: ChunkLayout,
        offset: usize,
        to: *mut u8,
        stores: Stores,
    ) -> Result<()> {
        let (rank, own) = (self.rank, self.input.get(self.rank).window(offset, layout.width));
        let sources = self.sources.list(self.pattern.terms);
        for (peer, source) in sources.iter_mut().enumerate() {
            let state = (&mut self.rounds, &mut *self.pair_buffers);
            *source = if peer == rank { own.ptr } else { layout.receive(state, peer, rank, offset)? };
        }
        // SAFETY: every chunk has arrived, and stays until we finish the round. The caller may write to `to`.
        unsafe { reduction.fold(to, sources, own.len, self.pattern.terms, stores) };
        Ok(())
    }

    /// Copies the chunks that the other ranks send us in this round into the output.
    #[inline]
    unsafe fn receive_chunks(&mut self, layout: ChunkLayout, offset: usize) -> Result<()> {
        for peer in self.others(self.pattern.sources.clone()) {
            let from = layout.receive((&mut self.rounds, self.pair_buffers), peer, self.rank, offset)?;
            let Span { ptr, len } = self.output.get(peer).window(offset, layout.width);
            // SAFETY: the chunk stays until we finish the round, and the window is inside the output.
            unsafe { kernels::copy(ptr, from, len, self.result_stores) };
        }
        Ok(())
    }

    /// Runs any collective, moving one chunk of every block in each round. A chunk is sent before it is overwritten, so
    /// this works in place.
    ///
    /// `part` is the range of bytes to move in each block. It ends where the longest block does, and with pair buffers
    /// it has to start at 0.
    #[inline]
    pub unsafe fn through_slots(&mut self, part: Range<usize>, choice: Choice) -> Result<()> {
        let Range { start, end: longest } = part;
        let stores = Method::of(choice).stores(longest);
        let layout = self.chunk_layout(self.pattern.scatters, self.pattern.destinations.clone(), longest, choice);
        let max_ahead = ((1 << choice.depth) - 1).min(layout.first_chunk.map_or(u64::MAX, |_| pair_buffers::MAX_AHEAD));
        let (mut offset, mut sent, mut ahead, mut copied) = (start, start, 0, start);
        loop {
            // SAFETY: the caller promises a validated call on host memory.
            unsafe {
                while self.pattern.sends && sent < longest.max(1) && ahead <= max_ahead {
                    self.send_chunks(layout, sent, ahead, stores)?;
                    (sent, ahead) = (sent + layout.width, ahead + 1);
                }
                match self.reduction {
                    Some(_) if self.pattern.sources.is_empty() => {}
                    Some(reduction) => {
                        let to = self.output.get(self.rank).window(offset, layout.width).ptr;
                        self.fold(reduction, layout, offset, to, self.result_stores)?;
                    }
                    None => {
                        if self.pattern.sends {
                            // Sending this chunk has just brought it into the cache.
                            self.copy_own_block(offset, layout.width);
                            copied = offset + layout.width;
                        } else if let Some(peer) = self.others(self.pattern.sources.clone()).next() {
                            self.copy_own_block_until(peer, &mut copied);
                        }
                        self.receive_chunks(layout, offset)?;
                    }
                }
            }
            self.rounds.finish();
            (offset, ahead) = (offset + layout.width, ahead.saturating_sub(1));
            if offset >= longest {
                if self.reduction.is_none() {
                    // SAFETY: the caller promises a validated call on host memory.
                    unsafe { self.copy_own_block(copied, usize::MAX) };
                }
                return Ok(());
            }
        }
    }

    /// Runs a broadcast that crosses to each NUMA node once. On every node but the root's, one rank copies each chunk
    /// to its own slot in the same round, and the others read it from there.
    #[inline(never)]
    pub unsafe fn relay_broadcast(&mut self, nodes: &Nodes, bytes: usize, choice: Choice) -> Result<()> {
        let (rank, root) = (self.rank, self.pattern.sources.start);
        if !nodes.is_relay(rank, root) {
            let source = nodes.source(rank, root);
            self.pattern.sources = source..source + 1;
            // SAFETY: the caller promises a validated broadcast on host memory, whose one block any rank can supply.
            return unsafe { self.through_slots(0..bytes, choice) };
        }
        let layout = self.chunk_layout(false, 0..0, bytes, choice);
        for offset in (0..bytes.max(1)).step_by(layout.width) {
            let Span { ptr, len } = self.output.get(root).window(offset, layout.width);
            let near = layout.locate(self.rounds.map(), self.rounds.claim(0)?, rank, 0);
            let far = layout.receive((&mut self.rounds, self.pair_buffers), root, rank, offset)?;
            // SAFETY: the root's chunk stays until we finish the round, and only we write our slot. The window is inside
            // the output, and no wider than a chunk.
            unsafe {
                kernels::copy(near, far, len, Method::of(choice).stores(bytes));
                self.rounds.publish(0);
                kernels::copy(ptr, near, len, self.result_stores);
            }
            self.rounds.finish();
        }
        Ok(())
    }

    /// Runs `all_reduce` or `reduce` as a reduce-scatter and a gather, chunk by chunk: each rank folds one block, and
    /// in the next round sends its result to the ranks that need it.
    pub unsafe fn split_reduction(&mut self, root: Option<usize>, choice: Choice) -> Result<()> {
        let Some(reduction) = self.reduction else { return Ok(()) };
        let stores = Method::of(choice).stores(self.input.bytes());
        (self.input, self.output) = (self.input.cut_evenly(self.ranks), self.output.cut_evenly(self.ranks));
        let longest = self.input.longest();
        let parts = self.chunk_layout(true, 0..self.ranks, longest, choice);
        let results = ChunkLayout { count: 1, first_chunk: None, ..parts };
        for offset in (0..longest.max(1)).step_by(parts.width) {
            let own_output = self.output.get(self.rank).window(offset, parts.width);
            // SAFETY: the caller promises a validated call on host memory. The next round's slot is claimed before it
            // is written.
            unsafe {
                if offset == 0 || choice.depth == 0 {
                    self.send_chunks(parts, offset, 0, stores)?;
                }
                // A chunk takes two rounds, so the ring has room for no deeper pipeline than this.
                if choice.depth > 0 && offset + parts.width < longest {
                    self.send_chunks(parts, offset + parts.width, 2, stores)?;
                }
                if root == Some(self.rank) {
                    self.fold(reduction, parts, offset, own_output.ptr, self.result_stores)?;
                    self.rounds.finish();
                } else {
                    let shared = results.locate(self.rounds.map(), self.rounds.claim(1)?, self.rank, 0);
                    let via_output = root.is_none() && stores.folds_locally_first();
                    if via_output {
                        self.fold(reduction, parts, offset, own_output.ptr, Stores::Cached)?;
                        kernels::copy(shared, own_output.ptr, own_output.len, stores);
                    } else {
                        self.fold(reduction, parts, offset, shared, stores)?;
                    }
                    self.rounds.finish();
                    self.rounds.publish(0);
                    kernels::copy(
                        own_output.ptr,
                        shared,
                        if via_output { 0 } else { own_output.len },
                        self.result_stores,
                    );
                }
                self.receive_chunks(results, offset)?;
            }
            self.rounds.finish();
        }
        Ok(())
    }
}
