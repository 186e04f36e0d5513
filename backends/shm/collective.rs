//! The direct paths. A rank writes its data once, and whoever needs it copies or folds it from there.

use std::ops::Range;

use super::Host;
use super::map::{SLOT_BYTES, Slot};
use super::method::{self, Method};
use super::ring::Ring;
use super::rounds::Rounds;
use crate::blocks::{Blocks, OffsetTables, Span};
use crate::call::Call;
use crate::error::Result;
use crate::group::Group;
use crate::kernels::{self, Reduction, Sources, Stores};
use crate::signature::Operation;
use crate::tune::Costs;

/// What a rank keeps between collectives.
pub(super) struct Collectives {
    ring: Ring,
    offsets: OffsetTables,
    sources: Sources,
}

/// One rank's part in one collective.
struct Exchange<'a> {
    rounds: Rounds<'a>,
    group: &'a Group,
    sources: &'a mut Sources,
    rank: usize,
    ranks: usize,
    input: Blocks<'a>,
    output: Blocks<'a>,
    /// Whether this rank has anything for others.
    gives: bool,
    /// Whether each rank gets a block of its own, rather than all the same one.
    personal: bool,
    /// The ranks that this one takes from, which may include itself.
    takes: Range<usize>,
    reduction: Option<Reduction>,
    result_stores: Stores,
}

impl Collectives {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { ring: Ring::new(rank, ranks), offsets: OffsetTables::new(ranks), sources: Sources::with_capacity(ranks) }
    }

    /// # Safety
    /// `call` must be a validated collective on host memory.
    #[inline]
    pub unsafe fn run(&mut self, host: &mut Host, group: &Group, call: &Call<'_, '_>) -> Result<()> {
        use Operation::*;
        let (rank, ranks, operation) = (group.rank(), group.size(), call.operation);
        let (input, output) = self.offsets.cut(call, ranks);
        if ranks == 1 {
            let Span { ptr, len } = output.get(0);
            // SAFETY: with one rank, validation leaves two equally long blocks, the same or apart.
            unsafe { kernels::copy(ptr, input.get(0).ptr, len, Stores::for_result(len)) };
            return Ok(());
        }
        let (gives, takes) = match (operation, call.root) {
            (Broadcast | Scatter | ScatterV, Some(root)) => (rank == root, root..root + 1),
            (_, Some(root)) => (rank != root, if rank == root { 0..ranks } else { 0..0 }),
            (_, None) => (true, 0..ranks),
        };
        let mut exchange = Exchange {
            rounds: Rounds::new(&mut self.ring, &host.map, group),
            group,
            sources: &mut self.sources,
            rank,
            ranks,
            input,
            output,
            gives,
            personal: matches!(operation, Scatter | ScatterV | AllToAll | AllToAllV | ReduceScatter | ReduceScatterV),
            takes,
            reduction: call.op.map(|op| Reduction::new(call.input.dtype, op)),
            result_stores: Stores::for_result(output.bytes()),
        };
        let mut longest = input.longest().max(output.longest());
        if operation.is_irregular() {
            longest = exchange.agree_on_lengths(call.input.dtype.size())?;
        }
        let choice = host.methods.choose(operation, call.op.is_some(), longest);
        let (method, overwrites) = (choice.method, call.in_place && matches!(operation, AllToAll | AllToAllV));
        // SAFETY: the call is validated, and all ranks that pass the check of signatures take the same path.
        unsafe {
            if matches!(operation, AllReduce | Reduce) && method::splits(longest, ranks) {
                exchange.split_reduction(call.root, method)?;
            } else if !(call.op.is_none() && method.lends(longest) && exchange.lend(host, overwrites)?) {
                exchange.through_slots(longest, method)?;
            }
        }
        host.methods.record(choice, |costs| exchange.sum_costs(costs))
    }
}

/// How one round's data lies in a slot: a lane for each other rank, or one for all.
#[derive(Clone, Copy)]
struct Lanes {
    count: usize,
    width: usize,
}

impl Lanes {
    /// As wide as `longest` needs and a slot allows. A width is a whole number of elements of any type.
    #[inline]
    fn new(count: usize, longest: usize) -> Self {
        let width = longest.max(1).next_multiple_of(if longest < 64 { 8 } else { 64 }).min(method::chunk(longest));
        if width * count <= SLOT_BYTES {
            return Self { count, width };
        }
        let most = SLOT_BYTES / count;
        Self { count, width: most - most % if most < 64 { 8 } else { 64 } }
    }

