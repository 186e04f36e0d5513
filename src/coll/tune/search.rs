//! The search for one case. A *heat* times a few choices, one after another. The first settles how a large result is
//! stored, which gains the most for the fewest calls. The next has every method, and if two come close they meet again at
//! more length. The rest descend from the best method, and from a close second, a step in one coordinate at a time.
//!
//! It moves on by counting calls and by the times given to [`Search::conclude`], never by its own clock. Ranks that make
//! the same calls and agree on those times therefore always make the same choice.

use super::LATENCY_BYTES;
use super::space::Space;
use crate::comm::tuning::Choice;
use crate::types::signature::checksum;

const MOST_ENTRANTS: usize = 8;
const MOST_SAMPLES: usize = 5;
const MOST_STEPS: u32 = 6;
/// The first calls also pay for page faults and for opening links.
const UNTIMED_AT_FIRST: u32 = 2;
/// A method that leaves its data in a shared cache takes this many calls to reach its full speed.
const DUEL_WARM_UPS: usize = 8;
/// The choice in use is timed again after about this many nanoseconds of calls.
const CHECK_EVERY: u64 = 10_000_000;
/// Checks and trials wait until the calls have taken this many times what the last one lost. Trials are repeated without
/// any drift, since some changes help only the other choices.
const THRIFT: u64 = 150;
const SOONEST_RETRIAL: u64 = 256;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Fixed,
    /// With the calls until the next check.
    Settled(u32),
    Check,
    Stores,
    Methods,
    Duel,
    /// With the steps so far.
    Descent(u32),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Temper {
    Fixed,
    Thrifty,
    /// Changes with every call, whatever the times say.
    Restless,
}

/// How a call is timed. Its number is that of the rounds in which the ranks first wait for each other.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timing {
    None,
    Rough,
    /// A rank that waited long in the first round is asleep, and would be timed waking up.
    Careful,
}

#[derive(Clone)]
pub(super) struct Search {
    pub space: Space,
    pub best: Choice,
    is_restless: bool,
    phase: Phase,
    /// The first is `best`.
    entrants: [Choice; MOST_ENTRANTS],
    entrant_count: usize,
    /// Calls that only move the caches to their new state, and timed ones, for each entrant.
    warm_ups: usize,
    samples: usize,
    /// The calls in one sample.
    stride: usize,
    /// About how many rounds between the ranks take as long as one call.
    rounds_per_call: u64,
    calls: usize,
    times: [u64; MOST_ENTRANTS * MOST_SAMPLES],
    /// What `best` took when it was last compared with others, or 0.
    expected: u64,
    /// The latency between the ranks at that time, or 0.
    latency: u64,
    /// Checks in a row that were far from either, and how many it takes to search again.
    drifts: u32,
    patience: u32,
    /// What the current trial started from, and the nanoseconds that it has lost.
    former: Choice,
    lost: u64,
    calls_until_trial: u64,
}

impl Search {
    /// With a `known` choice, it does not begin with a trial.
    pub fn new(space: Space, bytes: usize, temper: Temper, known: Option<Choice>) -> Self {
        let (best, is_restless) = (known.unwrap_or(space.usual), temper == Temper::Restless);
        // A long call washes out the caches and evens out noise by itself.
        let (warm_ups, samples) = match bytes >> 20 {
            _ if is_restless => (0, 1),
            32.. => (0, 1),
            8.. => (1, 3),
            // These fit a shared cache, which takes some calls to fill.
            2.. => (3, 3),
            _ => (((512 << 10) / bytes.max(1)).clamp(2, 8), MOST_SAMPLES),
        };
        let phase = match temper == Temper::Fixed || !space.has_alternatives() {
            true => Phase::Fixed,
            false => Phase::Settled(if samples == 1 { 1 } else { UNTIMED_AT_FIRST }),
        };
        Self {
            space,
            best,
            is_restless,
            phase,
            entrants: [best; _],
            entrant_count: 1,
            warm_ups,
            samples,
            stride: 1,
            rounds_per_call: 1 + bytes as u64 / LATENCY_BYTES as u64,
            calls: 0,
            times: [0; _],
            expected: 0,
            latency: 0,
            drifts: 0,
            patience: 2,
            former: best,
            lost: 0,
            calls_until_trial: if known.is_some() && !is_restless { 4 * SOONEST_RETRIAL } else { 0 },
        }
    }

