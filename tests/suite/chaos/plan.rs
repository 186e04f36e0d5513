//! A random program and a random fault, which every process works out for itself from the seed.

use std::time::Duration;

use anyccl::{DType, ReduceOp};

use crate::support::Damage;
use crate::support::firewall::{Verdict, Way};
use crate::support::reference::mix;
use crate::support::scenario::{COLLECTIVES, Placement, Scenario};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Stop,
    Mismatch,
    Abort,
    Cut(Damage),
    /// The victim has a test host to itself, which is cut off for this long, or for good.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Outage(Way, Verdict, Option<Duration>),
}

#[derive(Clone, Debug)]
pub enum Action {
    Collective(Scenario),
    /// Each rank sends this many words to the next. On a worker they are posted, with a collective in between.
    Ring(usize),
    /// Makes the next layer. Each rank of the job has a color.
    Split {
        colors: Vec<u32>,
        on_worker: bool,
    },
}

/// A layer divides all ranks into groups. Layer 0 is the job.
#[derive(Clone, Debug)]
pub struct Step {
    pub layer: usize,
    pub action: Action,
}

#[derive(Debug)]
pub struct Plan {
    pub ranks: usize,
    pub steps: Vec<Step>,
    pub fault: Fault,
    pub victim: usize,
    /// The fault comes this long after the victim has begun this step.
    pub step: usize,
    pub delay: Duration,
    /// A rank that is killed during the recovery.
    pub second_victim: Option<usize>,
    /// The ranks in the victim's group at that step.
    pub company: Vec<usize>,
}

struct Dice(u64, u64);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.1 += 1;
        (mix(self.0, self.1) % sides as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.roll(choices.len())]
    }

    fn count(&mut self) -> usize {
        let limit = self.pick(&[2, 50, 3000, 40_000, 150_000]);
        self.roll(limit)
    }

    fn scenario(&mut self) -> Scenario {
        let (operation, placement) = (self.pick(&COLLECTIVES), self.pick(&[Placement::Apart, Placement::InPlace]));
        let (dtype, op) = (self.pick(DType::ALL), self.pick(&[ReduceOp::Sum, ReduceOp::Max]));
        Scenario { dtype, op, ..Scenario::new(operation, self.count(), placement, self.roll(1 << 30) as u64) }
    }
}

impl Plan {
    /// The program of [`Plan::new`], with a fault in the network.
    #[cfg(target_os = "linux")]
    pub fn with_outage(seed: u64) -> Self {
        let mut dice = Dice(seed, 1 << 32);
        let (way, verdict) =
            (dice.pick(&[Way::In, Way::Out, Way::Both]), [Verdict::Drop, Verdict::Reject][seed as usize % 2]);
        let length = (seed % 4 < 2).then(|| Duration::from_millis(dice.roll(2000) as u64));
        Self { fault: Fault::Outage(way, verdict, length), second_victim: None, ..Self::new(5 * seed) }
    }

    pub fn new(seed: u64) -> Self {
        let mut dice = Dice(seed, 0);
        let ranks = 2 + dice.roll(7);
        // For each layer and rank, a number that only the ranks of its group share.
        let (mut layers, mut steps) = (vec![vec![0; ranks]], Vec::new());
        for _ in 0..6 + dice.roll(14) {
            let layer = dice.roll(layers.len());
            let action = match dice.roll(6) {
                0 => {
                    let colors: Vec<_> = (0..ranks).map(|_| dice.pick(&[0, 0, 1])).collect();
                    layers.push(layers[layer].iter().zip(&colors).map(|(group, color)| 2 * group + color).collect());
                    Action::Split { colors, on_worker: dice.roll(2) == 0 }
                }
                1 => Action::Ring(dice.count()),
                _ => Action::Collective(dice.scenario()),
            };
            steps.push(Step { layer, action });
        }
        let damage = dice.pick(&[Damage::Reset, Damage::Close]);
        let fault = [Fault::Kill, Fault::Stop, Fault::Mismatch, Fault::Abort, Fault::Cut(damage)][seed as usize % 5];
        let (victim, step, other) = (dice.roll(ranks), dice.roll(steps.len()), dice.roll(ranks));
        let company_in =
            |layer: usize| (0..ranks).filter(|&rank| layers[layer][rank] == layers[layer][victim]).collect::<Vec<_>>();
        // A rank cannot disagree with itself.
        let layer = Some(steps[step].layer).filter(|&layer| company_in(layer).len() > 1).unwrap_or(0);
        if fault == Fault::Mismatch {
            steps.insert(step, Step { layer, action: Action::Collective(dice.scenario()) });
        }
        let longest = dice.pick(&[1, 300, 5000]);
        let (delay, company) = (Duration::from_micros(dice.roll(longest) as u64), company_in(layer));
        let second_victim =
            (fault == Fault::Kill && other != victim && ranks > 2 && dice.roll(2) == 0).then_some(other);
        Self { ranks, steps, fault, victim, step, delay, second_victim, company }
    }
}
