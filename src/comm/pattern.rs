use std::ops::Range;

use crate::comm::call::Call;
use crate::types::operation::Operation;

/// Who gives and who takes in a collective, as one rank sees it.
pub(crate) struct Pattern {
    pub rank: usize,
    pub ranks: usize,
    /// Whether this rank has anything for others.
    pub gives: bool,
    /// Whether each rank gets a block of its own, rather than all the same one.
    pub personal: bool,
    /// The ranks that this one takes from, which may include itself.
    pub takes: Range<usize>,
}

impl Pattern {
    #[inline]
    pub fn of(call: &Call<'_, '_>, rank: usize, ranks: usize) -> Self {
        use Operation::*;
        let (gives, takes) = match (call.operation, call.root) {
            (Broadcast | Scatter | ScatterV, Some(root)) => (rank == root, root..root + 1),
            (_, Some(root)) => (rank != root, if rank == root { 0..ranks } else { 0..0 }),
            (_, None) => (true, 0..ranks),
        };
        let personal =
            matches!(call.operation, Scatter | ScatterV | AllToAll | AllToAllV | ReduceScatter | ReduceScatterV);
        Self { rank, ranks, gives, personal, takes }
    }
}
