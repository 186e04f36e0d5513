//! Picks the algorithm that the cost model finds fastest. It looks only at what all ranks share, so all pick the same.

use crate::call::Call;
use crate::config::{Algorithm, Config};
use crate::dtype::ReduceOp;
use crate::group::Group;
use crate::schedule::{Links, Schedule};
use crate::signature::Operation;

const SIZE_CLASSES: usize = usize::BITS as usize + 1;

pub(super) struct Selector {
    forced: Algorithm,
    exact_order: bool,
    links: Links,
    /// By operation, size class, and whether the order is exact. `Auto` until first needed.
    picks: Vec<Algorithm>,
}

impl Selector {
    pub fn new(config: &Config, group: &Group) -> Self {
        let links = if group.control().hosts.iter().all(|&host| host == 0) { Links::LOOPBACK } else { Links::NETWORK };
        let picks = vec![Algorithm::Auto; 2 * Operation::ALL.len() * SIZE_CLASSES];
        Self { forced: config.algorithm, exact_order: config.exact_order, links, picks }
    }

    /// `block` is the bytes in the longest block; for an operation that has no blocks, in the buffer.
    #[inline]
    pub fn pick(&mut self, call: &Call<'_, '_>, at: Schedule<'_>, block: usize, segment: usize) -> Algorithm {
        // An average of 16-bit floats may not round to 16 bits on the way, where it could overflow.
        let dtype = call.input.dtype;
        let narrow_average = call.op == Some(ReduceOp::Avg) && dtype.is_float() && dtype.size() == 2;
        let (exact, class) =
            (call.op.is_some() && (self.exact_order || narrow_average), usize::BITS - block.leading_zeros());
        let pick = &mut self.picks[2 * (call.operation as usize * SIZE_CLASSES + class as usize) + usize::from(exact)];
        if *pick == Algorithm::Auto {
            *pick = cheapest(
                Schedule { algorithm: self.forced, ..at },
                exact,
                (1 << class.min(48)) / 2,
                segment,
                self.links,
            );
        }
        *pick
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
    if at.ranks == 2 && matches!(at.operation, Operation::AllReduce | Operation::Reduce) {
        return Algorithm::Direct;
    }
    let cost =
        |algorithm| (algorithm, Schedule { algorithm, root: 0, in_place: false, ..at }.cost(block, segment, links));
    allowed().map(cost).min_by(|one, other| one.1.total_cmp(&other.1)).map_or(at.algorithm, |best| best.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Hosts;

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
        assert!(expected.split(' ').any(|name| name == algorithm.name()), "{algorithm}");
    }
}
