//! Runs every schedule on symbols, with no buffering between ranks. That shows that sends match receives, that nothing
//! deadlocks, that no round overwrites what it still needs, that each contribution is counted once, that all ranks
//! add in the same tree, and that the rounds of several segments can be interleaved.

use std::collections::{BTreeMap, HashSet, VecDeque};

use rstest::rstest;

use super::*;
use crate::types::operation::Flow;
use crate::types::operation::Operation::*;
use crate::types::signature::checksum;

/// What a block holds: which ranks' block `index` went into it, and how.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Value {
    /// The sum of the [`weight`]s of those ranks.
    weight: u64,
    /// The number of those ranks.
    count: u16,
    index: u16,
    /// A hash of the tree of additions, which does not depend on which side each operand is on.
    tree: u32,
    /// The last of the ranks, if they are consecutive and were added from left to right.
    run_end: Option<u16>,
    /// How often an average would have divided the value.
    divisions: u8,
    /// How often the most compressed of its terms has been compressed.
    compressions: u8,
}

/// A number for a rank, such that a sum identifies its terms. Up to 64 ranks, the weights of `n` ranks add up to that
/// of a set of `n` only if they are that set. Beyond 64, that is all but certain.
fn weight(rank: usize) -> u64 {
    if rank < 64 { 1 << rank } else { u64::from(checksum([rank as u64])) << 32 | u64::from(checksum([!rank as u64])) }
}

fn contribution(rank: usize, index: usize) -> Value {
    Value {
        weight: weight(rank),
        count: 1,
        index: index as u16,
        tree: rank as u32,
        run_end: Some(rank as u16),
        divisions: 0,
        compressions: 0,
    }
}

fn is_packed(block: Block) -> bool {
    matches!(block, Block::Packed { .. })
}

struct Rank<'a> {
    schedule: Schedule<'a>,
    /// Whether the input, and the output, has more than one block.
    cuts: (bool, bool),
    /// The output blocks that have been written.
    output: Vec<Option<Value>>,
    scratch: Vec<Option<Value>>,
    packed: Vec<Option<Value>>,
    round: usize,
    steps: Vec<Step>,
    sends: BTreeMap<usize, VecDeque<Block>>,
    recvs: BTreeMap<usize, VecDeque<Block>>,
    done: bool,
}

impl<'a> Rank<'a> {
    fn new(schedule: Schedule<'a>) -> Self {
        let (scatters, gathers) = schedule.operation.shape().has_blocks();
        let cuts = (scatters || schedule.block_count().is_some(), gathers || schedule.block_count().is_some());
        let (output, scratch, packed, steps, sends, recvs) = Default::default();
        let mut rank = Self { schedule, cuts, output, scratch, packed, round: 0, steps, sends, recvs, done: false };
        rank.start_round();
        rank
    }

    /// Gives blocks that are the same memory the same name.
    fn canonical(&self, block: Block) -> Block {
        let (schedule, (cut_input, cut_output)) = (&self.schedule, self.cuts);
        let own = if schedule.in_place && (cut_input || cut_output) { schedule.rank } else { 0 };
        match block {
            Block::Scratch { slot, .. } => {
                assert!(slot < schedule.scratch_slots(), "slot {slot} in {schedule:?}");
                Block::Scratch { slot, like: 0 }
            }
            Block::Packed { slot, .. } => {
                assert!(slot < schedule.packed_slots(), "packed slot {slot} in {schedule:?}");
                Block::Packed { slot, like: 0 }
            }
            Block::Output(index) => Block::Output(if cut_output { index } else { own }),
            Block::Input(index) if schedule.in_place => Block::Output(if cut_input { index } else { own }),
            Block::Input(index) => Block::Input(if cut_input { index } else { 0 }),
        }
    }

    fn read(&self, block: Block) -> Value {
        let schedule = &self.schedule;
        let gives = schedule.rank == schedule.root || schedule.operation.flow() != Flow::FromRoot;
        let given = |index: usize| {
            let is_input = self.canonical(block) == self.canonical(Block::Input(index));
            (gives && is_input).then(|| contribution(schedule.rank, if self.cuts.0 { index } else { 0 }))
        };
        let value = match self.canonical(block) {
            Block::Input(index) => given(index),
            Block::Output(index) => self.output.get(index).copied().flatten().or_else(|| given(index)),
            Block::Scratch { slot, .. } => self.scratch.get(slot).copied().flatten(),
            Block::Packed { slot, .. } => self.packed.get(slot).copied().flatten(),
        };
        value.unwrap_or_else(|| panic!("{block:?} is read unset in {schedule:?}"))
    }

