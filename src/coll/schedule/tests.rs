//! Runs every schedule on symbols, with no buffering between ranks. That shows that sends match receives, that nothing
//! deadlocks, that no round overwrites what it still needs, that each contribution is counted once, and that all ranks
//! add in the same tree.

use std::collections::{BTreeMap, HashSet, VecDeque};

use rstest::rstest;

use super::*;
use crate::types::operation::Flow;
use crate::types::operation::Operation::*;
use crate::types::signature::checksum;

/// What a block holds: which ranks' block `index` went into it, and how.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Value {
    /// The sum of their weights, and their number.
    weight: u64,
    count: u16,
    index: u16,
    /// The same for equal trees of additions, whichever side each operand is on.
    tree: u32,
    /// Whether they are a run of ranks that was added from left to right, and where that ends.
    run_end: Option<u16>,
    divisions: u8,
}

/// Up to 64 ranks, `n` weights add up to that of all ranks only if they are those. Beyond, that is all but certain.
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
    }
}

struct Rank<'a> {
    at: Schedule<'a>,
    /// Whether the input, and the output, has more than one block.
    cuts: (bool, bool),
    /// What has been written.
    output: Vec<Option<Value>>,
    scratch: Vec<Option<Value>>,
    round: usize,
    steps: Vec<Step>,
    sends: BTreeMap<usize, VecDeque<Block>>,
    recvs: BTreeMap<usize, VecDeque<Block>>,
    done: bool,
}

impl<'a> Rank<'a> {
    fn new(at: Schedule<'a>) -> Self {
        let (scatters, gathers) = at.operation.shape().has_blocks();
        let cuts = (scatters || at.blocks().is_some(), gathers || at.blocks().is_some());
        let (output, scratch, steps, sends, recvs) = Default::default();
        let mut rank = Self { at, cuts, output, scratch, round: 0, steps, sends, recvs, done: false };
        rank.start_round();
        rank
    }

    /// One name for all the names that a piece of memory has.
    fn place(&self, block: Block) -> Block {
        let (at, (cut_input, cut_output)) = (&self.at, self.cuts);
        let own = if at.in_place && (cut_input || cut_output) { at.rank } else { 0 };
        match block {
            Block::Scratch { slot, .. } => {
                assert!(slot < at.scratch_slots(), "slot {slot} in {at:?}");
                Block::Scratch { slot, like: 0 }
            }
            Block::Output(index) => Block::Output(if cut_output { index } else { own }),
            Block::Input(index) if at.in_place => Block::Output(if cut_input { index } else { own }),
            Block::Input(index) => Block::Input(if cut_input { index } else { 0 }),
        }
    }

    fn read(&self, block: Block) -> Value {
        let at = &self.at;
        let gives = at.rank == at.root || at.operation.flow() != Flow::FromRoot;
        let given = |index: usize| {
            let is_input = self.place(block) == self.place(Block::Input(index));
            (gives && is_input).then(|| contribution(at.rank, if self.cuts.0 { index } else { 0 }))
        };
        let value = match self.place(block) {
            Block::Input(index) => given(index),
            Block::Output(index) => self.output.get(index).copied().flatten().or_else(|| given(index)),
            Block::Scratch { slot, .. } => self.scratch.get(slot).copied().flatten(),
        };
        value.unwrap_or_else(|| panic!("{block:?} is read unset in {at:?}"))
    }

    fn write(&mut self, block: Block, value: Value) {
        let at = self.at;
        let takes = !at.sources().is_empty();
        let (memory, index) = match (block, self.place(block)) {
            (Block::Output(_), Block::Output(index)) if takes => (&mut self.output, index),
            (Block::Scratch { slot, like }, _) => {
                // Where blocks differ in length, scratch has to be as long as what it holds.
                let is_uneven = at.blocks().is_some() || at.operation == ReduceScatterV;
                assert!(!is_uneven || like == usize::from(value.index), "{block:?} in {at:?}");
                (&mut self.scratch, slot)
            }
            _ => panic!("{block:?} is written in {at:?}"),
        };
        memory.resize(memory.len().max(index + 1), None);
        memory[index] = Some(value);
    }

    fn start_round(&mut self) {
        self.steps.clear();
        self.done = !self.at.round(self.round, &mut self.steps);
        self.round += 1;
        let (mut sent, mut landed) = (Vec::new(), Vec::new());
        for &step in &self.steps {
            match step {
                Step::Send { to, block } => sent.push((to, block)),
                Step::Recv { from, block } => landed.push((from, block)),
                _ => {}
            }
        }
        let mut used: HashSet<_> = sent.iter().map(|&(_, block)| self.place(block)).collect();
        for &(_, block) in landed.iter().filter(|_| self.at.operation != Barrier) {
            assert!(used.insert(self.place(block)), "{block:?} is received while in use in {:?}", self.at);
        }
        for (list, queues) in [(sent, &mut self.sends), (landed, &mut self.recvs)] {
            for run in list.chunk_by(|a, b| a.0 == b.0) {
                // The executor sorts the pieces of a schedule whose segments overlap.
                let is_in_order = !queues.contains_key(&run[0].0) || self.at.period().is_some();
                assert!(is_in_order && run[0].0 != self.at.rank, "a peer's pieces are apart in {:?}", self.at);
                queues.entry(run[0].0).or_default().extend(run.iter().map(|entry| entry.1));
            }
        }
    }

