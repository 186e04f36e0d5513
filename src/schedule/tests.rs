//! Runs every schedule on symbols, with no buffering between ranks. That shows that sends match receives, that nothing
//! deadlocks, that no round overwrites what it still needs, and that each contribution is counted once.

use std::collections::{HashMap, VecDeque};

use super::*;
use crate::signature::Operation::*;

/// What a block holds: which ranks' block `index` went into it, and in what order.
#[derive(Clone, Debug, PartialEq)]
struct Value {
    index: usize,
    ranks: Vec<usize>,
    /// The same for equal trees of additions, whichever side each operand is on.
    tree: u64,
    divisions: u32,
}

struct Rank {
    at: Schedule,
    memory: HashMap<Block, Value>,
    round: usize,
    steps: Vec<Step>,
    sends: HashMap<usize, VecDeque<Block>>,
    recvs: HashMap<usize, VecDeque<Block>>,
    done: bool,
}

fn cuts(at: &Schedule) -> (bool, bool) {
    let scatters = matches!(at.operation, ReduceScatter | ReduceScatterV | Scatter | ScatterV | AllToAll | AllToAllV);
    let gathers = matches!(at.operation, AllGather | AllGatherV | Gather | GatherV | AllToAll | AllToAllV);
    (scatters || at.cuts_buffers(), gathers || at.cuts_buffers())
}

impl Rank {
    fn new(at: Schedule) -> Self {
        let (memory, steps, sends, recvs) = Default::default();
        let mut rank = Self { at, memory, round: 0, steps, sends, recvs, done: false };
        if at.rank == at.root || !matches!(at.operation, Broadcast | Scatter | ScatterV) {
            for index in 0..if cuts(&at).0 { at.ranks } else { 1 } {
                let value = Value { index, ranks: vec![at.rank], tree: at.rank as u64, divisions: 0 };
                rank.memory.insert(rank.place(Block::Input(index)), value);
            }
        }
        rank.start_round();
        rank
    }

    /// One name for all the names that a piece of memory has.
    fn place(&self, block: Block) -> Block {
        let (at, (cut_input, cut_output)) = (&self.at, cuts(&self.at));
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
        self.memory
            .get(&self.place(block))
            .unwrap_or_else(|| panic!("{block:?} is read unset in {:?}", self.at))
            .clone()
    }

    fn write(&mut self, block: Block, value: Value) {
        let at = self.at;
        assert!(!matches!(block, Block::Input(_)), "the input is written in {at:?}");
        assert!(
            matches!(block, Block::Scratch { .. })
                || at.rank == at.root
                || !matches!(at.operation, Reduce | Gather | GatherV)
        );
        // Where blocks differ in length, scratch has to be as long as what it holds.
        if let Block::Scratch { like, .. } = block
            && (at.cuts_buffers() || at.operation == ReduceScatterV)
        {
            assert_eq!(like, value.index, "{at:?}");
        }
        self.memory.insert(self.place(block), value);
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
        let mut used: Vec<_> = sent.iter().map(|&(_, block)| self.place(block)).collect();
        for &(_, block) in landed.iter().filter(|_| self.at.operation != Barrier) {
            assert!(!used.contains(&self.place(block)), "{block:?} is received while in use in {:?}", self.at);
            used.push(self.place(block));
        }
        for (list, queues) in [(sent, &mut self.sends), (landed, &mut self.recvs)] {
            for run in list.chunk_by(|a, b| a.0 == b.0) {
                let earlier = queues.insert(run[0].0, run.iter().map(|entry| entry.1).collect());
                assert!(earlier.is_none() && run[0].0 != self.at.rank, "a peer's pieces are apart in {:?}", self.at);
            }
        }
    }

    fn fold(&mut self, to: Block, sources: impl Iterator<Item = Block>, last: bool) {
        let add = |a: Value, b: Value| {
            assert_eq!((a.index, a.divisions, b.divisions), (b.index, 0, 0));
            let tree = crate::signature::checksum([a.tree.min(b.tree), a.tree.max(b.tree)]).into();
            Value { ranks: [a.ranks, b.ranks].concat(), tree, ..a }
        };
        let sum = sources.map(|block| self.read(block)).reduce(add).unwrap();
        self.write(to, Value { divisions: last.into(), ..sum });
    }

