//! The rooted collectives, over a binomial tree, a chain or a star. Segments make the chain a pipeline.
//!
//! Nodes are numbered from the root, so that every subtree is a range of them.

use std::ops::Range;

use super::Block::{Input, Output, Scratch};
use super::{Schedule, Step};
use crate::bootstrap::config::Algorithm;

#[derive(Clone, Copy)]
pub(super) struct Tree<'a> {
    schedule: &'a Schedule<'a>,
    node: usize,
}

impl<'a> Tree<'a> {
    pub fn new(schedule: &'a Schedule<'a>) -> Self {
        Self { schedule, node: schedule.below(schedule.root) }
    }

    fn rank(self, node: usize) -> usize {
        (node + self.schedule.root) % self.schedule.ranks
    }

    fn parent(self) -> Option<usize> {
        let before = self.node.checked_sub(1)?;
        Some(self.rank(match self.schedule.algorithm {
            Algorithm::Tree => self.node & before,
            Algorithm::Chain => before,
            _ => 0,
        }))
    }

    fn subtree(self, node: usize) -> Range<usize> {
        let span = match self.schedule.algorithm {
            _ if node == 0 => self.schedule.ranks,
            Algorithm::Tree => 1 << node.trailing_zeros(),
            Algorithm::Chain => self.schedule.ranks,
            _ => 1,
        };
        node..(node + span).min(self.schedule.ranks)
    }

    /// The child nodes, with the smallest subtree first. Each child's subtree starts where the previous one's ends.
    fn children(self) -> impl Iterator<Item = usize> {
        let end = self.subtree(self.node).end;
        let inside = move |node: usize| (node < end).then_some(node);
        std::iter::successors(inside(self.node + 1), move |&child| inside(self.subtree(child).end))
    }

    /// Each node below this one, with the rank of the child that leads to it.
    fn descendants(self) -> impl Iterator<Item = (usize, usize)> {
        self.children().flat_map(move |child| self.subtree(child).map(move |node| (node, self.rank(child))))
    }

    /// The scratch slot that holds a descendant's block on its way through this node.
    fn relay_slot(self, node: usize) -> super::Block {
        Scratch { slot: node - self.node, like: 0 }
    }

    pub fn broadcast(self, round: usize, steps: &mut Vec<Step>) -> bool {
        match round {
            0 => steps.extend(self.parent().map(|from| Step::Recv { from, block: Output(0) })),
            1 => {
                // The deepest subtree has to start first.
                let first = steps.len();
                steps.extend(self.children().map(|child| Step::Send { to: self.rank(child), block: Output(0) }));
                steps[first..].reverse();
            }
            _ => return false,
        }
        true
    }

    pub fn reduce(self, round: usize, steps: &mut Vec<Step>) -> bool {
        let (children, partial) = (self.children().count(), Scratch { slot: 0, like: 0 });
        match round {
            0 => {
                for (slot, child) in self.children().enumerate() {
                    let (incoming, last) = (Scratch { slot, like: 0 }, self.node == 0 && slot + 1 == children);
                    let (to, left) =
                        (if last { Output(0) } else { partial }, if slot == 0 { Input(0) } else { partial });
                    steps.push(Step::Recv { from: self.rank(child), block: incoming });
                    steps.push(Step::Reduce { to, left, right: incoming, last });
                }
            }
            1 => steps.extend(
                self.parent().map(|to| Step::Send { to, block: if children == 0 { Input(0) } else { partial } }),
            ),
            _ => return false,
        }
        true
    }

    pub fn gather(self, round: usize, steps: &mut Vec<Step>) -> bool {
        match (round, self.parent()) {
            // The root copies its own block first, while the others' are on their way.
            (0, None) => steps.push(Step::Copy { to: Output(self.schedule.rank), from: Input(0) }),
            (1, None) => {
                steps.extend(self.descendants().map(|(node, from)| Step::Recv { from, block: Output(self.rank(node)) }))
            }
            (0, Some(_)) => {
                steps.extend(self.descendants().map(|(node, from)| Step::Recv { from, block: self.relay_slot(node) }))
            }
            (1, Some(to)) => {
                steps.push(Step::Send { to, block: Input(0) });
                steps.extend(self.descendants().map(|(node, _)| Step::Send { to, block: self.relay_slot(node) }));
            }
            _ => return false,
        }
        true
    }

    pub fn scatter(self, round: usize, steps: &mut Vec<Step>) -> bool {
        match (round, self.parent()) {
            (0, None) => {
                steps.extend(self.descendants().map(|(node, to)| Step::Send { to, block: Input(self.rank(node)) }));
                steps.push(Step::Copy { to: Output(0), from: Input(self.schedule.rank) });
            }
            (0, Some(from)) => {
                steps.push(Step::Recv { from, block: Output(0) });
                steps.extend(self.descendants().map(|(node, _)| Step::Recv { from, block: self.relay_slot(node) }));
            }
            (1, Some(_)) => {
                steps.extend(self.descendants().map(|(node, to)| Step::Send { to, block: self.relay_slot(node) }))
            }
            _ => return false,
        }
        true
    }
}