    fn fold(&mut self, to: Block, sources: impl Iterator<Item = Block>, last: bool) {
        let add = |a: Value, b: Value| {
            assert_eq!((a.index, a.divisions, b.divisions), (b.index, 0, 0));
            let tree = checksum([a.tree.min(b.tree), a.tree.max(b.tree)].map(u64::from));
            let run_end = b.run_end.filter(|&end| b.count == 1 && a.run_end == Some(end.wrapping_sub(1)));
            Value { weight: a.weight.wrapping_add(b.weight), count: a.count + b.count, tree, run_end, ..a }
        };
        let sum = sources.map(|block| self.read(block)).reduce(add).unwrap();
        self.write(to, Value { divisions: last.into(), ..sum });
    }

    fn finish_round(&mut self) {
        let Schedule { rank, ranks, .. } = self.at;
        for step in std::mem::take(&mut self.steps) {
            match step {
                Step::Copy { to, from } => self.write(to, self.read(from)),
                Step::Reduce { to, left, right, last } => self.fold(to, [left, right].into_iter(), last),
                Step::FoldRanks { to, index } => {
                    let of =
                        |slot| if slot == rank { Block::Input(index) } else { Block::Scratch { slot, like: index } };
                    self.fold(to, (0..self.at.operation.flow().terms(rank, ranks)).map(of), true);
                }
                Step::Send { .. } | Step::Recv { .. } => {}
            }
        }
        self.start_round();
    }
}

fn simulate(job: &mut [Rank<'_>]) {
    while job.iter().any(|rank| !rank.done) {
        let mut progressed = false;
        for from in 0..job.len() {
            let mut sends = std::mem::take(&mut job[from].sends);
            sends.retain(|&to, sources| {
                let Some(mut targets) = job[to].recvs.remove(&from) else { return true };
                let lines_up = job[from].at.period().is_none() || job[from].round == job[to].round;
                assert!(lines_up, "rounds do not line up in {:?}", job[from].at);
                let count = sources.len().min(targets.len());
                for (source, target) in sources.drain(..count).zip(targets.drain(..count)) {
                    let value = job[from].read(source);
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
        assert!(progressed, "deadlock in {:?}", job[0].at);
    }
}

fn check_results(job: &[Rank<'_>]) {
    let (Schedule { operation, algorithm, ranks, root, .. }, (cut_input, cut_output)) = (job[0].at, job[0].cuts);
    let (blocks, is_scan) = (job[0].at.blocks(), matches!(operation, Scan | ExclusiveScan));
    for rank in job.iter().filter(|rank| !rank.at.sources().is_empty()) {
        let (terms, all) = (rank.at.sources().len() as u16, rank.at.sources().map(weight).fold(0, u64::wrapping_add));
        for block in 0..blocks.unwrap_or(if cut_output { ranks } else { 1 }) {
            let (at, got) = (&rank.at, rank.read(Block::Output(block)));
            let index = if blocks.is_some() { block } else { at.rank * usize::from(cut_input) };
            let expected = match operation {
                _ if operation.reduces() => Value {
                    weight: all,
                    count: terms,
                    tree: if operation == AllReduce { job[0].read(Block::Output(block)).tree } else { got.tree },
                    run_end: if algorithm.keeps_rank_order() { Some(terms - 1) } else { got.run_end },
                    divisions: (ranks > 1 && (!is_scan || algorithm.keeps_rank_order())).into(),
                    index: index as u16,
                },
                _ if operation.flow() == Flow::FromRoot => contribution(root, index),
                _ => contribution(block, index),
            };
            assert_eq!(got, expected, "block {block} in {at:?}");
        }
    }
}

/// Even, interleaved, and uneven with the first rank alone.
const PLACEMENTS: [fn(usize) -> usize; 3] = [|rank| rank - rank % 4, |rank| rank % 3, |rank| rank.isqrt().pow(2)];

/// Past a thousand ranks, a schedule in which every rank handles every block takes many seconds. Of those, this keeps the
/// ones that the cost model picks for all_reduce.
fn is_affordable(at: &Schedule<'_>) -> bool {
    let is_light = matches!(at.operation, Barrier | Broadcast | Gather | Scatter | Reduce) && at.blocks().is_none();
    let is_picked = match at.algorithm {
        Algorithm::RecursiveDoubling | Algorithm::HalvingDoubling => true,
        Algorithm::ChunkedRing => at.hosts.is_some_and(|hosts| hosts.largest() == 4),
        _ => false,
    };
    at.ranks <= 1000 || is_light || is_picked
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
        let flat = Schedule { operation, algorithm, rank: 0, ranks, root, in_place, radix: 2, hosts: None };
        let by_radix =
            radices.iter().map(|&radix| Schedule { radix, ..flat }).filter(|_| algorithm == Algorithm::Bcube);
        let by_host = placements
            .iter()
            .map(|hosts| Schedule { hosts: Some(hosts), ..flat })
            .filter(|at| at.two_levels().is_some());
        for at in [flat].into_iter().chain(by_radix).chain(by_host).filter(is_affordable) {
            let mut job: Vec<_> = (0..ranks).map(|rank| Rank::new(Schedule { rank, ..at })).collect();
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
