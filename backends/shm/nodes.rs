//! Which ranks share a NUMA node, and so which rank each one reads a relayed broadcast from.

use crate::group::context::Context;
use crate::types::error::Result;

/// For each rank, the lowest rank on its node. A rank whose node is unknown counts as alone on one.
pub(super) struct Nodes {
    lowest: Vec<usize>,
    has_relays: bool,
}

impl Nodes {
    /// Tells all ranks each other's nodes. They all call this together.
    pub fn agree(context: &Context, own: Option<u32>) -> Result<Self> {
        // A relay needs a root, itself and a neighbour.
        let nodes = if context.size() < 3 { vec![None; context.size()] } else { context.agree(Ok(own))? };
        let lowest_on = |node| nodes.iter().position(|&other| other == Some(node));
        let lowest: Vec<_> = (0..nodes.len()).map(|rank| nodes[rank].and_then(lowest_on).unwrap_or(rank)).collect();
        let are_several = nodes.iter().flatten().min() != nodes.iter().flatten().max();
        Ok(Self { has_relays: are_several && (0..nodes.len()).any(|rank| lowest[rank] != rank), lowest })
    }

    /// Whether the ranks are known to be on several nodes, of which some have several ranks.
    pub fn has_relays(&self) -> bool {
        self.has_relays
    }

    /// The rank from which `rank` reads a broadcast from `root`.
    pub fn source(&self, rank: usize, root: usize) -> usize {
        let lowest = self.lowest[rank];
        if lowest == rank || lowest == self.lowest[root] { root } else { lowest }
    }

    /// Whether `rank` passes a broadcast from `root` on to its neighbours.
    pub fn is_relay(&self, rank: usize, root: usize) -> bool {
        rank != root && (rank + 1..self.lowest.len()).any(|other| self.source(other, root) == rank)
    }
}
