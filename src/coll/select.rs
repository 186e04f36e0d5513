//! Lists the algorithms that suit a call, for the tuner. The cost model's pick comes first. The list depends only on
//! what all ranks share, so all get the same one.

use crate::bootstrap::config::{Algorithm, Config, Tune};
use crate::coll::schedule::{LinkModel, Schedule};
use crate::coll::tune::{Method, Space};
use crate::comm::call::Call;
use crate::comm::tuning::{Case, Kind};
use crate::platform::kernels::Codec;
use crate::types::dtype::ReduceOp;
use crate::types::operation::{Flow, Operation};

/// An algorithm that the model finds this many times slower than its pick is not worth a trial.
const MAX_COST_RATIO: f64 = 4.0;
/// The same, where a slow link limits the call. The model is then close, and a trial of a slower algorithm is costly.
const MAX_COST_RATIO_ON_SLOW_LINK: f64 = 1.25;
/// With more ranks than this, the tuner tries no algorithm that opens a link to every rank.
const MAX_PEERS: usize = 32;
/// The base-2 logarithm of the bytes in the shortest segment that the tuner tries.
const SHORTEST_SEGMENT: u8 = 15;
/// A call is compressed only if its larger buffer has this many bytes, and this many for each rank. The time of a shorter
/// one goes into latency and messages, and compression adds to both.
const LEAST_COMPRESSED_BYTES: usize = 16 << 10;
const LEAST_COMPRESSED_BYTES_PER_RANK: usize = 2 << 10;
/// In a compressed call every host sends to every other, which a larger group cannot afford.
const MAX_COMPRESSED_RANKS: usize = 512;

#[derive(Clone, Copy)]
pub(super) struct Selector {
    forced: Algorithm,
    exact_order: bool,
    tune: Tune,
    /// The links that are assumed wherever the algorithm changes a result's bits. Measured links would make results
    /// differ from run to run.
    assumed: LinkModel,
}

impl Selector {
    pub fn new(config: &Config, assumed: LinkModel) -> Self {
        Self { forced: config.algorithm, exact_order: config.exact_order, tune: config.tune, assumed }
    }

    /// The codec for a call between hosts, if it is to be compressed. That changes the result, so the rule uses nothing
    /// that is measured.
    #[inline]
    pub fn codec(self, call: &Call<'_, '_>, ranks: usize) -> Option<Codec> {
        let (compression, bytes) = (call.compression?, call.input.bytes().max(call.output.bytes()));
        let is_long = bytes >= LEAST_COMPRESSED_BYTES.max(ranks * LEAST_COMPRESSED_BYTES_PER_RANK);
        Codec::new(call.input.dtype, compression)
            .filter(|_| is_long && ranks <= MAX_COMPRESSED_RANKS && !self.exact_order)
    }

    /// Classifies a call for the tuner. `block` is the bytes in its longest block, or in the buffer if the operation
    /// has no blocks.
    #[inline]
    pub fn case(self, call: &Call<'_, '_>, block: usize) -> Case {
        let dtype = call.input.dtype;
        let kind = match call.op {
            Some(_) if self.exact_order => Kind::Exact,
            // A partial sum of integers or of 16-bit floats may not fit their type, so all ranks are folded in one step.
            Some(ReduceOp::Avg) if !dtype.is_float() || dtype.size() == 2 => Kind::Exact,
            // An 8-bit float has too few bits to be rounded more than once.
            Some(ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Avg) if dtype.is_float() && dtype.size() == 1 => {
                Kind::Exact
            }
            // In a scan each rank divides by another count, so none may pass its result on.
            Some(ReduceOp::Avg) if matches!(call.operation.flow(), Flow::InclusivePrefix | Flow::ExclusivePrefix) => {
                Kind::Exact
            }
            Some(ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Avg) if dtype.is_float() => Kind::Rounding,
            _ => Kind::Plain,
        };
        // In an irregular operation ranks know only their own lengths, so they could not agree on a size class.
        Case::new(call.operation, kind, if call.operation.is_irregular() { 0 } else { block })
    }

