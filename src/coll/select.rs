//! Lists the algorithms that suit a call, for the tuner. The cost model's pick comes first. It looks only at what all
//! ranks share, so all get the same list.

use crate::bootstrap::config::{Algorithm, Config, Tune};
use crate::coll::schedule::{Links, Schedule};
use crate::coll::tune::{Method, Space};
use crate::comm::call::Call;
use crate::comm::tuning::{Case, Kind};
use crate::group::context::Context;
use crate::types::dtype::ReduceOp;
use crate::types::operation::{Flow, Operation};

/// An algorithm that the model finds this many times slower than its pick is not worth a trial.
const HOPELESS: f64 = 4.0;
/// Above this, no trial opens a link to every rank.
const MOST_PEERS: usize = 32;
const SHORTEST_SEGMENT: u8 = 15;

#[derive(Clone, Copy)]
pub(super) struct Selector {
    forced: Algorithm,
    exact_order: bool,
    mode: Tune,
    links: Links,
}

impl Selector {
    pub fn new(config: &Config, context: &Context) -> Self {
        let links =
            if context.control().hosts.iter().all(|&host| host == 0) { Links::LOOPBACK } else { Links::NETWORK };
        Self { forced: config.algorithm, exact_order: config.exact_order, mode: config.tune, links }
    }

    /// `block` is the bytes in the longest block; for an operation that has no blocks, in the buffer.
    #[inline]
    pub fn case(self, call: &Call<'_, '_>, block: usize) -> Case {
        let dtype = call.input.dtype;
        let kind = match call.op {
            Some(_) if self.exact_order => Kind::Exact,
            // A partial sum of integers or of 16-bit floats may not fit their type, so all ranks are folded in one step.
            Some(ReduceOp::Avg) if !dtype.is_float() || dtype.size() == 2 => Kind::Exact,
            // In a scan each rank divides by another count, so none may pass its result on.
            Some(ReduceOp::Avg) if matches!(call.operation.flow(), Flow::InclusivePrefix | Flow::ExclusivePrefix) => {
                Kind::Exact
            }
            Some(ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Avg) if dtype.is_float() => Kind::Rounding,
            _ => Kind::Plain,
        };
        // Ranks know only their own lengths there, so they could not agree on a class.
        Case::new(call.operation, kind, if call.operation.is_irregular() { 0 } else { block })
    }

    /// The segments are the transport's usual and longest.
    #[cold]
    pub fn space(self, case: Case, at: Schedule<'_>, (segment, longest): (usize, usize)) -> Space {
        let (bytes, at) = (case.least_bytes(), Schedule { algorithm: self.forced, root: 0, in_place: false, ..at });
        let first = cheapest(at, case.kind == Kind::Exact, bytes, segment, self.links);
        let describe = |algorithm: Algorithm| Method::new(algorithm as u8, algorithm.into(), true);
        if case.operation.is_irregular() {
            return Space::fixed(describe(first), segment.ilog2() as u8);
        }
        let keeps_bits = |algorithm: Algorithm| match case.kind {
            Kind::Exact => algorithm.keeps_rank_order(),
            Kind::Rounding if self.mode != Tune::Full => algorithm.keeps_rank_order() && first.keeps_rank_order(),
            _ => true,
        };
        let cost = |algorithm| Schedule { algorithm, ..at }.cost(bytes, segment, self.links);
        let limit = std::cell::LazyCell::new(|| HOPELESS * cost(first));
        // Between two ranks, they all come to one exchange, or to something worse.
        let is_open = first != self.forced && at.ranks > 2 && self.mode != Tune::Off;
        let is_affordable = |other| {
            at.ranks <= MOST_PEERS || !matches!(other, Algorithm::Direct | Algorithm::TwoStep | Algorithm::Pairwise)
        };
        let others = Algorithm::of(case.operation).iter().copied().filter(|&other| {
            is_open
                && other != first
                && is_affordable(other)
                && keeps_bits(other)
                && (self.mode == Tune::Restless || cost(other) <= *limit)
        });
        let methods = [first].into_iter().chain(others).map(describe).collect();
        // A result that is about to be sent on has to stay in the cache.
        let result = if case.operation == Operation::AllReduce && at.ranks > 2 { 0 } else { bytes };
        Space::new(case, methods, SHORTEST_SEGMENT..=longest.ilog2() as u8, segment.ilog2() as u8, result)
    }
}

