//! The path for a small, regular collective, where every instruction shows in the latency. A rank puts its whole input
//! in its slot, and each of the others reads its own part of that.

use super::method::{self, FLAT_BELOW};
use super::rounds::Rounds;
use crate::comm::call::Call;
use crate::comm::pattern::Pattern;
use crate::platform::kernels::{self, Reduction, Sources, Stores};
use crate::types::error::Result;
use crate::types::operation::{Lengths, Operation, Shape};

/// For each operation, the bytes in a block below which a call takes this path without asking the tuner.
pub(super) struct Limits([usize; Operation::ALL.len()]);

impl Limits {
    pub fn new(ranks: usize) -> Self {
        let limit = |operation| if method::has_tree(operation, ranks) { 0 } else { FLAT_BELOW.div_ceil(ranks) };
        Self(std::array::from_fn(|index| limit(Operation::ALL[index])))
    }
}

/// The bytes in one block, if the call is within `limits`. All ranks that agree on the call get the same answer.
#[inline]
pub(super) fn block_bytes(call: &Call<'_, '_>, pattern: &Pattern, limits: &Limits) -> Option<usize> {
    let block = match call.operation.shape() {
        Shape::NoBuffers | Shape::Whole | Shape::Gathers(Lengths::Equal) => call.input.bytes(),
        Shape::Scatters(Lengths::Equal) => call.output.bytes(),
        Shape::Exchanges(Lengths::Equal) => call.input.bytes() / pattern.ranks,
        Shape::Gathers(_) | Shape::Scatters(_) | Shape::Exchanges(_) => return None,
    };
    (block < limits.0[call.operation as usize]).then_some(block)
}

/// # Safety
/// `call` must be validated and in host memory, its blocks must all have `block` bytes, and its input must fit a slot.
#[inline(always)]
pub(super) unsafe fn run(
    rounds: &mut Rounds<'_>,
    sources: &mut Sources,
    call: &Call<'_, '_>,
    pattern: &Pattern,
    block: usize,
) -> Result<()> {
    let &Pattern { rank, ranks, sends, scatters, terms, sources: ref source_ranks, .. } = pattern;
    let (input, output) = (call.input.ptr, call.output.ptr);
    let (sent_bytes, our_part) = if scatters { (block * ranks, block * rank) } else { (block, 0) };
    // SAFETY: a sender has an input of `sent_bytes` bytes, which fits a slot, and a receiver has an output with a block
    // for each rank that it copies from. A slot stays unchanged until the round is finished. In place, our own block is
    // both its source and its destination, and all others were sent before they are overwritten.
    unsafe {
        if sends {
            kernels::copy(rounds.claim(0)?.data(sent_bytes), input, sent_bytes, Stores::Cached);
            rounds.publish(0);
        }
        rounds.prefetch_slot(sent_bytes);
        let own = input.wrapping_add(our_part);
        match call.op {
            Some(_) if source_ranks.is_empty() => {}
            Some(op) => {
                let reduction = Reduction::new(call.input.dtype, op);
                let sources = sources.list(terms);
                for (peer, source) in sources.iter_mut().enumerate() {
                    *source = if peer == rank { own } else { rounds.receive(peer)?.data(sent_bytes).add(our_part) };
                }
                reduction.fold(output, sources, block, terms, Stores::Cached);
            }
            None => {
                let to = |peer: usize| output.wrapping_add((peer - source_ranks.start) * block);
                if source_ranks.contains(&rank) {
                    kernels::copy(to(rank), own, block, Stores::Cached);
                }
                for peer in source_ranks.clone().filter(|&peer| peer != rank) {
                    kernels::copy(
                        to(peer),
                        rounds.receive(peer)?.data(sent_bytes).add(our_part),
                        block,
                        Stores::Cached,
                    );
                }
            }
        }
    }
    rounds.finish();
    Ok(())
}
