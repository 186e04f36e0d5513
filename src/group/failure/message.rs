//! What the ranks' control threads say to each other.

use serde::{Deserialize, Serialize};

use super::members::Member;
use crate::group::consensus::{AcceptorState, Decision, PaxosMessage};
use crate::types::error::Error;
use crate::types::signature::Signature;

/// What the dialling side sends first on a control link.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct LinkHeader {
    /// Counts the sender's links to the receiver. A link supersedes those before it.
    pub serial: u64,
    /// How many packets the sender has ever queued for the receiver. Those not yet acknowledged follow.
    pub packets: u64,
}

/// What follows the [`LinkHeader`]. Only the dialling side writes on a control link, so it never closes one with unread
/// input, which would reset the connection. A rank that is killed therefore ends each of its links with a FIN, after
/// all it has sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The sender has read the reply that accepted the link, which was its only input there.
    Ready,
    /// A packet with its number, counted from 0. It is sent again on each new link until it is acknowledged.
    Packet(u64, Packet),
    /// How many packets have arrived from the other side.
    Ack(u64),
}

/// What one node sends another, reliably and in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Packet {
    /// Only needs acknowledging, which shows that the receiver is responsive.
    Ping,
    /// Tells a clean exit from a death.
    Goodbye,
    /// The sender no longer knows how it voted in its groups up to this context id.
    Forgotten { context_id: u64 },
    /// A message from the sender's group with the context id `from`, to the receiver's with the context id `to`.
    Message { from: u64, to: u64, message: Box<Message> },
}

/// A control message from one group member to another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    Payload(Payload),
    Notice(Notice),
    /// A message of the vote with the given number, in a `shrink`.
    Shrink(u32, VoteMessage),
    /// The sender has left the group. `calls` are its last collectives, or `None` if it has forgotten the group since.
    Leave {
        calls: Option<Vec<Signature>>,
    },
}

/// Which members of a group a [`Message`] goes to.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Rank(usize),
    /// The members that this rank has ever written to.
    Neighbours,
}

/// A message about one vote.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum VoteMessage {
    Paxos(PaxosMessage),
    /// Tells the sender's neighbours what it has promised and accepted.
    State(AcceptorState),
    /// Spreads the decision of the vote.
    Commit(Decision),
}

/// The messages that the failure machine carries for others, without acting on their contents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Payload {
    /// One step of an exchange between all ranks.
    Exchange {
        serial: u64,
        items: Vec<Vec<u8>>,
    },
    /// A rank that has waited long sends this with its last collectives. The receiver compares them with its own and
    /// answers with its status.
    StatusRequest {
        calls: Vec<Signature>,
    },
    Status(Status),
    /// A message of the backend's own.
    Protocol(Vec<u8>),
}

/// A failure, as it spreads from rank to rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Notice {
    /// The rank of the group that first reported the failure.
    pub origin: usize,
    #[serde(with = "crate::types::error::wire")]
    pub error: Error,
    pub scope: Scope,
    /// The node whose silence the origin blames. The origin may be the one that is cut off, so each rank checks.
    pub suspect: Option<usize>,
}

/// Which calls a failure ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Scope {
    Everyone,
    /// The origin has stopped in good order, or needed a rank that had. That fails only the calls which in turn need
    /// the origin, and the collectives that it has not done its part in.
    Dependants {
        first_missed: u64,
    },
}

/// What a rank tells another that has asked what it is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub last_collective: Option<Signature>,
    pub wait_state: WaitState,
    /// Whether the rank's current call has moved data a moment ago.
    pub is_flowing: bool,
}

/// What a rank is waiting for, if anything.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum WaitState {
    NotWaiting,
    /// The rank waits for this member in a call, of this group or of another.
    WaitingFor(Member),
    /// The rank has a posted transfer with this member, which may or may not be what holds its program up.
    WaitingForPosted(Member),
    WaitingForAny,
    WaitingForDevice,
    /// A call of the rank has failed, and the rank has made none in this group since.
    GaveUp(#[serde(with = "crate::types::error::wire")] Error),
}
