//! A barrier or small all_reduce whose cache lines moved grow with the number of ranks, and not with its square.
//!
//! The inputs go up a tree to rank 0, which folds them and publishes one result for all to read. That takes one round,
//! in which a rank publishes its slot only after its children have, and after checking their signatures. A parent
//! passes its children's inputs on unfolded, so the result has the same bits as with any other method.

use super::rounds::Rounds;
use crate::platform::kernels::{self, Reduction, Sources, Stores};
use crate::types::error::Result;

/// The base-2 logarithm of the tree's radix. A core can have about as many reads of other caches under way as that.
const RADIX_BITS: u32 = 3;
/// Longer inputs do not share cache lines, so packing them would save rank 0 nothing. It then reads them all itself.
const PACKED_UP_TO: usize = 32;

/// The number of ranks in the subtree of `rank`, for inputs of `bytes`. They are `rank` and those that follow it.
#[inline]
fn subtree_len(rank: usize, ranks: usize, bytes: usize) -> usize {
    match rank {
        0 => ranks,
        _ if bytes > PACKED_UP_TO => 1,
        _ => (1 << (rank.trailing_zeros() / RADIX_BITS * RADIX_BITS)).min(ranks - rank),
    }
}

/// Folds all ranks' inputs into every output. With no `reduction` and no bytes, this is a barrier.
///
/// # Safety
/// The two buffers must hold `bytes` bytes, which must fit a slot. They must be aligned for `reduction`, and either the
/// same or disjoint.
pub(super) unsafe fn all_reduce(
    rounds: &mut Rounds<'_>,
    sources: &mut Sources,
    reduction: Option<Reduction>,
    (input, output): (*const u8, *mut u8),
    bytes: usize,
) -> Result<()> {
    let (rank, ranks) = (rounds.context().rank(), rounds.context().size());
    let (slot, inputs) = (rounds.claim(0)?, sources.list(subtree_len(rank, ranks, bytes)));
    inputs[0] = input;
    // Nothing is written until all children have arrived, since another rank is polling the slot's first line.
    let mut next = 1;
    while next < inputs.len() {
        let count = subtree_len(rank + next, ranks, bytes);
        let packed = rounds.receive(rank + next)?.data(count * bytes);
        for (index, input) in inputs[next..next + count].iter_mut().enumerate() {
            *input = packed.wrapping_add(index * bytes);
        }
        next += count;
    }
    let sent_bytes = if rank == 0 { bytes } else { inputs.len() * bytes };
    let sent = slot.data(sent_bytes);
    // SAFETY: the caller's promise. Our slot is claimed, and has room for a packed input from every rank. The others'
    // slots stay unchanged until we finish the round.
    unsafe {
        if rank == 0 {
            if let Some(reduction) = reduction {
                reduction.fold(output, inputs, bytes, ranks, Stores::Cached);
            }
            kernels::copy(sent, output, bytes, Stores::Cached);
        } else {
            for (index, &input) in inputs.iter().enumerate() {
                kernels::copy(sent.add(index * bytes), input, bytes, Stores::Cached);
            }
        }
        rounds.publish(0);
        rounds.prefetch_slot(sent_bytes);
        if rank != 0 {
            kernels::copy(output, rounds.receive(0)?.data(bytes), bytes, Stores::Cached);
        }
    }
    rounds.finish_after_all_entered();
    Ok(())
}

const _: () = assert!(PACKED_UP_TO * crate::bootstrap::config::MAX_RANKS <= super::map::SLOT_BYTES);