    fn write(&mut self, block: Block, value: Value) {
        let schedule = self.schedule;
        let takes = !schedule.sources().is_empty();
        let (memory, index) = match (block, self.canonical(block)) {
            (Block::Output(_), Block::Output(index)) if takes => (&mut self.output, index),
            (Block::Scratch { slot, like } | Block::Packed { slot, like }, _) => {
                // Where blocks differ in length, scratch has to be as long as what it holds.
                let is_uneven = schedule.block_count().is_some() || schedule.operation == ReduceScatterV;
                assert!(!is_uneven || like == usize::from(value.index), "{block:?} in {schedule:?}");
                (if is_packed(block) { &mut self.packed } else { &mut self.scratch }, slot)
            }
            _ => panic!("{block:?} is written in {schedule:?}"),
        };
        memory.resize(memory.len().max(index + 1), None);
        memory[index] = Some(value);
    }

    fn start_round(&mut self) {
        self.steps.clear();
        self.done = !self.schedule.round(self.round, &mut self.steps);
        self.round += 1;
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for &step in &self.steps {
            match step {
                Step::Send { to, block } => sent.push((to, block)),
                Step::Recv { from, block } => received.push((from, block)),
                _ => {}
            }
        }
        let mut used: HashSet<_> = sent.iter().map(|&(_, block)| self.canonical(block)).collect();
        for &(_, block) in received.iter().filter(|_| self.schedule.operation != Barrier) {
            assert!(used.insert(self.canonical(block)), "{block:?} is received while in use in {:?}", self.schedule);
        }
        for (list, queues) in [(sent, &mut self.sends), (received, &mut self.recvs)] {
            for run in list.chunk_by(|a, b| a.0 == b.0) {
                // The executor sorts the pieces of a schedule whose segments overlap.
                let is_in_order = !queues.contains_key(&run[0].0) || self.schedule.period().is_some();
                assert!(
                    is_in_order && run[0].0 != self.schedule.rank,
                    "a peer's pieces are apart in {:?}",
                    self.schedule
                );
                queues.entry(run[0].0).or_default().extend(run.iter().map(|entry| entry.1));
            }
        }
    }

    fn fold(&mut self, to: Block, sources: impl Iterator<Item = Block>, last: bool) {
        let add = |a: Value, b: Value| {
            assert_eq!((a.index, a.divisions, b.divisions), (b.index, 0, 0));
            let tree = checksum([a.tree.min(b.tree), a.tree.max(b.tree)].map(u64::from));
            let run_end = b.run_end.filter(|&end| b.count == 1 && a.run_end == Some(end.wrapping_sub(1)));
            let (weight, compressions) = (a.weight.wrapping_add(b.weight), a.compressions.max(b.compressions));
            Value { weight, count: a.count + b.count, tree, run_end, compressions, ..a }
        };
        let sum = sources.map(|block| self.read(block)).reduce(add).unwrap();
        self.write(
            to,
            Value { divisions: last.into(), compressions: sum.compressions + u8::from(is_packed(to)), ..sum },
        );
    }

    fn finish_round(&mut self) {
        let Schedule { rank, ranks, .. } = self.schedule;
        for step in std::mem::take(&mut self.steps) {
            match step {
                Step::Copy { to, from } | Step::Decompress { to, from } => self.write(to, self.read(from)),
                Step::Reduce { to, left, right, last } => self.fold(to, [left, right].into_iter(), last),
                Step::FoldRanks { to, index } => {
                    let of =
                        |slot| if slot == rank { Block::Input(index) } else { Block::Scratch { slot, like: index } };
                    self.fold(to, (0..self.schedule.operation.flow().terms(rank, ranks)).map(of), true);
                }
                Step::AddUp { to, index, plain, packed, last } => {
                    let plain = (plain.first..).take(plain.count).map(|slot| Block::Scratch { slot, like: index });
                    let packed = (packed.first..).take(packed.count).map(|slot| Block::Packed { slot, like: index });
                    self.fold(to, [Block::Input(index)].into_iter().chain(plain).chain(packed), last);
                }
                Step::Send { .. } | Step::Recv { .. } => {}
            }
        }
        self.start_round();
    }
}

/// A rank, and one of its rounds.
type RoundOf = (usize, usize);

/// Whether the rounds can be given times, such that each rank's times increase and the two rounds of each message have
/// the same. Ranks that interleave several segments round by round then list their messages in one order, and cannot
/// deadlock. The time of a round is at least its number, and rises until those rules hold or it is clear that they
/// cannot.
fn can_run_in_step(rounds: &[usize], messages: &[[RoundOf; 2]]) -> bool {
    let mut times: Vec<Vec<usize>> = rounds.iter().map(|&count| (0..count).collect()).collect();
    let (latest, mut has_changed) = (rounds.iter().sum(), true);
    while std::mem::take(&mut has_changed) {
        for ends in messages {
            let time = ends.map(|(rank, round)| times[rank][round]).into_iter().max().unwrap();
            if time > latest {
                return false;
            }
            for &(rank, round) in ends {
                for (own, least) in
                    times[rank][round..].iter_mut().zip(time..).take_while(|(own, least)| **own < *least)
                {
                    (*own, has_changed) = (least, true);
                }
            }
        }
    }
    true
}

