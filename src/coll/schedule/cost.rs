//! Estimates a schedule's time by running its root's rounds against a model of the links.

use super::{Block, Schedule, Step};
use crate::bootstrap::config::Algorithm;
use crate::types::operation::Operation;

/// Times are in nanoseconds.
#[derive(Clone, Copy)]
pub(crate) struct Links {
    /// For a round in which something is awaited.
    latency: f64,
    /// For each peer of a round.
    message: f64,
    byte: f64,
}

impl Links {
    const SHARED_MEMORY: Self = Self { latency: 500.0, message: 200.0, byte: 0.15 };
    pub const LOOPBACK: Self = Self { latency: 4000.0, message: 3000.0, byte: 0.3 };
    /// 10 Gbit/s Ethernet.
    pub const NETWORK: Self = Self { latency: 25_000.0, message: 3000.0, byte: 0.85 };
}

const FOLD_BYTE: f64 = 0.1;
const HEADER_BYTES: f64 = 64.0;
/// Streams that share a link slow it by this much for each doubling of their number.
const CONGESTION: f64 = 0.15;
/// Each peer past this many is a socket that a large job cannot afford, so it counts as a millisecond.
const FREE_PEERS: usize = 32;
const EXTRA_PEER: f64 = 1e6;

/// What one direction of a round carries over one kind of link.
#[derive(Clone, Copy, Default)]
struct Traffic {
    bytes: f64,
    peers: f64,
    last_peer: Option<usize>,
}

impl Traffic {
    fn add(&mut self, peer: usize, bytes: f64) {
        self.bytes += bytes + HEADER_BYTES;
        self.peers += f64::from(self.last_peer.replace(peer) != Some(peer));
    }

    fn time(self, links: Links, sharers: f64) -> f64 {
        let congestion = 1.0 + CONGESTION * f64::from((self.peers as u32).max(1).ilog2());
        self.peers * links.message + self.bytes * links.byte * sharers * congestion
    }
}

impl Schedule<'_> {
    /// `block` is the bytes in a block, or for an operation that has none, in the buffer. `segment` is the transport's.
    /// Only sums and products are used, so every rank gets the same bits.
    pub fn cost(&self, block: usize, segment: usize, far: Links) -> f64 {
        let block = block.div_ceil(self.blocks().unwrap_or(1));
        let passes = block.div_ceil(self.segment_limit(segment)).max(1) as f64;
        let (at, piece) = (Self { rank: self.root, ..*self }, block as f64 / passes);
        // A host's ranks share its link, unless only a leader uses that.
        let sharers = self.hosts.filter(|_| !self.has_leaders()).map_or(1, |hosts| hosts.largest()) as f64;
        let is_near = |peer| self.two_levels().is_some_and(|hosts| hosts.of(peer) == hosts.of(at.rank));

        let (mut steps, mut is_peer, mut round, mut pass) = (Vec::new(), vec![false; self.ranks], 0, 0.0);
        while at.round(round, &mut steps) {
            let (mut traffic, mut folded) = ([[Traffic::default(); 2]; 2], 0.0);
            for step in steps.drain(..) {
                let (peer, direction) = match step {
                    Step::Send { to, .. } => (to, 0),
                    Step::Recv { from, .. } => (from, 1),
                    Step::Copy { to, .. }
                        if matches!(to, Block::Output(_)) && self.operation == Operation::AllToAll =>
                    {
                        folded += piece;
                        continue;
                    }
                    Step::Copy { .. } => continue,
                    Step::Reduce { .. } | Step::FoldRanks { .. } => {
                        folded +=
                            piece * if matches!(step, Step::Reduce { .. }) { 1.0 } else { (self.ranks - 1) as f64 };
                        continue;
                    }
                };
                traffic[usize::from(is_near(peer))][direction].add(peer, piece);
                is_peer[peer] |= !is_near(peer);
            }
            let time = |[out, back]: [Traffic; 2], links: Links, sharers| {
                links.latency * back.peers.min(1.0) + out.time(links, sharers).max(back.time(links, sharers))
            };
            pass +=
                time(traffic[0], far, sharers).max(time(traffic[1], Links::SHARED_MEMORY, 1.0)) + folded * FOLD_BYTE;
            round += 1;
        }
        let extra_peers = is_peer.iter().filter(|&&is_peer| is_peer).count().saturating_sub(FREE_PEERS);
        passes * pass + self.filling(piece, far) + extra_peers as f64 * EXTRA_PEER
    }

    /// The root sees only its own hop. This is how much longer a segment takes to go all the way.
    fn filling(&self, piece: f64, far: Links) -> f64 {
        let nodes = self.two_levels().map_or(self.ranks, |hosts| hosts.count());
        let (depth, hop) = (f64::from(nodes.ilog2().saturating_sub(1)), far.latency + far.message);
        match (self.algorithm, self.operation) {
            (Algorithm::Chain, _) => nodes.saturating_sub(2) as f64 * (hop + piece * far.byte),
            (Algorithm::Tree, Operation::Gather | Operation::Scatter) => {
                depth * hop + (nodes / 2).saturating_sub(1) as f64 * piece * far.byte
            }
            (Algorithm::Tree, _) => depth * hop,
            _ => 0.0,
        }
    }
}
