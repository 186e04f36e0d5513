//! The path for shared buffers. Ranks publish where their inputs are, and read each other's with no copy in between.

use super::abandon;
use super::large::LargeCall;
use super::method::Method;
use crate::comm::allocations::AllocationTable;
use crate::comm::blocks::Span;
use crate::comm::call::Call;
use crate::comm::tuning::{Choice, Kind};
use crate::platform::kernels::{self, Reduction, Sources, Stores};
use crate::types::error::{Result, error};

const INPUT_IS_SHARED: u64 = 1;
const OUTPUT_IS_SHARED: u64 = 2;
const IS_OUT_OF_PLACE: u64 = 4;

/// The addresses at which the other ranks' shared buffers are mapped in this process.
pub(super) struct PeerBuffers {
    /// For each rank, the block of its input that this rank reads.
    inputs: Sources,
    /// For each rank, its output. These are valid only with `has_outputs`.
    outputs: Sources,
    /// Whether a split reduction can read each rank's result from its output, and not from its slot.
    has_outputs: bool,
}

impl PeerBuffers {
    pub fn new(ranks: usize) -> Self {
        Self { inputs: Sources::new(ranks), outputs: Sources::new(ranks), has_outputs: false }
    }
}

impl LargeCall<'_> {
    /// Whether other ranks may read our input. That includes the root of a `reduce`, which sends nothing unless the
    /// work is split.
    fn is_read(&self) -> bool {
        self.pattern.sends || self.reduction.is_some()
    }

    /// Takes one round, in which all ranks learn whether the call can take this path. If so, this fills in `peers` and
    /// returns the kind of call for the tuner.
    pub(super) fn find_peer_buffers(
        &mut self,
        call: &Call<'_, '_>,
        table: &AllocationTable,
        peers: &mut PeerBuffers,
    ) -> Result<Option<Kind>> {
        let (rank, ranks, input) = (self.rank, self.ranks, self.input);
        let locate = |Span { ptr, len }: Span| if len == 0 { Some(0) } else { table.locate(ptr, len) };
        let input_location = if self.is_read() { locate(call.input.into()) } else { Some(0) };
        let output_location = locate(call.output.into());
        let flags = input_location.map_or(0, |_| INPUT_IS_SHARED)
            | output_location.map_or(0, |_| OUTPUT_IS_SHARED)
            | if call.in_place { 0 } else { IS_OUT_OF_PLACE };
        let block =
            |reader| input_location.unwrap_or(0) + (input.get(reader).ptr.addr() - call.input.ptr.addr()) as u64;
        self.rounds.publish_words([flags, output_location.unwrap_or(0)].into_iter().chain((0..ranks).map(block)))?;
        let mut of_all = flags;
        for peer in self.others(0..ranks) {
            of_all &= self.rounds.receive_word(peer, 0)?;
        }

        let (operation, is_anywhere_in_place) = (call.operation, of_all & IS_OUT_OF_PLACE == 0);
        let kind = match is_anywhere_in_place && operation.overwrites_what_others_need() {
            _ if of_all & INPUT_IS_SHARED == 0 => None,
            // Only a split reduction never overwrites what another rank has yet to read.
            true => operation.has_one_reduced_result().then_some(Kind::SharedInPlace),
            false => Some(Kind::Shared),
        };
        peers.has_outputs = operation.has_one_reduced_result() && call.root.is_none() && of_all & OUTPUT_IS_SHARED != 0;
        peers.inputs.list(ranks)[rank] = input.get(rank).ptr;
        let read = if self.reduction.is_some() { 0..self.pattern.terms } else { self.pattern.sources.clone() };
        for peer in self.others(if kind.is_some() { read } else { 0..0 }) {
            let bytes = if self.reduction.is_some() { input.get(rank).len } else { self.output.get(peer).len };
            let mut resolve = |word, bytes| {
                let location = self.rounds.receive_word(peer, word)?;
                let found = if bytes == 0 { Some(std::ptr::null()) } else { table.resolve(location, bytes) };
                found.ok_or_else(|| error!(Backend by peer, "rank {peer} names a shared buffer that is not there"))
            };
            peers.inputs.list(ranks)[peer] = resolve(2 + rank, bytes)?;
            peers.outputs.list(ranks)[peer] = resolve(1, if peers.has_outputs { bytes } else { 0 })?;
        }
        self.rounds.finish();
        Ok(kind)
    }

    /// Runs the collective by reading the other ranks' shared buffers.
    ///
    /// # Safety
    /// `peers` must have been filled in for this call, and the table of allocations must have stayed locked since.
    pub(super) unsafe fn read_directly(
        &mut self,
        root: Option<usize>,
        peers: &mut PeerBuffers,
        choice: Choice,
    ) -> Result<()> {
        let (rank, ranks, source_ranks) = (self.rank, self.ranks, self.pattern.sources.clone());
        self.result_stores = Stores::new(choice.streams_result);
        let (inputs, mut read) = (&*peers.inputs.list(ranks), source_ranks.clone());
        // SAFETY: each pointer was checked for as many bytes as are read from it. A peer writes to those only after it
        // has failed. They stay mapped then, and `check_peers` fails this call.
        unsafe {
            match self.reduction {
                Some(reduction) if Method::of(choice).splits() => {
                    self.split_directly(reduction, root, peers, 1 << choice.segment)?;
                    read = 0..ranks;
                }
                Some(_) if source_ranks.is_empty() => {}
                Some(reduction) => {
                    let Span { ptr, len } = self.output.get(rank);
                    reduction.fold(ptr, &inputs[source_ranks.clone()], len, source_ranks.len(), self.result_stores);
                }
                None => {
                    self.copy_own_block(0, usize::MAX);
                    for peer in self.others(source_ranks) {
                        let Span { ptr, len } = self.output.get(peer);
                        kernels::copy(ptr, inputs[peer], len, self.result_stores);
                    }
                }
            }
        }
        abandon::check_peers(self.rounds.map(), self.rounds.context(), self.others(read))?;
        // Finishing this round tells the others that we no longer read their buffers.
        self.rounds.finish();
        if self.is_read() { self.rounds.wait_for_all() } else { Ok(()) }
    }

    /// Runs a split reduction: each rank folds one block, a chunk in each round. A chunk of a block is overwritten only
    /// after its one reader has published the result for it, so this works in place.
    unsafe fn split_directly(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        peers: &mut PeerBuffers,
        width: usize,
    ) -> Result<()> {
        let (rank, ranks, has_outputs) = (self.rank, self.ranks, peers.has_outputs);
        let (input, output) = (self.input.cut_evenly(ranks), self.output.cut_evenly(ranks));
        for offset in (0..input.longest()).step_by(width) {
            let position = |owner| input.get(owner).window(offset, width).ptr.addr() - input.get(0).ptr.addr();
            let (own, own_output) = (input.get(rank).window(offset, width), output.get(rank).window(offset, width));
            let sources = self.sources.list(ranks);
            for (source, start) in sources.iter_mut().zip(peers.inputs.list(ranks)) {
                *source = start.wrapping_add(position(rank));
            }
            // SAFETY: the buffers are valid, as in `read_directly`. A slot is claimed before it is written, and read
            // only once it has arrived.
            unsafe {
                if root == Some(rank) {
                    reduction.fold(own_output.ptr, sources, own.len, ranks, self.result_stores);
                } else {
                    let slot = self.rounds.claim(0)?.data(width);
                    let result = if has_outputs { own_output.ptr } else { slot };
                    reduction.fold(result, sources, own.len, ranks, Stores::Cached);
                    self.rounds.publish(0);
                    kernels::copy(own_output.ptr, result, own_output.len, self.result_stores);
                }
                for peer in self.others(self.pattern.sources.clone()) {
                    let (slot, to) = (self.rounds.receive(peer)?.data(width), output.get(peer).window(offset, width));
                    let from =
                        if has_outputs { peers.outputs.list(ranks)[peer].wrapping_add(position(peer)) } else { slot };
                    kernels::copy(to.ptr, from, to.len, self.result_stores);
                }
            }
            self.rounds.finish();
        }
        Ok(())
    }
}