#[test]
fn a_round_that_spans_two_of_a_peer_cannot_run_in_step() {
    assert!(can_run_in_step(&[2, 3], &[[(0, 0), (1, 1)], [(1, 2), (0, 1)]]));
    assert!(!can_run_in_step(&[1, 2], &[[(0, 0), (1, 0)], [(1, 1), (0, 0)]]));
}

fn simulate(job: &mut [Rank<'_>]) {
    let mut messages = Vec::new();
    while job.iter().any(|rank| !rank.done) {
        let mut progressed = false;
        for from in 0..job.len() {
            let mut sends = std::mem::take(&mut job[from].sends);
            sends.retain(|&to, sources| {
                let Some(mut targets) = job[to].recvs.remove(&from) else { return true };
                let lines_up = job[from].schedule.period().is_none() || job[from].round == job[to].round;
                assert!(lines_up, "rounds do not line up in {:?}", job[from].schedule);
                // Rounds that line up are in step already.
                let ends = [(from, job[from].round - 1), (to, job[to].round - 1)];
                messages.extend(job[from].schedule.period().is_none().then_some(ends));
                let count = sources.len().min(targets.len());
                for (source, target) in sources.drain(..count).zip(targets.drain(..count)) {
                    let (value, schedule) = (job[from].read(source), job[from].schedule);
                    let leaves_host = schedule.compressed_between().is_some_and(|hosts| hosts.of(from) != hosts.of(to));
                    assert!(is_packed(source) == is_packed(target) && is_packed(source) >= leaves_host, "{schedule:?}");
                    job[to].write(target, value);
                }
                job[to].recvs.extend((!targets.is_empty()).then_some((from, targets)));
                progressed = true;
                !sources.is_empty()
            });
            job[from].sends = sends;
            if !job[from].done && job[from].sends.is_empty() && job[from].recvs.is_empty() {
                job[from].finish_round();
                progressed = true;
            }
        }
        assert!(progressed, "deadlock in {:?}", job[0].schedule);
    }
    let rounds: Vec<_> = job.iter().map(|rank| rank.round).collect();
    // The count includes the round past the last.
    let most = job[0].schedule.period().map(|period| period * job[0].schedule.overlap());
    assert!(most.is_none_or(|most| rounds[0] - 1 <= most), "too many segments overlap in {:?}", job[0].schedule);
    assert!(can_run_in_step(&rounds, &messages), "segments cannot be interleaved in {:?}", job[0].schedule);
}

fn check_results(job: &[Rank<'_>]) {
    let (Schedule { operation, algorithm, ranks, root, .. }, (cut_input, cut_output)) = (job[0].schedule, job[0].cuts);
    let (blocks, is_scan) = (job[0].schedule.block_count(), matches!(operation, Scan | ExclusiveScan));
    for rank in job.iter().filter(|rank| !rank.schedule.sources().is_empty()) {
        let (terms, all) =
            (rank.schedule.sources().len() as u16, rank.schedule.sources().map(weight).fold(0, u64::wrapping_add));
        for block in 0..blocks.unwrap_or(if cut_output { ranks } else { 1 }) {
            let (schedule, got) = (&rank.schedule, rank.read(Block::Output(block)));
            let index = if blocks.is_some() { block } else { schedule.rank * usize::from(cut_input) };
            let compressions = schedule.compression.map_or(0, |_| 1 + u8::from(blocks.is_some()));
            let expected = match operation {
                _ if operation.reduces() => Value {
                    weight: all,
                    count: terms,
                    tree: if operation == AllReduce { job[0].read(Block::Output(block)).tree } else { got.tree },
                    run_end: if algorithm.keeps_rank_order() { Some(terms - 1) } else { got.run_end },
                    divisions: (ranks > 1 && (!is_scan || algorithm.keeps_rank_order())).into(),
                    index: index as u16,
                    compressions,
                },
                _ if operation.flow() == Flow::FromRoot => contribution(root, index),
                _ => Value { compressions, divisions: compressions, ..contribution(block, index) },
            };
            assert_eq!(got, expected, "block {block} in {schedule:?}");
        }
    }
}

/// Each maps a rank to the lowest on its host. They are even, interleaved, and uneven with the first rank alone.
const PLACEMENTS: [fn(usize) -> usize; 3] = [|rank| rank - rank % 4, |rank| rank % 3, |rank| rank.isqrt().pow(2)];

/// Past a thousand ranks, a schedule in which every rank handles every block takes many seconds. Of those, this keeps the
/// ones that the cost model picks for all_reduce.
fn is_affordable(schedule: &Schedule<'_>) -> bool {
    let is_light = matches!(schedule.operation, Barrier | Broadcast | Gather | Scatter | Reduce)
        && schedule.block_count().is_none();
    let is_picked = match schedule.algorithm {
        Algorithm::RecursiveDoubling | Algorithm::HalvingDoubling => true,
        Algorithm::ChunkedRing => schedule.hosts.is_some_and(|hosts| hosts.largest() == 4),
        _ => false,
    };
    schedule.ranks <= 1000 || is_light || is_picked
}

fn check_all(ranks: usize, forms: &[(usize, bool)], radices: &[usize]) {
    let placements: Vec<_> =
        PLACEMENTS.iter().filter_map(|lowest| Hosts::new(&(0..ranks).map(lowest).collect::<Vec<_>>())).collect();
    let algorithms = Operation::ALL
        .iter()
        .flat_map(|&operation| Algorithm::of(operation).iter().map(move |&algorithm| (operation, algorithm)));
    for ((operation, algorithm), &(root, in_place)) in
        algorithms.flat_map(|pair| forms.iter().map(move |form| (pair, form)))
    {
        let in_place = in_place || operation == Broadcast;
        let flat =
            Schedule { operation, algorithm, rank: 0, ranks, root, in_place, radix: 2, hosts: None, compression: None };
        let by_radix =
            radices.iter().map(|&radix| Schedule { radix, ..flat }).filter(|_| algorithm == Algorithm::Bcube);
        let by_host = placements
            .iter()
            .map(|hosts| Schedule { hosts: Some(hosts), ..flat })
            .filter(|schedule| schedule.two_levels().is_some());
        for schedule in [flat].into_iter().chain(by_radix).chain(by_host).filter(is_affordable) {
            let mut job: Vec<_> = (0..ranks).map(|rank| Rank::new(Schedule { rank, ..schedule })).collect();
            simulate(&mut job);
            if operation != Barrier {
                check_results(&job);
            }
        }
    }
}

#[rstest]
fn every_schedule_is_right_for_every_size_to_64(#[values(1, 2)] first: usize) {
    for ranks in (first..=64).step_by(2) {
        check_all(ranks, &[(0, false), (ranks - 1, true), (ranks / 2, false)], &[3, 4, 7, 64]);
    }
}

#[test]
fn a_compressed_call_is_right_and_compresses_each_value_at_most_twice() {
    let compression = Some(TileBytes { plain: 512, packed: 132 });
    for (ranks, lowest) in (2..=40).chain([97]).flat_map(|ranks| {
        PLACEMENTS.into_iter().chain([(|rank| rank) as fn(_) -> _]).map(move |lowest| (ranks, lowest))
    }) {
        let hosts = Hosts::of_any_shape(&(0..ranks).map(lowest).collect::<Vec<_>>());
        let forms = [AllReduce, Reduce, ReduceScatter, AllGather]
            .into_iter()
            .flat_map(|operation| [(operation, 0, false), (operation, ranks - 1, true)]);
        for (operation, root, in_place) in forms.filter(|_| hosts.count() > 1) {
            let (algorithm, hosts) = (Algorithm::Auto, Some(&hosts));
            let schedule =
                Schedule { operation, algorithm, rank: 0, ranks, root, in_place, radix: 2, hosts, compression };
            let mut job: Vec<_> = (0..ranks).map(|rank| Rank::new(Schedule { rank, ..schedule })).collect();
            simulate(&mut job);
            check_results(&job);
        }
    }
}

#[test]
fn a_compressed_call_of_the_largest_group_fits_the_scratch_memory() {
    let compression = Some(TileBytes { plain: 1024, packed: 264 });
    for (largest, operation) in (1..512).flat_map(|largest| [(largest, AllReduce), (largest, AllGather)]) {
        let hosts =
            Hosts::of_any_shape(&(0..512).map(|rank| if rank < largest { 0 } else { rank }).collect::<Vec<_>>());
        let (algorithm, hosts) = (Algorithm::Auto, Some(&hosts));
        let schedule = Schedule {
            operation,
            algorithm,
            rank: 0,
            ranks: 512,
            root: 0,
            in_place: false,
            radix: 2,
            hosts,
            compression,
        };
        assert!(schedule.segment_limit(1 << 20) >= 1024, "{largest} ranks on one host");
    }
}

#[rstest]
#[case(97)]
#[case(256)]
#[ignore = "slow"]
#[case::slow(520)]
#[ignore = "slow"]
#[case::slowest(4096)]
fn every_schedule_is_right_for_a_large_size(#[case] ranks: usize) {
    check_all(ranks, &[(ranks / 3, true)], &[4]);
}
