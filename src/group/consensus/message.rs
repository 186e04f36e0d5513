//! The messages of a vote, and the values that they carry.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What one rank brings to the vote.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ShrinkInput {
    /// The ranks that the program wants left out. Nobody checks whether they can be reached.
    pub exclude: Vec<usize>,
    /// Ranks that may have caused the failure by their silence. Each is left out only if a majority cannot reach it.
    pub blamed: Vec<usize>,
    /// The context id that this rank has reserved for the new group.
    pub context_id: u64,
    /// Whether this rank has connected the group that the last decision made.
    pub is_ready: bool,
}

/// The value that a vote agrees on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decision {
    /// The ranks of the old group that go on, in rank order, each with its new context id.
    pub members: Vec<(usize, u64)>,
    /// Whether every candidate is still here and is ready, so that the last decision stands.
    pub is_settled: bool,
}

/// All that a rank has promised and accepted. Its neighbours hear of each change before anyone can act on it, so a rank
/// that sees it go can pass this on in place of its promise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AcceptorState {
    /// The latest round that the rank has entered, which Paxos calls the promised ballot number.
    pub round: u64,
    pub accepted: Option<(u64, Decision)>,
}

/// Which of the other candidates a rank can reach.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reachability {
    /// The suspected ranks that have answered.
    pub reachable: BTreeSet<usize>,
    /// The suspected ranks that are silent, and all those in `lost`.
    pub unreachable: BTreeSet<usize>,
    /// The unreachable ranks that it is no use to wait for, because their port is closed or the host timeout has
    /// passed.
    pub lost: BTreeSet<usize>,
    pub gone: BTreeMap<usize, AcceptorState>,
}

/// A rank's reply in the first phase of a round.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Promise {
    pub input: ShrinkInput,
    pub reachability: Reachability,
    pub accepted: Option<(u64, Decision)>,
}

/// The four messages of Paxos.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum PaxosMessage {
    /// Asks the receiver to send the leader of this round a promise, with a report on the suspected ranks.
    Prepare {
        round: u64,
        suspected: BTreeSet<usize>,
    },
    Promise {
        round: u64,
        promise: Promise,
    },
    /// Carries the leader's proposal.
    Accept {
        round: u64,
        decision: Decision,
    },
    Accepted {
        round: u64,
    },
}

impl PaxosMessage {
    pub(super) fn round(&self) -> u64 {
        use PaxosMessage::*;
        let (Prepare { round, .. } | Promise { round, .. } | Accept { round, .. } | Accepted { round }) = self;
        *round
    }

    /// Numbers the variants. A sender's message supersedes its earlier ones of the same kind.
    pub fn kind(&self) -> u8 {
        match self {
            Self::Prepare { .. } => 0,
            Self::Promise { .. } => 1,
            Self::Accept { .. } => 2,
            Self::Accepted { .. } => 3,
        }
    }
}
