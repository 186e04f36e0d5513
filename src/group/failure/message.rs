//! What the ranks' control threads say to each other.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::group::consensus::{Decision, Motion, Record};
use crate::types::error::Error;
use crate::types::signature::Signature;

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

/// What the caller says first on a control link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Greeting {
    /// Counts the caller's links to this node. A link outdates those before it.
    pub serial: u64,
    /// How many packets the caller has ever had for this node. Those not yet acknowledged follow.
    pub packets: u64,
}

/// What follows the greeting. Only the caller writes on a control link, so it never closes one with unread input, which
/// would reset the connection. A rank that is killed therefore ends each of its links with a FIN, after all it has sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The caller has read its welcome, which was the only input on the link.
    Ready,
    /// Numbered from 0, and sent again on each new link until it is acknowledged.
    Packet(u64, Packet),
    /// How many packets have arrived from the other side.
    Ack(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    Ping,
    /// Tells a clean exit from a death.
    Goodbye,
    /// The sender no longer knows how it voted in its groups up to this context id.
    Forgotten {
        context_id: u64,
    },
    /// Between two context ids.
    Letter {
        from: u64,
        to: u64,
        message: Box<Message>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Post(Post),
    Notice(Notice),
    /// Part of the vote with that number in a `shrink`.
    Shrink(u32, Voting),
    /// The sender has left the group. It no longer knows its last calls if that was a while ago.
    Bye {
        calls: Option<Vec<Signature>>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Voting {
    Motion(Motion),
    Record(Record),
    Commit(Decision),
}

/// The messages that the machine only carries.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Post {
    /// One step of an exchange between all ranks.
    Parcel {
        serial: u64,
        items: Vec<Vec<u8>>,
    },
    /// From a rank that has waited long. The receiver compares these calls with its own and answers with its status.
    Ask {
        calls: Vec<Signature>,
    },
    Status(Status),
    /// A message of the backend's own.
    Protocol(Vec<u8>),
}

/// A failure, as it spreads from rank to rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub origin: usize,
    #[serde(with = "crate::types::error::wire")]
    pub error: Error,
    pub reach: Reach,
    /// The node whose silence the origin blames. The origin may be the one that is cut off, so each rank checks.
    pub accused: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reach {
    Everyone,
    /// The origin has stopped in good order, or needed a rank that had. That fails only the calls which in turn need
    /// the origin, and the collectives that it has not done its part in.
    Dependants {
        first_missed: u64,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub last_collective: Option<Signature>,
    pub doing: Doing,
    /// Whether its current call has moved data a moment ago.
    pub is_flowing: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Doing {
    Nothing,
    /// In a call, of this group or of another.
    WaitingFor(Member),
    /// For a posted transfer, which may or may not be what holds the program up.
    Expecting(Member),
    WaitingForAny,
    WaitingForDevice,
    /// A call has failed, and it has made none in this group since.
    GaveUp(#[serde(with = "crate::types::error::wire")] Error),
}
