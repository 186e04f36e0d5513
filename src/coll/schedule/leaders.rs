//! Two levels of an ordinary schedule: one inside each host, and one between a leader from each. Segments make the
//! levels a pipeline.

use super::Block::{self, Input, Output, Scratch};
use super::{Hosts, Schedule, Step};
use crate::bootstrap::config::Algorithm;
use crate::types::operation::Operation;

/// Every tree or chain takes this many rounds on each rank: one to receive and one to send.
const TREE_ROUNDS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum HierarchyLevel {
    IntraHost,
    InterHost,
}

pub(super) struct Leaders<'a> {
    pub schedule: &'a Schedule<'a>,
    pub hosts: &'a Hosts,
}

impl Leaders<'_> {
    fn leader(&self, host: usize) -> usize {
        if host == self.hosts.of(self.schedule.root) { self.schedule.root } else { self.hosts.members(host)[0] }
    }

    /// Appends one round of `operation` on one level, with `buffers` as its input and output.
    fn run(
        &self,
        level: HierarchyLevel,
        operation: Operation,
        buffers: (Block, Block),
        round: usize,
        steps: &mut Vec<Step>,
    ) {
        let (Self { schedule, hosts }, first) = (self, steps.len());
        let (own_host, leader) = (hosts.of(schedule.rank), self.leader(hosts.of(schedule.rank)));
        let (rank, ranks, root) = match level {
            HierarchyLevel::IntraHost => {
                (hosts.position(schedule.rank), hosts.members(own_host).len(), hosts.position(leader))
            }
            HierarchyLevel::InterHost if schedule.rank == leader => (own_host, hosts.count(), hosts.of(schedule.root)),
            HierarchyLevel::InterHost => return,
        };
        let algorithm = if operation == schedule.operation { schedule.algorithm } else { Algorithm::Tree };
        Schedule { operation, algorithm, rank, ranks, root, hosts: None, ..**schedule }.round(round, steps);

        let peer = |rank: usize| {
            if level == HierarchyLevel::IntraHost { hosts.members(own_host)[rank] } else { self.leader(rank) }
        };
        let block = |block| match block {
            Input(_) => buffers.0,
            Output(_) => buffers.1,
            // Slot 0 carries a host's result from one level to the other.
            Scratch { slot, like } => Scratch { slot: slot + 1, like },
            Block::Packed { .. } => block,
        };
        for step in &mut steps[first..] {
            *step = match *step {
                Step::Send { to, block: sent } => Step::Send { to: peer(to), block: block(sent) },
                Step::Recv { from, block: incoming } => Step::Recv { from: peer(from), block: block(incoming) },
                Step::Copy { to, from } => Step::Copy { to: block(to), from: block(from) },
                Step::Reduce { to, left, right, last } => Step::Reduce {
                    to: block(to),
                    left: block(left),
                    right: block(right),
                    last: last && level == HierarchyLevel::InterHost,
                },
                fold => fold,
            };
        }
    }

    pub fn round(&self, mut round: usize, steps: &mut Vec<Step>) -> bool {
        use HierarchyLevel::*;
        use Operation::*;
        let (input, output, host_result) = (Input(0), Output(0), Scratch { slot: 0, like: 0 });
        let broadcast = |level| (level, Broadcast, (output, output), TREE_ROUNDS);
        let doubling = (InterHost, AllReduce, (output, output), self.hosts.count().ilog2() as usize + 2);
        let phases: &[_] = match self.schedule.operation {
            Broadcast => &[broadcast(InterHost), broadcast(IntraHost)],
            Reduce => &[
                (IntraHost, Reduce, (input, host_result), TREE_ROUNDS),
                (InterHost, Reduce, (host_result, output), TREE_ROUNDS),
            ],
            _ => &[(IntraHost, Reduce, (input, output), TREE_ROUNDS), doubling, broadcast(IntraHost)],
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
