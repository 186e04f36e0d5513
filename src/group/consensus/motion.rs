//! What the ranks say to each other in a vote.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What one rank brings to the vote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Ballot {
    /// The program's own choice, which nobody checks.
    pub exclude: Vec<usize>,
    /// Ranks that may have caused the failure by their silence. Each is left out only if a majority cannot reach it.
    pub blamed: Vec<usize>,
    /// Where this rank would sit in the new group.
    pub context_id: u64,
    /// Whether it has connected the group that the last decision made.
    pub is_ready: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// Ranks and their context ids, in rank order.
    pub members: Vec<(usize, u64)>,
    /// Every candidate is still here and is ready, so the last decision stands.
    pub is_settled: bool,
}

/// All that a rank has promised and accepted. Its neighbours hear of each change before anyone can act on it, so whoever
/// sees the rank go can vote in its place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub round: u64,
    pub accepted: Option<(u64, Decision)>,
}

/// What a voter can see of the other candidates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    /// Of the ranks in doubt, those that answer it.
    pub heard: BTreeSet<usize>,
    pub unheard: BTreeSet<usize>,
    /// The unheard ranks that it is no use to wait for.
    pub lost: BTreeSet<usize>,
    pub gone: BTreeMap<usize, Record>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub ballot: Ballot,
    pub report: Report,
    pub accepted: Option<(u64, Decision)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Motion {
    /// Asks for a vote in this round, to be sent to its leader, and for a report on the ranks in doubt.
    Summon {
        round: u64,
        doubted: BTreeSet<usize>,
    },
    Vote {
        round: u64,
        vote: Vote,
    },
    Propose {
        round: u64,
        decision: Decision,
    },
    Accept {
        round: u64,
    },
}

impl Motion {
    pub(super) fn round(&self) -> u64 {
        use Motion::*;
        let (Summon { round, .. } | Vote { round, .. } | Propose { round, .. } | Accept { round }) = self;
        *round
    }

    /// A sender's motion outdates its earlier ones of the same kind.
    pub fn kind(&self) -> u8 {
        match self {
            Self::Summon { .. } => 0,
            Self::Vote { .. } => 1,
            Self::Propose { .. } => 2,
            Self::Accept { .. } => 3,
        }
    }
}
