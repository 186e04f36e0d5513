//! How the members of a group are identified across the job.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// A rank of one group. Each node numbers its own context ids, and never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Member {
    /// The rank in the job.
    pub node: usize,
    pub context_id: u64,
}

/// The members of a group, by rank and by node.
pub(crate) struct Members {
    pub by_rank: Vec<Member>,
    ranks: HashMap<usize, usize>,
}

impl Members {
    pub fn new(by_rank: Vec<Member>) -> Self {
        Self { ranks: by_rank.iter().enumerate().map(|(rank, member)| (member.node, rank)).collect(), by_rank }
    }

    pub fn rank_of_node(&self, node: usize) -> Option<usize> {
        self.ranks.get(&node).copied()
    }

    pub fn rank_of(&self, member: Member) -> Option<usize> {
        self.rank_of_node(member.node).filter(|&rank| self.by_rank[rank] == member)
    }
}