    /// For transfers, whose ranks cannot wait for each other or agree. Two ranks that exchange take turns at being ahead,
    /// so a sample is several calls, and the one that follows the other's choice does so a call late.
    pub fn alone(self) -> Self {
        let (stride, warm_ups) = (self.warm_ups.next_multiple_of(2).max(2), self.warm_ups + 1);
        if self.is_restless { self } else { Self { stride, warm_ups, ..self } }
    }

    /// A device has no caches to warm, but the first use of an algorithm connects it.
    pub fn on_device(self) -> Self {
        if self.is_restless { self } else { Self { warm_ups: 1, samples: 3, ..self } }
    }

    pub fn is_fixed(&self) -> bool {
        self.phase == Phase::Fixed
    }

    /// The choice for the next call, and how that call is to be timed.
    #[inline]
    pub fn turn(&self) -> (Choice, Timing) {
        match self.phase {
            Phase::Fixed | Phase::Settled(_) => (self.best, Timing::None),
            _ => match self.place() {
                Ok((entrant, _)) => {
                    (self.entrants[entrant], if self.is_routine() { Timing::Rough } else { Timing::Careful })
                }
                Err(entrant) => (self.entrants[entrant], Timing::None),
            },
        }
    }

    /// Whether this is a check with nothing to suspect.
    fn is_routine(&self) -> bool {
        self.phase == Phase::Check && self.drifts == 0 && self.expected != 0
    }

    fn samples(&self) -> usize {
        if self.is_routine() { 1 } else { self.samples }
    }

    /// The entrant of the next call, with the number of its sample unless it is a warm-up.
    fn place(&self) -> Result<(usize, usize), usize> {
        let (entrant, call) = (self.calls / self.calls_each(), self.calls % self.calls_each());
        let timed = call.checked_sub(self.calls_each() - self.samples() * self.stride);
        timed.map(|call| (entrant, call / self.stride)).ok_or(entrant)
    }

    fn calls_each(&self) -> usize {
        let warm_ups = match self.phase {
            Phase::Check => 0,
            Phase::Duel => self.warm_ups.max(DUEL_WARM_UPS),
            _ => self.warm_ups,
        };
        self.samples() * self.stride + warm_ups
    }

    /// Counts a call. If this returns times, each has to become the longest of all ranks', and `conclude` be called.
    #[inline]
    pub fn record(&mut self, nanos: u64) -> Option<&mut [u64]> {
        match &mut self.phase {
            Phase::Fixed => None,
            Phase::Settled(left @ 2..) => {
                *left -= 1;
                None
            }
            _ => self.record_in_heat(nanos),
        }
    }

    #[inline(never)]
    fn record_in_heat(&mut self, nanos: u64) -> Option<&mut [u64]> {
        if let Phase::Settled(_) = self.phase {
            match self.calls_until_trial {
                0 => self.begin_trial(),
                _ => self.begin(Phase::Check, [self.best; _], 1),
            }
            return None;
        }
        let place = self.place();
        self.calls += 1;
        let (entrant, sample) = place.ok()?;
        self.times[entrant * self.samples + sample] += (nanos / self.stride as u64).max(1);
        let is_over = self.calls == self.entrant_count * self.calls_each();
        is_over.then(|| self.times())
    }

    pub fn times(&mut self) -> &mut [u64] {
        let count = self.entrant_count * self.samples();
        &mut self.times[..count]
    }

    fn begin(&mut self, phase: Phase, entrants: [Choice; MOST_ENTRANTS], count: usize) {
        (self.phase, self.entrants, self.entrant_count, self.calls) = (phase, entrants, count, 0);
        self.times.fill(0);
    }

    /// `best`, and as many of the others as there is room for.
    fn field(&self, others: impl Iterator<Item = Choice>) -> ([Choice; MOST_ENTRANTS], usize) {
        let (mut entrants, mut count) = ([self.best; _], 1);
        for choice in others.filter(|&choice| choice != self.best).take(MOST_ENTRANTS - 1) {
            entrants[count] = choice;
            count += 1;
        }
        (entrants, count)
    }

    fn begin_trial(&mut self) {
        (self.former, self.lost) = (self.best, 0);
        // A call that is timed only once is too long for another heat.
        if self.space.may_stream_result && (self.samples > 1 || self.is_restless) {
            let flipped = Choice { streams_result: !self.best.streams_result, ..self.best };
            let (entrants, count) = self.field([flipped].into_iter());
            self.begin(Phase::Stores, entrants, count);
        } else {
            self.compare_methods();
        }
    }

    fn compare_methods(&mut self) {
        let (entrants, count) = self.field(self.space.rivals(self.best));
        if count > 1 { self.begin(Phase::Methods, entrants, count) } else { self.descend(0, self.best, None) }
    }

