//! Whom a rank sends to and receives from in a collective.

use std::ops::Range;

use crate::comm::call::Call;

/// One rank's part in a collective, worked out from the operation's [`Flow`](crate::types::operation::Flow).
pub(crate) struct Pattern {
    pub rank: usize,
    pub ranks: usize,
    /// The ranks whose inputs go into this rank's output, which may include this rank.
    pub sources: Range<usize>,
    /// The ranks whose outputs this rank's input goes into, which may include this rank.
    pub destinations: Range<usize>,
    /// Whether any destination is another rank.
    pub sends: bool,
    /// Whether each destination gets a block of its own, rather than all the same one.
    pub scatters: bool,
    /// A reduction on this rank combines the ranks `0..terms`.
    pub terms: usize,
}

impl Pattern {
    #[inline]
    pub fn of(call: &Call<'_, '_>, rank: usize, ranks: usize) -> Self {
        let (flow, root) = (call.operation.flow(), call.root.unwrap_or(0));
        let (sources, destinations) = (flow.sources(rank, ranks, root), flow.destinations(rank, ranks, root));
        let sends = destinations.len() > usize::from(destinations.contains(&rank));
        let (scatters, terms) = (call.operation.shape().has_blocks().0, flow.terms(rank, ranks));
        Self { rank, ranks, sources, destinations, sends, scatters, terms }
    }
}
