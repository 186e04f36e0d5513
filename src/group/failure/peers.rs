//! The ranks of the job that this one has talked to, and the clock and timeouts by which it judges them.

use std::collections::BTreeMap;
use std::time::Duration;

use super::members::Member;
use super::peer::Peer;
use crate::group::consensus::Contact;

/// A control thread that takes longer than this to answer, on a network with no delay, is stopped or out of reach.
const SHORTEST_REPLY_TIMEOUT: Duration = Duration::from_millis(400);
/// An answer may need a new connection each way, and the handshakes on both.
const ROUND_TRIPS_FOR_AN_ANSWER: u32 = 8;
/// A connection that took longer had its first packet lost, and says nothing of the distance.
const LONGEST_ROUND_TRIP: Duration = Duration::from_millis(900);

pub(super) struct Peers {
    /// The size of the job.
    pub nodes: usize,
    pub known: BTreeMap<usize, Peer>,
    pub now: Duration,
    /// How long an answer may take.
    pub reply_timeout: Duration,
    pub host_timeout: Duration,
}

impl Peers {
    pub fn new(nodes: usize, host_timeout: Duration) -> Self {
        Self { nodes, known: BTreeMap::new(), now: Duration::ZERO, reply_timeout: SHORTEST_REPLY_TIMEOUT, host_timeout }
    }

    /// Scales the reply timeout to the longest round trip that has been measured.
    pub fn update_reply_timeout(&mut self) {
        let round_trips = self.known.values().map(|peer| peer.round_trip).filter(|&time| time <= LONGEST_ROUND_TRIP);
        self.reply_timeout = SHORTEST_REPLY_TIMEOUT + ROUND_TRIPS_FOR_AN_ANSWER * round_trips.max().unwrap_or_default();
    }

    pub fn contact(&self, node: usize) -> Contact {
        let peer = self.known.get(&node);
        peer.map_or(Contact::Responsive(None), |peer| peer.contact(self.now, self.reply_timeout, self.host_timeout))
    }

    /// Whether a rank that is not known to be gone has kept us waiting for an answer.
    pub fn is_slow(&self, node: usize) -> bool {
        let is_slow = |peer: &Peer| !peer.contact(self.now, self.reply_timeout / 2, self.host_timeout).is_responsive();
        self.known.get(&node).is_some_and(|peer| !peer.is_gone() && is_slow(peer))
    }

    pub fn is_expired(&self, node: usize) -> bool {
        self.known.get(&node).is_some_and(|peer| !peer.is_gone()) && self.contact(node) == Contact::Expired
    }

    /// Whether `member` may have forgotten how it voted in its group.
    pub fn has_forgotten(&self, member: Member) -> bool {
        self.known.get(&member.node).is_some_and(|peer| peer.forgotten >= Some(member.context_id))
    }
}
