//! Two levels of an ordinary schedule: one inside each host, and one between a leader from each. Segments make the
//! levels a pipeline.

use super::Block::{self, Input, Output, Scratch};
use super::{Hosts, Schedule, Step};
use crate::bootstrap::config::Algorithm;
use crate::types::operation::Operation;

/// The rounds of any tree or chain.
const TREE_ROUNDS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Inside,
    Between,
}

pub(super) struct Leaders<'a> {
    pub at: &'a Schedule<'a>,
    pub hosts: &'a Hosts,
}

impl Leaders<'_> {
    fn leader(&self, host: usize) -> usize {
        if host == self.hosts.of(self.at.root) { self.at.root } else { self.hosts.members(host)[0] }
    }

    /// One round of `operation` on one level, with `buffers` for its input and output.
    fn run(&self, level: Level, operation: Operation, buffers: (Block, Block), round: usize, steps: &mut Vec<Step>) {
        let (Self { at, hosts }, first) = (self, steps.len());
        let (here, leader) = (hosts.of(at.rank), self.leader(hosts.of(at.rank)));
        let (rank, ranks, root) = match level {
            Level::Inside => (hosts.position(at.rank), hosts.members(here).len(), hosts.position(leader)),
            Level::Between if at.rank == leader => (here, hosts.count(), hosts.of(at.root)),
            Level::Between => return,
        };
        let algorithm = if operation == at.operation { at.algorithm } else { Algorithm::Tree };
        Schedule { operation, algorithm, rank, ranks, root, hosts: None, ..**at }.round(round, steps);

        let peer = |rank: usize| if level == Level::Inside { hosts.members(here)[rank] } else { self.leader(rank) };
        let block = |block| match block {
            Input(_) => buffers.0,
            Output(_) => buffers.1,
            // Slot 0 carries a host's result from one level to the other.
            Scratch { slot, like } => Scratch { slot: slot + 1, like },
        };
        for step in &mut steps[first..] {
            *step = match *step {
                Step::Send { to, block: sent } => Step::Send { to: peer(to), block: block(sent) },
                Step::Recv { from, block: landing } => Step::Recv { from: peer(from), block: block(landing) },
                Step::Copy { to, from } => Step::Copy { to: block(to), from: block(from) },
                Step::Reduce { to, left, right, last } => Step::Reduce {
                    to: block(to),
                    left: block(left),
                    right: block(right),
                    last: last && level == Level::Between,
                },
                fold => fold,
            };
        }
    }

    pub fn round(&self, mut round: usize, steps: &mut Vec<Step>) -> bool {
        use Level::*;
        use Operation::*;
        let (input, output, carried) = (Input(0), Output(0), Scratch { slot: 0, like: 0 });
        let spread = |level| (level, Broadcast, (output, output), TREE_ROUNDS);
        let swaps = (Between, AllReduce, (output, output), self.hosts.count().ilog2() as usize + 2);
        let phases: &[_] = match self.at.operation {
            Broadcast => &[spread(Between), spread(Inside)],
            Reduce => {
                &[(Inside, Reduce, (input, carried), TREE_ROUNDS), (Between, Reduce, (carried, output), TREE_ROUNDS)]
            }
            _ => &[(Inside, Reduce, (input, output), TREE_ROUNDS), swaps, spread(Inside)],
        };
        for &(level, operation, buffers, rounds) in phases {
            if round < rounds {
                self.run(level, operation, buffers, round, steps);
                return true;
            }
            round -= rounds;
        }
        false
    }
}