/// The algorithm of `at` wins if it is allowed.
#[cold]
fn cheapest(at: Schedule<'_>, exact: bool, block: usize, segment: usize, links: Links) -> Algorithm {
    let allowed =
        || Algorithm::of(at.operation).iter().copied().filter(|algorithm| !exact || algorithm.keeps_rank_order());
    if allowed().any(|algorithm| algorithm == at.algorithm) || allowed().count() == 1 {
        return allowed().find(|&algorithm| algorithm == at.algorithm).or(allowed().next()).unwrap_or(at.algorithm);
    }
    // Between two ranks one exchange moves no more bytes than two would, and its fold overlaps with the next segment.
    if at.ranks == 2 && at.operation.has_one_reduced_result() {
        return Algorithm::Direct;
    }
    let cost =
        |algorithm| (algorithm, Schedule { algorithm, root: 0, in_place: false, ..at }.cost(block, segment, links));
    allowed().map(cost).min_by(|one, other| one.1.total_cmp(&other.1)).map_or(at.algorithm, |best| best.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coll::schedule::Hosts;

    /// With `--nocapture`, this prints the model's figures.
    #[rstest::rstest]
    #[case(Operation::AllReduce, 4, 1, 64 << 20, "chunked_ring halving_doubling")]
    #[case(Operation::AllReduce, 4, 2, 64 << 20, "chunked_ring")]
    #[case(Operation::AllReduce, 256, 1, 32, "recursive_doubling bcube")]
    #[case(Operation::AllReduce, 4096, 1, 1 << 10, "recursive_doubling")]
    #[case(Operation::AllReduce, 4096, 1, 1 << 20, "halving_doubling bcube")]
    #[case(Operation::AllReduce, 4096, 1, 64 << 20, "halving_doubling bcube")]
    #[case(Operation::AllReduce, 4096, 8, 1 << 10, "recursive_doubling")]
    #[case(Operation::AllReduce, 4096, 8, 1 << 20, "recursive_doubling")]
    #[case(Operation::AllReduce, 4096, 8, 64 << 20, "chunked_ring")]
    #[case(Operation::Broadcast, 64, 1, 32, "tree")]
    #[case(Operation::Broadcast, 8, 1, 64 << 20, "chain")]
    #[case(Operation::AllGather, 256, 1, 8, "bruck")]
    #[case(Operation::AllGather, 64, 8, 1 << 20, "ring")]
    #[case(Operation::Gather, 256, 1, 8, "tree")]
    #[case(Operation::AllToAll, 256, 1, 8, "bruck")]
    #[case(Operation::AllToAll, 16, 1, 1 << 20, "pairwise")]
    fn the_model_picks_as_one_would_expect(
        #[case] operation: Operation,
        #[case] ranks: usize,
        #[case] per_host: usize,
        #[case] block: usize,
        #[case] expected: &str,
    ) {
        let hosts = Hosts::new(&(0..ranks).map(|rank| rank - rank % per_host).collect::<Vec<_>>());
        let (algorithm, hosts) = (Algorithm::Auto, hosts.as_ref());
        let at = Schedule { operation, algorithm, rank: 1, ranks, root: 0, in_place: false, radix: 4, hosts };
        let algorithm = cheapest(at, false, block, 512 << 10, Links::NETWORK);
        let millis = Schedule { algorithm, ..at }.cost(block, 512 << 10, Links::NETWORK) / 1e6;

        println!("{operation} of {block} B on {ranks} ranks, {per_host} a host: {algorithm}, {millis:.2} ms");
        assert!(expected.split(' ').any(|name| name == algorithm.to_string()), "{algorithm}");
    }
}