    /// The search space for a case. `segment` and `longest` are the bytes in the transport's usual and longest
    /// segments, and `links` are those that the ranks have measured, if they have.
    #[cold]
    pub fn space(
        self,
        case: Case,
        schedule: Schedule<'_>,
        (segment, longest): (usize, usize),
        links: LinkModel,
    ) -> Space {
        let (bytes, schedule) =
            (case.least_bytes(), Schedule { algorithm: self.forced, root: 0, in_place: false, ..schedule });
        let reference = cheapest(schedule, case.kind == Kind::Exact, bytes, segment, self.assumed);
        let describe = |algorithm: Algorithm| Method::new(algorithm as u8, algorithm.into(), true);
        if case.operation.is_irregular() {
            return Space::fixed(describe(reference), segment.ilog2() as u8);
        }
        let keeps_bits = |algorithm: Algorithm| match case.kind {
            Kind::Exact => algorithm.keeps_rank_order(),
            Kind::Rounding if self.tune != Tune::Full => algorithm.keeps_rank_order() && reference.keeps_rank_order(),
            _ => true,
        };
        // Between two ranks, every algorithm comes to one exchange or to something worse.
        let may_choose =
            reference != self.forced && schedule.ranks > 2 && (self.tune != Tune::Off || links != self.assumed);
        let is_affordable = |other| {
            schedule.ranks <= MAX_PEERS
                || !matches!(other, Algorithm::Direct | Algorithm::TwoStep | Algorithm::Pairwise)
        };
        let others = Algorithm::of(case.operation).iter().copied();
        let others =
            others.filter(|&other| may_choose && other != reference && is_affordable(other) && keeps_bits(other));
        let mut allowed: Vec<_> = [reference].into_iter().chain(others).map(|algorithm| (algorithm, 0.0)).collect();
        if allowed.len() > 1 {
            for (algorithm, cost) in &mut allowed {
                *cost = Schedule { algorithm: *algorithm, ..schedule }.cost(bytes, segment, links);
            }
        }
        if links != self.assumed {
            allowed.sort_by(|one, other| one.1.total_cmp(&other.1));
        }
        let (first, least_cost) = allowed[0];
        // On a long link, a trial costs round trips for which the link stands still, and finds little that the model
        // does not.
        if links.is_long() && self.tune == Tune::Safe {
            return Space::fixed(describe(first), segment.ilog2() as u8);
        }
        let ratio = if links.is_slow_for(bytes) { MAX_COST_RATIO_ON_SLOW_LINK } else { MAX_COST_RATIO };
        allowed.retain(|&(_, cost)| self.tune == Tune::Restless || cost <= ratio * least_cost);
        let methods = allowed.into_iter().map(|(algorithm, _)| describe(algorithm)).collect();
        // An all_reduce on more than two ranks sends its result on, so that has to stay in the cache. A size of 0 rules
        // out streaming stores.
        let result = if case.operation == Operation::AllReduce && schedule.ranks > 2 { 0 } else { bytes };
        Space::new(case, methods, SHORTEST_SEGMENT..=longest.ilog2() as u8, segment.ilog2() as u8, result)
    }
}

/// The algorithm that `schedule` names if that is allowed, or else the allowed one that the cost model finds fastest.
/// With `exact`, only those that fold the ranks in order are allowed.
#[cold]
fn cheapest(schedule: Schedule<'_>, exact: bool, block: usize, segment: usize, links: LinkModel) -> Algorithm {
    let allowed =
        || Algorithm::of(schedule.operation).iter().copied().filter(|algorithm| !exact || algorithm.keeps_rank_order());
    if allowed().any(|algorithm| algorithm == schedule.algorithm) || allowed().count() == 1 {
        return allowed()
            .find(|&algorithm| algorithm == schedule.algorithm)
            .or(allowed().next())
            .unwrap_or(schedule.algorithm);
    }
    // Between two ranks one exchange moves no more bytes than two would, and its fold overlaps with the next segment.
    if schedule.ranks == 2 && schedule.operation.has_one_reduced_result() {
        return Algorithm::Direct;
    }
    let cost = |algorithm| {
        (algorithm, Schedule { algorithm, root: 0, in_place: false, ..schedule }.cost(block, segment, links))
    };
    allowed().map(cost).min_by(|one, other| one.1.total_cmp(&other.1)).map_or(schedule.algorithm, |best| best.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::coll::schedule::Hosts;

    /// The choices for an all_reduce of `bytes` on 32 hosts, whose links have `latency` and carry 1 Gbit/s.
    fn offered(bytes: usize, kind: Kind, tune: Tune, latency: Option<u64>) -> Space {
        let (operation, algorithm, assumed) = (Operation::AllReduce, Algorithm::Auto, LinkModel::NETWORK);
        let schedule = Schedule {
            operation,
            algorithm,
            rank: 1,
            ranks: 32,
            root: 0,
            in_place: false,
            radix: 4,
            hosts: None,
            compression: None,
        };
        let links = latency.map_or(assumed, |latency| LinkModel::measured(latency, 125_000_000, 2));
        let selector = Selector { forced: algorithm, exact_order: false, tune, assumed };
        selector.space(Case::new(operation, kind, bytes), schedule, (512 << 10, 4 << 20), links)
    }

    #[rstest::rstest]
    fn measured_links_choose_the_algorithm_unless_that_changes_bits(
        #[values(Tune::Off, Tune::Safe, Tune::Full)] tune: Tune,
    ) {
        let first = |kind, latency| offered(1 << 10, kind, tune, latency).methods[0].name;
        let far = Some(50_000_000);
        let near = first(Kind::Rounding, None);
        assert!(!["direct", "two_step"].contains(&near) && first(Kind::Plain, None) == near, "{near}");
        assert_eq!(first(Kind::Plain, far), "direct");
        assert_eq!(first(Kind::Rounding, far), if tune == Tune::Full { "direct" } else { near });
    }

    #[test]
    fn only_full_tuning_searches_on_a_long_link() {
        let searches = |tune, latency| offered(1 << 20, Kind::Plain, tune, Some(latency)).has_alternatives();
        assert!(searches(Tune::Safe, 100_000) && searches(Tune::Full, 10_000_000));
        assert!(!searches(Tune::Safe, 10_000_000));
    }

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
        let schedule = Schedule {
            operation,
            algorithm,
            rank: 1,
            ranks,
            root: 0,
            in_place: false,
            radix: 4,
            hosts,
            compression: None,
        };
        let algorithm = cheapest(schedule, false, block, 512 << 10, LinkModel::NETWORK);
        let millis = Schedule { algorithm, ..schedule }.cost(block, 512 << 10, LinkModel::NETWORK) / 1e6;

        println!("{operation} of {block} B on {ranks} ranks, {per_host} a host: {algorithm}, {millis:.2} ms");
        assert!(expected.split(' ').any(|name| name == algorithm.to_string()), "{algorithm}");
    }
}
