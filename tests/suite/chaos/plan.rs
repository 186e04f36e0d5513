//! A random program and a random fault, which every process works out for itself from the seed.

use std::time::Duration;

use anyccl::{DType, ReduceOp};

use crate::support::LinkFault;
use crate::support::firewall::{Direction, Verdict};
use crate::support::reference::mix;
use crate::support::scenario::{COLLECTIVES, Placement, Scenario};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Stop,
    Mismatch,
    Abort,
    BreakLink(LinkFault),
    /// The victim has a test host to itself, which is cut off for this long, or for good.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Outage(Direction, Verdict, Option<Duration>),
}

#[derive(Clone, Debug)]
pub enum Action {
    Collective(Scenario),
    /// Each rank sends this many words to the next. On a worker they are posted, with a collective in between.
    Ring(usize),
    /// Makes the next level. Each rank of the job has a color.
    Split {
        colors: Vec<u32>,
        on_worker: bool,
    },
}

/// A step acts on one level, which is a division of all ranks into groups. Level 0 is the whole job.
#[derive(Clone, Debug)]
pub struct Step {
    pub level: usize,
    pub action: Action,
}

#[derive(Debug)]
pub struct Plan {
    pub ranks: usize,
    pub steps: Vec<Step>,
    pub fault: Fault,
    pub victim: usize,
    /// The fault comes `delay` after the victim has begun this step.
    pub step: usize,
    pub delay: Duration,
    /// A rank that is killed during the recovery.
    pub second_victim: Option<usize>,
    /// The ranks in the victim's group at the step of the fault.
    pub victims_group: Vec<usize>,
}

/// A generator of random numbers: a seed, and how many numbers have been drawn.
pub struct Random(pub u64, pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.1 += 1;
        (mix(self.0, self.1) % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn count(&mut self) -> usize {
        let limit = self.pick(&[2, 50, 3000, 40_000, 150_000]);
        self.below(limit)
    }

    fn scenario(&mut self) -> Scenario {
        let (operation, placement) = (self.pick(&COLLECTIVES), self.pick(&[Placement::Apart, Placement::InPlace]));
        let (dtype, op) = (self.pick(DType::ALL), self.pick(&[ReduceOp::Sum, ReduceOp::Max]));
        Scenario { dtype, op, ..Scenario::new(operation, self.count(), placement, self.below(1 << 30) as u64) }
    }
}

impl Plan {
    /// The program of [`Plan::new`], with a fault in the network.
    #[cfg(target_os = "linux")]
    pub fn with_outage(seed: u64) -> Self {
        let mut random = Random(seed, 1 << 32);
        let (direction, verdict) = (
            random.pick(&[Direction::In, Direction::Out, Direction::Both]),
            [Verdict::Drop, Verdict::Reject][seed as usize % 2],
        );
        let length = (seed % 4 < 2).then(|| Duration::from_millis(random.below(2000) as u64));
        Self { fault: Fault::Outage(direction, verdict, length), second_victim: None, ..Self::new(5 * seed) }
    }

    pub fn new(seed: u64) -> Self {
        let mut random = Random(seed, 0);
        let ranks = 2 + random.below(7);
        // For each level and rank, a number that only the ranks of its group share.
        let (mut levels, mut steps) = (vec![vec![0; ranks]], Vec::new());
        for _ in 0..6 + random.below(14) {
            let level = random.below(levels.len());
            let action = match random.below(6) {
                0 => {
                    let colors: Vec<_> = (0..ranks).map(|_| random.pick(&[0, 0, 1])).collect();
                    levels.push(levels[level].iter().zip(&colors).map(|(group, color)| 2 * group + color).collect());
                    Action::Split { colors, on_worker: random.below(2) == 0 }
                }
                1 => Action::Ring(random.count()),
                _ => Action::Collective(random.scenario()),
            };
            steps.push(Step { level, action });
        }
        let link_fault = random.pick(&[LinkFault::Reset, LinkFault::Close]);
        let fault =
            [Fault::Kill, Fault::Stop, Fault::Mismatch, Fault::Abort, Fault::BreakLink(link_fault)][seed as usize % 5];
        let (victim, step, other) = (random.below(ranks), random.below(steps.len()), random.below(ranks));
        let group_in =
            |level: usize| (0..ranks).filter(|&rank| levels[level][rank] == levels[level][victim]).collect::<Vec<_>>();
        // A rank cannot disagree with itself.
        let level = Some(steps[step].level).filter(|&level| group_in(level).len() > 1).unwrap_or(0);
        if fault == Fault::Mismatch {
            steps.insert(step, Step { level, action: Action::Collective(random.scenario()) });
        }
        let longest = random.pick(&[1, 300, 5000]);
        let (delay, victims_group) = (Duration::from_micros(random.below(longest) as u64), group_in(level));
        let second_victim =
            (fault == Fault::Kill && other != victim && ranks > 2 && random.below(2) == 0).then_some(other);
        Self { ranks, steps, fault, victim, step, delay, second_victim, victims_group }
    }
}