    fn finish_round(&mut self) {
        let Schedule { rank, ranks, .. } = self.at;
        for step in self.steps.clone() {
            match step {
                Step::Copy { to, from } => self.write(to, self.read(from)),
                Step::Reduce { to, left, right, last } => self.fold(to, [left, right].into_iter(), last),
                Step::FoldRanks { to, index } => {
                    let of =
                        |slot| if slot == rank { Block::Input(index) } else { Block::Scratch { slot, like: index } };
                    self.fold(to, (0..ranks).map(of), true);
                }
                Step::Send { .. } | Step::Recv { .. } => {}
            }
        }
        self.start_round();
    }
}

fn simulate(job: &mut [Rank]) {
    while job.iter().any(|rank| !rank.done) {
        let mut progressed = false;
        for from in 0..job.len() {
            for to in job[from].sends.keys().copied().collect::<Vec<_>>() {
                while job[from].sends.contains_key(&to) && job[to].recvs.contains_key(&from) {
                    let take = |queues: &mut HashMap<usize, VecDeque<Block>>, peer| {
                        let block = queues.get_mut(&peer).unwrap().pop_front().unwrap();
                        queues.retain(|_, queue| !queue.is_empty());
                        block
                    };
                    let (source, target) = (take(&mut job[from].sends, to), take(&mut job[to].recvs, from));
                    let value = job[from].read(source);
                    job[to].write(target, value);
                    progressed = true;
                }
            }
            if !job[from].done && job[from].sends.is_empty() && job[from].recvs.is_empty() {
                job[from].finish_round();
                progressed = true;
            }
        }
        assert!(progressed, "deadlock in {:?}", job[0].at);
    }
}

fn check_results(job: &[Rank]) {
    let Schedule { operation, algorithm, ranks, root, .. } = job[0].at;
    let (cut_input, cut_output) = cuts(&job[0].at);
    let takers = job.iter().filter(|rank| rank.at.rank == root || !matches!(operation, Reduce | Gather | GatherV));
    for (rank, block) in takers.flat_map(|rank| (0..if cut_output { ranks } else { 1 }).map(move |block| (rank, block)))
    {
        let (at, mut got) = (rank.at, rank.read(Block::Output(block)));
        let index = if at.cuts_buffers() { block } else { at.rank * usize::from(cut_input) };
        let (from, divisions) = match operation {
            AllReduce | Reduce | ReduceScatter | ReduceScatterV => ((0..ranks).collect(), u32::from(ranks > 1)),
            Broadcast | Scatter | ScatterV => (vec![root], 0),
            _ => (vec![block], 0),
        };
        if operation == AllReduce {
            assert_eq!(got.tree, job[0].read(Block::Output(block)).tree, "ranks add in different orders in {at:?}");
        }
        if !algorithm.keeps_rank_order() {
            got.ranks.sort();
        }
        assert_eq!((got.index, got.ranks, got.divisions), (index, from, divisions), "block {block} in {at:?}");
    }
}

#[test]
fn every_schedule_is_right_for_any_number_of_ranks() {
    for &operation in Operation::ALL {
        for (&algorithm, ranks) in
            Algorithm::of(operation).iter().flat_map(|a| (1..=20).chain([31, 32, 33]).map(move |n| (a, n)))
        {
            for (root, in_place) in [(0, false), (ranks - 1, true), (ranks / 2, false)] {
                let in_place = in_place || operation == Broadcast;
                let mut job: Vec<_> = (0..ranks)
                    .map(|rank| Rank::new(Schedule { operation, algorithm, rank, ranks, root, in_place }))
                    .collect();
                simulate(&mut job);
                if operation != Barrier {
                    check_results(&job);
                }
            }
        }
    }
}