    /// Where `writer` puts what is for `reader`.
    #[inline]
    fn locate(self, slot: &Slot, writer: usize, reader: usize) -> *mut u8 {
        let lane = if self.count == 1 { 0 } else { reader - usize::from(reader > writer) };
        slot.data(self.count * self.width).wrapping_add(lane * self.width)
    }
}

impl Exchange<'_> {
    /// The other ranks of a range, starting after this one, so that not all turn to the same peer first.
    #[inline]
    fn others(&self, range: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        (range.start.max(self.rank + 1)..range.end).chain(range.start..range.end.min(self.rank))
    }

    /// Fills our slot with the stretch of each block that starts at `offset`, and publishes it.
    #[inline]
    unsafe fn give(&mut self, lanes: Lanes, offset: usize, stores: Stores) -> Result<()> {
        let slot = self.rounds.claim(0)?;
        for reader in self.others(0..self.ranks).take(lanes.count) {
            let Span { ptr, len } = self.input.get(reader).window(offset, lanes.width);
            // SAFETY: the slot is ours, and a window is no wider than its lane.
            unsafe { kernels::copy(lanes.locate(slot, self.rank, reader), ptr, len, stores) };
        }
        self.rounds.publish();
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
        for peer in self.others(0..self.ranks) {
            self.rounds.receive(peer)?;
        }
        let (rank, own) = (self.rank, self.input.get(self.rank).window(offset, lanes.width));
        let source = |peer| if peer == rank { own.ptr } else { lanes.locate(self.rounds.slot(peer), peer, rank) };
        let sources = self.sources.fill((0..self.ranks).map(|peer| source(peer).cast_const()));
        // SAFETY: every slot has arrived and stays until we finish the round. `to` is the caller's to write.
        unsafe { reduction.fold(to, sources, own.len, self.ranks, stores) };
        Ok(())
    }

    /// Copies what the ranks that we take from gave us in this round.
    #[inline]
    unsafe fn take(&mut self, lanes: Lanes, offset: usize) -> Result<()> {
        for peer in self.others(self.takes.clone()) {
            let from = lanes.locate(self.rounds.receive(peer)?, peer, self.rank);
            let Span { ptr, len } = self.output.get(peer).window(offset, lanes.width);
            // SAFETY: the slot stays until we finish the round, and the window is inside the output.
            unsafe { kernels::copy(ptr, from, len, self.result_stores) };
        }
        Ok(())
    }

    #[inline]
    unsafe fn keep_own(&self, offset: usize, limit: usize) {
        if self.takes.contains(&self.rank) {
            let Span { ptr, len } = self.output.get(self.rank).window(offset, limit);
            // SAFETY: validation found our two blocks equally long, and the same or apart.
            unsafe { kernels::copy(ptr, self.input.get(self.rank).window(offset, limit).ptr, len, self.result_stores) };
        }
    }

    /// Any collective, a stretch of every block in each round. A stretch is given before it is overwritten, so this
    /// works in place.
    #[inline]
    unsafe fn through_slots(&mut self, longest: usize, method: Method) -> Result<()> {
        let stores = method.stores(longest);
        let lanes = Lanes::new(if self.personal { self.ranks - 1 } else { 1 }, longest);
        let mut offset = 0;
        loop {
            // SAFETY: passed on from `run`.
            unsafe {
                if self.gives {
                    self.give(lanes, offset, stores)?;
                }
                match self.reduction {
                    Some(_) if self.takes.is_empty() => {}
                    Some(reduction) => {
                        let to = self.output.get(self.rank).window(offset, lanes.width).ptr;
                        self.fold(reduction, lanes, offset, to, self.result_stores)?;
                    }
                    None => {
                        self.keep_own(offset, lanes.width);
                        self.take(lanes, offset)?;
                    }
                }
            }
            self.rounds.finish();
            offset += lanes.width;
            if offset >= longest {
                return Ok(());
            }
        }
    }

    /// `all_reduce` or `reduce` with the work split: each rank folds one block, and the next round spreads the results.
    unsafe fn split_reduction(&mut self, root: Option<usize>, method: Method) -> Result<()> {
        let Some(reduction) = self.reduction else { return Ok(()) };
        let stores = method.stores(self.input.bytes());
        (self.input, self.output) = (self.input.cut_evenly(self.ranks), self.output.cut_evenly(self.ranks));
        let longest = self.input.longest();
        let parts = Lanes::new(self.ranks - 1, longest);
        let results = Lanes { count: 1, ..parts };
        for offset in (0..longest.max(1)).step_by(parts.width) {
            let kept = self.output.get(self.rank).window(offset, parts.width);
            // SAFETY: passed on from `run`. The next round's slot is claimed before it is written.
            unsafe {
                self.give(parts, offset, stores)?;
                if root == Some(self.rank) {
                    self.fold(reduction, parts, offset, kept.ptr, self.result_stores)?;
                    self.rounds.finish();
                } else {
                    let shared = results.locate(self.rounds.claim(1)?, 0, 0);
                    // What was streamed out of the cache is slow to read back, so that goes through the output.
                    let via_output = root.is_none() && stores == Stores::Streaming;
                    if via_output {
                        self.fold(reduction, parts, offset, kept.ptr, Stores::Cached)?;
                        kernels::copy(shared, kept.ptr, kept.len, stores);
                    } else {
                        self.fold(reduction, parts, offset, shared, stores)?;
                    }
                    self.rounds.finish();
                    self.rounds.publish();
                    kernels::copy(kept.ptr, shared, if via_output { 0 } else { kept.len }, self.result_stores);
                }
                self.take(results, offset)?;
            }
            self.rounds.finish();
        }
        Ok(())
    }

    /// Publishes a word for all ranks, and one about each rank's block.
    fn give_words(&mut self, word: impl Fn(Span) -> u64, common: u64) -> Result<()> {
        let input = self.input;
        self.rounds.publish_words([common].into_iter().chain((0..self.ranks).map(|reader| word(input.get(reader)))))
    }

    /// The word that `peer` published about our block, and the one for all.
    fn take_words(&mut self, peer: usize) -> Result<(u64, u64)> {
        Ok((self.rounds.receive_word(peer, 1 + self.rank)?, self.rounds.receive_word(peer, 0)?))
    }

    /// A round in which all ranks learn the sum of their timings.
    fn sum_costs(&mut self, mut costs: Costs) -> Result<Costs> {
        self.rounds.publish_words(costs.into_iter())?;
        for peer in self.others(0..self.ranks) {
            for (method, sum) in costs.iter_mut().enumerate() {
                *sum = sum.wrapping_add(self.rounds.receive_word(peer, method)?);
            }
        }
        self.rounds.finish();
        Ok(costs)
    }

    /// A round in which ranks that know only their own lengths compare them, and all learn the longest.
    fn agree_on_lengths(&mut self, element: usize) -> Result<usize> {
        let mut longest = self.input.longest();
        self.give_words(|block| block.len as u64, longest as u64)?;
        for peer in self.others(0..self.ranks) {
            let ((sent, their_longest), expected) = (self.take_words(peer)?, self.output.get(peer).len);
            if self.takes.contains(&peer) && sent != expected as u64 {
                return Err(self.group.blame_length(peer, sent / element as u64, expected / element));
            }
            longest = longest.max(their_longest as usize);
        }
        self.rounds.finish();
        Ok(longest)
    }

    /// A round in which ranks read each other's own buffers. `overwrites` is for an all-to-all in place, which would
    /// change what others are reading. If any rank has one, all of them return false and nothing is moved.
    unsafe fn lend(&mut self, host: &Host, overwrites: bool) -> Result<bool> {
        let Some(lending) = &host.lending else { return Ok(false) };
        if self.gives {
            self.give_words(|block| block.ptr.expose_provenance() as u64, overwrites.into())?;
        }
        let mut possible = !overwrites;
        if possible {
            // SAFETY: passed on from `run`. In place, which only the ranks that take all can be, this copies nothing.
            unsafe { self.keep_own(0, usize::MAX) };
        }
        for peer in self.others(self.takes.clone()) {
            possible &= self.take_words(peer)?.1 == 0;
        }
        for peer in self.others(if possible { self.takes.clone() } else { 0..0 }) {
            let (address, _) = self.take_words(peer)?;
            // SAFETY: a block of the validated output.
            lending.fetch(&host.map, self.group, peer, address, unsafe { &mut *self.output.get(peer).raw_bytes() })?;
        }
        self.rounds.finish();
        if self.gives && possible {
            self.rounds.settle()?;
        }
        Ok(possible)
    }
}
