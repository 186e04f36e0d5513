//! Runs a collective that has a choice of methods: the ranks agree on its lengths and on a method, and then take that
//! path. These are the large and the irregular collectives, and the small ones that may use the tree.

use super::cma::Cma;
use super::direct::PeerBuffers;
use super::large::LargeCall;
use super::map::SLOT_BYTES;
use super::method::{MANY_RANKS, Method, Methods, SMALL_BELOW};
use super::nodes::Nodes;
use super::{small, tree};
use crate::coll::tune::Tuner;
use crate::comm::allocations::Allocations;
use crate::comm::call::Call;
use crate::comm::tuning::{Case, Choice, Kind};
use crate::platform::kernels::{Reduction, Stores};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::Result;

/// The most bytes of the other ranks' slots that are faulted in, for each position in the ring. With many ranks, each
/// reads too little of the others' slots to be worth mapping them all.
const MOST_FAULTED_IN: usize = 2 << 20;

impl LargeCall<'_> {
    /// Runs the collective. `faulted` is the number of bytes at the start of each slot whose pages are already mapped.
    #[inline(never)]
    pub unsafe fn run(
        &mut self,
        call: &Call<'_, '_>,
        (methods, tuner): (Methods, &mut Tuner),
        (cma, allocations, nodes): (&Option<Cma>, &Allocations, &Nodes),
        (peers, faulted): (&mut PeerBuffers, &mut usize),
    ) -> Result<()> {
        let (operation, mut longest) = (call.operation, self.input.longest().max(self.output.longest()));
        if self.ranks == 1 {
            // SAFETY: the caller's promise.
            unsafe { self.copy_own_block(0, usize::MAX) };
            return Ok(());
        }
        if operation.is_irregular() {
            longest = self.agree_on_lengths(call.input.dtype.size())?;
        }
        let table = allocations.table().filter(|_| longest >= SMALL_BELOW);
        let shared = table.as_ref().map_or(Ok(None), |table| self.find_peer_buffers(call, table, peers))?;
        let slot_bytes_used =
            longest.saturating_mul(if self.pattern.scatters { self.ranks - 1 } else { 1 }).min(SLOT_BYTES);
        if slot_bytes_used > *faulted && longest >= SMALL_BELOW && shared.is_none() {
            *faulted = slot_bytes_used.next_power_of_two();
            self.fault_in(*faulted)?;
        }
        let case = Case::new(operation, shared.unwrap_or(Kind::Plain), longest);
        // SAFETY: the caller's promise. All ranks that pass the check of signatures take the same path.
        let execute = |this: &mut Self, choice| unsafe {
            match (Method::of(choice), shared) {
                (method @ (Method::Flat | Method::Tree), _) => this.run_small(call, method, longest),
                (Method::Relay, _) => {
                    this.result_stores = Stores::new(choice.streams_result);
                    this.relay_broadcast(nodes, longest, choice)
                }
                (_, Some(_)) => this.read_directly(call.root, peers, choice),
                (_, None) => this.run_on_private_buffers(call, longest, cma, choice),
            }
        };
        tuner.run((case, longest), |_| methods.space(case), self, Self::agree_on_max, execute)
    }

    /// Maps the first `bytes` of the slots. Page faults would otherwise count against whichever method the tuner tries
    /// first.
    #[cold]
    fn fault_in(&mut self, bytes: usize) -> Result<()> {
        self.rounds.map().fault_in(self.rank, bytes, true);
        // Owners go first, so that each page is near the core that writes it.
        self.agree_on_max(&mut [0])?;
        let peers = self.others(0..self.ranks).take(MOST_FAULTED_IN / bytes);
        peers.for_each(|peer| self.rounds.map().fault_in(peer, bytes, false));
        Ok(())
    }

    /// Runs a barrier, or an all_reduce of fewer than [`SMALL_BELOW`] `bytes`.
    #[inline(never)]
    unsafe fn run_small(&mut self, call: &Call<'_, '_>, method: Method, bytes: usize) -> Result<()> {
        let buffers = (call.input.ptr.cast_const(), call.output.ptr);
        // SAFETY: the caller promises a validated call on host memory, and one this small fits a slot.
        unsafe {
            match method {
                Method::Tree => tree::all_reduce(&mut self.rounds, self.sources, self.reduction, buffers, bytes),
                _ => small::run(&mut self.rounds, self.sources, call, &self.pattern, bytes),
            }
        }
    }

    /// Runs a call whose inputs are not all in shared buffers. If single copy cannot finish it, the slots do.
    #[inline]
    unsafe fn run_on_private_buffers(
        &mut self,
        call: &Call<'_, '_>,
        longest: usize,
        cma: &Option<Cma>,
        choice: Choice,
    ) -> Result<()> {
        let overwrites = call.in_place && call.operation.overwrites_what_others_need();
        let method = Method::of(choice);
        self.result_stores = Stores::new(choice.streams_result);
        // SAFETY: the caller promises a validated call on host memory.
        unsafe {
            match (cma.as_ref().filter(|_| method.is_single_copy(longest)), self.reduction) {
                (Some(cma), Some(reduction)) => {
                    let rest = self.single_copy_reduction(cma, reduction, longest, choice, call.in_place)?;
                    rest.map_or(Ok(()), |from| self.through_slots(from..longest, choice))
                }
                (Some(cma), None) if self.single_copy_blocks(cma, overwrites)? => Ok(()),
                _ if method.splits() => self.split_reduction(call.root, choice),
                _ => self.through_slots(0..longest, choice),
            }
        }
    }

    /// Takes one round, in which each of `times` becomes its maximum over all ranks. This is also a barrier.
    fn agree_on_max(&mut self, times: &mut [u64]) -> Result<()> {
        if self.ranks >= MANY_RANKS {
            let (max, bytes) = (Some(Reduction::new(DType::U64, ReduceOp::Max)), size_of_val(times));
            let words = times.as_mut_ptr().cast::<u8>();
            // SAFETY: the words are ours to write, and the few times of a trial fit a slot.
            return unsafe { tree::all_reduce(&mut self.rounds, self.sources, max, (words, words), bytes) };
        }
        self.rounds.publish_words(times.iter().copied())?;
        for peer in self.others(0..self.ranks) {
            for (at, time) in times.iter_mut().enumerate() {
                *time = self.rounds.receive_word(peer, at)?.max(*time);
            }
        }
        self.rounds.finish();
        Ok(())
    }

    /// Takes one round, in which ranks that know only their own lengths compare them. Returns the bytes in the longest
    /// block of any rank.
    fn agree_on_lengths(&mut self, element: usize) -> Result<usize> {
        let mut longest = self.input.longest();
        self.send_words(|block| block.len as u64, longest as u64)?;
        for peer in self.others(0..self.ranks) {
            let ((sent, their_longest), expected) = (self.receive_words(peer)?, self.output.get(peer).len);
            if self.pattern.sources.contains(&peer) && sent != expected as u64 {
                return Err(self.rounds.context().blame_length(peer, sent / element as u64, expected / element));
            }
            longest = longest.max(their_longest as usize);
        }
        self.rounds.finish();
        Ok(longest)
    }
}
