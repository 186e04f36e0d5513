//! Estimates a schedule's time by running its root's rounds against a model of the links.

use std::fmt;

use super::{Block, Schedule, Step, WINDOW_SCRATCH_BYTES};
use crate::bootstrap::config::Algorithm;
use crate::types::operation::Operation;

/// The costs of one kind of link, in nanoseconds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct LinkModel {
    /// This is paid once by each round that receives something.
    latency: f64,
    /// This is paid for each peer of a round.
    per_peer: f64,
    per_byte: f64,
    /// The bytes that a host has to keep under way to fill the link. It is 0 for a link that has not been measured.
    pub(super) bytes_in_flight: usize,
}

impl LinkModel {
    const SHARED_MEMORY: Self = Self { latency: 500.0, per_peer: 200.0, per_byte: 0.15, bytes_in_flight: 0 };
    pub const LOOPBACK: Self = Self { latency: 4000.0, per_peer: 3000.0, per_byte: 0.3, bytes_in_flight: 0 };
    /// These are the costs of 10 Gbit/s Ethernet. They decide the order in which floats are added, so a change to them
    /// changes programs' results.
    pub const NETWORK: Self = Self { latency: 25_000.0, per_peer: 3000.0, per_byte: 0.85, bytes_in_flight: 0 };
    /// The bytes per second of [`NETWORK`](Self::NETWORK), which are assumed until a rate has been measured.
    pub const USUAL_RATE: u64 = (1e9 / Self::NETWORK.per_byte) as u64;

    /// A link that takes `latency` nanoseconds one way and carries `rate` bytes per second, which is to be kept busy for
    /// `round_trips` round trips.
    pub fn measured(latency: u64, rate: u64, round_trips: u32) -> Self {
        let (latency, per_byte) = (latency as f64, 1e9 / rate as f64);
        let bytes_in_flight = (f64::from(2 * round_trips) * latency / per_byte) as usize;
        Self { latency, per_byte, bytes_in_flight, ..Self::NETWORK }
    }

    /// Whether the link is so long that its latency and rate decide a call's time, and not the hosts' caches and cores.
    pub fn is_long(self) -> bool {
        self.latency >= LONG_LATENCY
    }

    /// Whether blocks of `bytes` take so long on the link that the bytes which an algorithm sends decide its time.
    pub fn is_slow_for(self, bytes: usize) -> bool {
        self.per_byte > 2.0 * Self::NETWORK.per_byte && bytes as f64 * self.per_byte > 10.0 * self.latency.max(1e5)
    }
}

impl fmt::Display for LinkModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a round trip of {:.3} ms and a rate of {:.0} Mbit/s", self.latency / 5e5, 8000.0 / self.per_byte)
    }
}

/// A link counts as long from a round trip of 4 ms.
const LONG_LATENCY: f64 = 2e6;
const FOLD_NANOS_PER_BYTE: f64 = 0.1;
const HEADER_BYTES: f64 = 64.0;
/// Streams that share a link slow it by this much for each doubling of their number.
const CONGESTION: f64 = 0.15;
/// Each peer past this many is a socket that a large job cannot afford, so it counts as a millisecond.
const PEERS_WITHOUT_PENALTY: usize = 32;
const EXTRA_PEER_PENALTY: f64 = 1e6;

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

    /// The nanoseconds that this traffic takes when `sharers` ranks share the link.
    fn time(self, links: LinkModel, sharers: f64) -> f64 {
        let congestion = 1.0 + CONGESTION * f64::from((self.peers as u32).max(1).ilog2());
        self.peers * links.per_peer + self.bytes * links.per_byte * sharers * congestion
    }
}

impl Schedule<'_> {
    /// Estimates the nanoseconds that a call takes. `block` is the bytes in a block, or in the buffer if the operation
    /// has no blocks. `segment` is the transport's segment length. Only basic arithmetic is used, so every rank gets
    /// the same bits.
    pub fn cost(&self, block: usize, segment: usize, inter_host: LinkModel) -> f64 {
        let block = block.div_ceil(self.block_count().unwrap_or(1));
        let limit = self.segment_limit(segment);
        let passes = block.div_ceil(limit).max(1) as f64;
        let (at_root, piece) = (Self { rank: self.root, ..*self }, block as f64 / passes);
        let (window, sharers) = (self.window(limit, inter_host, WINDOW_SCRATCH_BYTES) as f64, self.sharers() as f64);
        let is_local = |peer| self.two_levels().is_some_and(|hosts| hosts.of(peer) == hosts.of(at_root.rank));

        let (mut steps, mut is_peer, mut round, mut pass) = (Vec::new(), vec![false; self.ranks], 0, 0.0);
        while at_root.round(round, &mut steps) {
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
                    // A compressed call has only one schedule, so its cost is never asked for.
                    Step::Copy { .. } | Step::AddUp { .. } | Step::Decompress { .. } => continue,
                    Step::Reduce { .. } | Step::FoldRanks { .. } => {
                        folded +=
                            piece * if matches!(step, Step::Reduce { .. }) { 1.0 } else { (self.ranks - 1) as f64 };
                        continue;
                    }
                };
                traffic[usize::from(is_local(peer))][direction].add(peer, piece);
                is_peer[peer] |= !is_local(peer);
            }
            let time = |[sent, received]: [Traffic; 2], links: LinkModel, sharers| {
                let transfer = sent.time(links, sharers).max(received.time(links, sharers));
                // The segments of a window wait out the latency together.
                ((links.latency * received.peers.min(1.0) + transfer) / window.min(passes)).max(transfer)
            };
            pass += time(traffic[0], inter_host, sharers).max(time(traffic[1], LinkModel::SHARED_MEMORY, 1.0))
                + folded * FOLD_NANOS_PER_BYTE;
            round += 1;
        }
        let extra_peers = is_peer.iter().filter(|&&is_peer| is_peer).count().saturating_sub(PEERS_WITHOUT_PENALTY);
        passes * pass + self.pipeline_fill_time(piece, inter_host) + extra_peers as f64 * EXTRA_PEER_PENALTY
    }

    /// How much longer a segment takes to reach the farthest rank than the root's rounds show, since those cover only
    /// one hop.
    fn pipeline_fill_time(&self, piece: f64, inter_host: LinkModel) -> f64 {
        let nodes = self.two_levels().map_or(self.ranks, |hosts| hosts.count());
        let (depth, hop) = (f64::from(nodes.ilog2().saturating_sub(1)), inter_host.latency + inter_host.per_peer);
        match (self.algorithm, self.operation) {
            (Algorithm::Chain, _) => nodes.saturating_sub(2) as f64 * (hop + piece * inter_host.per_byte),
            (Algorithm::Tree, Operation::Gather | Operation::Scatter) => {
                depth * hop + (nodes / 2).saturating_sub(1) as f64 * piece * inter_host.per_byte
            }
            (Algorithm::Tree, _) => depth * hop,
            _ => 0.0,
        }
    }
}