    /// `left` is the choice that the last step came from.
    fn descend(&mut self, steps: u32, left: Choice, runner_up: Option<Choice>) {
        let starts = [Some(self.best), runner_up].into_iter().flatten();
        let (entrants, count) =
            self.field(starts.flat_map(|start| self.space.neighbours(start)).filter(|&choice| choice != left));
        if count > 1 && steps < MOST_STEPS { self.begin(Phase::Descent(steps), entrants, count) } else { self.settle() }
    }

    fn settle(&mut self) {
        // Drift that changes nothing is noise, of which a shared machine has much.
        self.patience = if self.best == self.former && self.drifts > 0 { (2 * self.patience).min(16) } else { 2 };
        self.drifts = 0;
        let earned = THRIFT.saturating_mul(self.lost) / self.expected.max(1);
        self.calls_until_trial = earned.max(SOONEST_RETRIAL);
        if self.is_restless { self.begin_trial() } else { self.rest(self.expected) }
    }

    fn rest(&mut self, nanos: u64) {
        // A routine check takes two rounds.
        let calls = (CHECK_EVERY / nanos.max(1)).clamp((2 * THRIFT / self.rounds_per_call).max(8), 2048);
        self.calls_until_trial = self.calls_until_trial.saturating_sub(calls);
        self.phase = Phase::Settled(calls as u32);
    }

    pub fn conclude(&mut self, latency: u64) {
        let (mut medians, count, samples) = ([0; MOST_ENTRANTS], self.entrant_count, self.samples());
        for (median, times) in medians.iter_mut().zip(self.times.chunks_exact_mut(samples)).take(count) {
            times.sort_unstable();
            *median = times[times.len() / 2];
        }
        let medians = &medians[..count];
        if self.phase == Phase::Check {
            return self.conclude_check(medians[0], latency);
        }
        // A small lead may be noise.
        let margin = medians[0] / if self.samples == 1 { 12 } else { 32 };
        let winner = match self.is_restless {
            true => checksum(medians.iter().copied()) as usize % count,
            false => {
                (1..count).min_by_key(|&at| medians[at]).filter(|&at| medians[at] < medians[0] - margin).unwrap_or(0)
            }
        };
        let (left, won) = (self.best, medians[winner]);
        let losses = medians.iter().fold(0u64, |sum, median| sum.saturating_add(median.saturating_sub(won)));
        let waits = won.saturating_mul(2 * (count * samples) as u64 + 1) / self.rounds_per_call;
        self.lost = self.lost.saturating_add(losses.saturating_mul(self.calls_each() as u64)).saturating_add(waits);
        (self.best, self.expected) = (self.entrants[winner], won);
        // A move during the descent has to show at the next check, since the methods were compared before it.
        if matches!(self.phase, Phase::Methods) || self.space.methods.len() == 1 {
            self.latency = latency;
        }
        match self.phase {
            Phase::Stores => self.compare_methods(),
            Phase::Descent(_) if winner == 0 || self.is_restless => self.settle(),
            Phase::Descent(steps) => self.descend(steps + 1, left, None),
            _ => {
                let second = (0..count).filter(|&at| at != winner).min_by_key(|&at| medians[at]);
                let within = |share: u64| {
                    second.filter(|&at| medians[at].saturating_sub(won) < won / share).map(|at| self.entrants[at])
                };
                // Calls that need at most one warm-up have no cache to fill.
                if let Some(rival) =
                    within(4).filter(|_| self.phase == Phase::Methods && self.warm_ups > 1 && self.samples > 1)
                {
                    let (entrants, count) = self.field([rival].into_iter());
                    return self.begin(Phase::Duel, entrants, count);
                }
                let share = if self.phase == Phase::Duel { 16 } else { 8 };
                self.descend(0, self.best, within(share).filter(|_| self.samples > 1))
            }
        }
    }

    fn conclude_check(&mut self, nanos: u64, latency: u64) {
        if self.expected == 0 {
            (self.expected, self.latency) = (nanos, latency);
        }
        let ratio = |now: u64, then: u64| now.max(then) as f64 / now.min(then).max(1) as f64;
        self.drifts =
            if ratio(nanos, self.expected) > 1.4 || ratio(latency, self.latency) > 1.8 { self.drifts + 1 } else { 0 };
        match self.drifts {
            drifts if drifts >= self.patience => self.begin_trial(),
            // Several times as slow, and every call that goes by costs more than looking again does.
            1.. if nanos > 4 * self.expected => self.phase = Phase::Settled(8),
            _ => self.rest(nanos),
        }
    }
}

#[cfg(test)]
mod tests;
