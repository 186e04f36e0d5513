//! The search for the fastest choice for one case.
//!
//! A *trial* times a few candidates, one after another. A *sweep* is a series of trials. Its first decides how a large
//! result is stored, which gains the most for the fewest calls. The next compares every method, and if two come close,
//! a longer one breaks the tie. The rest descend from the best method, and from a close second, by a step in one
//! coordinate at a time. Between sweeps, a *check* times the choice in use now and then.
//!
//! A search advances by counting calls and by the times that [`Search::conclude`] finds, never by its own clock. Ranks
//! that make the same calls and agree on those times therefore always make the same choice.

use super::space::Space;
use crate::comm::tuning::Choice;
use crate::types::signature::checksum;

/// Starting a call is taken to cost as much as moving this many bytes. That lets the times of calls of different sizes
/// in one class be compared.
pub(super) const LATENCY_BYTES: u128 = 32 << 10;
const MAX_CANDIDATES: usize = 8;
const MAX_SAMPLES: usize = 5;
const MAX_DESCENT_STEPS: u32 = 6;
/// The first calls are not timed, since they also pay for page faults and for opening links.
const INITIAL_UNTIMED_CALLS: u32 = 2;
/// A method that leaves its data in a shared cache takes this many calls to reach its full speed.
const TIE_BREAK_WARM_UPS: usize = 8;
/// The choice in use is timed again after about this many nanoseconds of calls.
const CHECK_INTERVAL_NANOS: u64 = 10_000_000;
/// A check or a sweep waits until the calls have taken this many times the overhead of the last one. Sweeps are
/// repeated even without any drift, since some changes speed up only the choices that are not in use.
const WORK_PER_OVERHEAD: u64 = 150;
const MIN_CALLS_BETWEEN_SWEEPS: u64 = 256;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Tuning is off, or there is only one choice.
    Fixed,
    /// The best choice is used untimed. The number is the calls until the next check or sweep.
    Steady(u32),
    /// The best choice is timed, to see whether its time has drifted.
    Check,
    /// Cached and streaming stores of the result are compared.
    Stores,
    /// All methods are compared.
    Methods,
    /// The two best methods are compared again, after a longer warm-up.
    TieBreak,
    /// The neighbours of the best choice are compared with it. The number is the steps taken so far.
    Descent(u32),
}

/// How a search treats its choice. This follows from the setting `tune`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// It keeps the usual choice.
    Fixed,
    /// It moves to the fastest choice, and keeps the overhead of searching small.
    Adaptive,
    /// It changes the choice with every call, whatever the times say. This is for tests.
    Restless,
}

/// How a call is timed. The discriminant is the number of rounds in which the ranks wait for each other before they
/// start their clocks.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timing {
    None,
    Rough,
    /// This takes a second round, since a rank that waited long in the first is asleep, and would be timed waking up.
    Careful,
}

#[derive(Clone)]
pub(super) struct Search {
    pub space: Space,
    pub best: Choice,
    is_restless: bool,
    phase: Phase,
    /// The choices that the current trial compares. The first is `best`.
    candidates: [Choice; MAX_CANDIDATES],
    candidate_count: usize,
    /// The untimed calls that each candidate gets first, to bring the caches to their new state.
    warm_ups: usize,
    /// How many times are measured for each candidate.
    samples: usize,
    /// The calls in one sample.
    stride: usize,
    /// About how many rounds between the ranks take as long as one call.
    rounds_per_call: u64,
    /// The calls made so far in the current trial.
    calls: usize,
    times: [u64; MAX_CANDIDATES * MAX_SAMPLES],
    /// The nanoseconds that `best` took when it was last compared with others, or 0 if that is not known.
    expected: u64,
    /// The latency between the ranks when the methods were last compared, or 0 if that is not known.
    latency: u64,
    /// How many checks in a row were far from `expected` or from `latency`.
    drifts: u32,
    /// A sweep starts when `drifts` reaches this.
    drift_limit: u32,
    best_before_sweep: Choice,
    /// The nanoseconds that the current sweep has lost to slower candidates and to waiting for other ranks.
    sweep_overhead: u64,
    calls_until_sweep: u64,
}

impl Search {
    /// `bytes` is the shortest block of the case. Given a choice that is `known` from the tuning cache, the search
    /// starts from that and puts off its first sweep.
    pub fn new(space: Space, bytes: usize, mode: Mode, known: Option<Choice>) -> Self {
        let (best, is_restless) = (known.unwrap_or(space.usual), mode == Mode::Restless);
        // A long call flushes the caches and evens out noise by itself.
        let (warm_ups, samples) = match bytes >> 20 {
            _ if is_restless => (0, 1),
            32.. => (0, 1),
            8.. => (1, 3),
            // These sizes fit a shared cache, which takes some calls to fill.
            2.. => (3, 3),
            _ => (((512 << 10) / bytes.max(1)).clamp(2, 8), MAX_SAMPLES),
        };
        let phase = match mode == Mode::Fixed || !space.has_alternatives() {
            true => Phase::Fixed,
            false => Phase::Steady(if samples == 1 { 1 } else { INITIAL_UNTIMED_CALLS }),
        };
        Self {
            space,
            best,
            is_restless,
            phase,
            candidates: [best; _],
            candidate_count: 1,
            warm_ups,
            samples,
            stride: 1,
            rounds_per_call: 1 + bytes as u64 / LATENCY_BYTES as u64,
            calls: 0,
            times: [0; _],
            expected: 0,
            latency: 0,
            drifts: 0,
            drift_limit: 2,
            best_before_sweep: best,
            sweep_overhead: 0,
            calls_until_sweep: if known.is_some() && !is_restless { 4 * MIN_CALLS_BETWEEN_SWEEPS } else { 0 },
        }
    }

    /// Adapts the search to sends and receives, whose ranks cannot wait for each other or agree on times. Two ranks
    /// that exchange alternate in being ahead, so a sample is an even number of calls. A rank that copies its peer's
    /// choice does so one call late, so there is one more warm-up.
    pub fn for_transfers(self) -> Self {
        let (stride, warm_ups) = (self.warm_ups.next_multiple_of(2).max(2), self.warm_ups + 1);
        if self.is_restless { self } else { Self { stride, warm_ups, ..self } }
    }

    /// Adapts the search to a device. That has no caches to warm, but the first use of an algorithm sets up its
    /// connections.
    pub fn for_device(self) -> Self {
        if self.is_restless { self } else { Self { warm_ups: 1, samples: 3, ..self } }
    }

    pub fn is_fixed(&self) -> bool {
        self.phase == Phase::Fixed
    }

    /// The choice for the next call, and how that call is to be timed.
    #[inline]
    pub fn next_call(&self) -> (Choice, Timing) {
        match self.phase {
            Phase::Fixed | Phase::Steady(_) => (self.best, Timing::None),
            _ => match self.position() {
                Ok((candidate, _)) => {
                    (self.candidates[candidate], if self.is_routine_check() { Timing::Rough } else { Timing::Careful })
                }
                Err(candidate) => (self.candidates[candidate], Timing::None),
            },
        }
    }

    /// Whether a check is under way for which there is a time to expect, and the last check found no drift.
    fn is_routine_check(&self) -> bool {
        self.phase == Phase::Check && self.drifts == 0 && self.expected != 0
    }

    fn samples(&self) -> usize {
        if self.is_routine_check() { 1 } else { self.samples }
    }

    /// The candidate for the next call and the number of its sample, or for a warm-up, `Err` with the candidate.
    fn position(&self) -> Result<(usize, usize), usize> {
        let (candidate, call) = (self.calls / self.calls_per_candidate(), self.calls % self.calls_per_candidate());
        let timed = call.checked_sub(self.calls_per_candidate() - self.samples() * self.stride);
        timed.map(|call| (candidate, call / self.stride)).ok_or(candidate)
    }

    fn calls_per_candidate(&self) -> usize {
        let warm_ups = match self.phase {
            Phase::Check => 0,
            Phase::TieBreak => self.warm_ups.max(TIE_BREAK_WARM_UPS),
            _ => self.warm_ups,
        };
        self.samples() * self.stride + warm_ups
    }

    /// Counts a call that took `nanos`. At the end of a trial this returns its times. The caller then has to replace
    /// each by its maximum over the ranks, and call [`conclude`](Self::conclude).
    #[inline]
    pub fn record(&mut self, nanos: u64) -> Option<&mut [u64]> {
        match &mut self.phase {
            Phase::Fixed => None,
            Phase::Steady(left @ 2..) => {
                *left -= 1;
                None
            }
            _ => self.record_in_trial(nanos),
        }
    }

    #[inline(never)]
    fn record_in_trial(&mut self, nanos: u64) -> Option<&mut [u64]> {
        if let Phase::Steady(_) = self.phase {
            match self.calls_until_sweep {
                0 => self.begin_sweep(),
                _ => self.begin_trial(Phase::Check, [self.best; _], 1),
            }
            return None;
        }
        let position = self.position();
        self.calls += 1;
        let (candidate, sample) = position.ok()?;
        self.times[candidate * self.samples + sample] += (nanos / self.stride as u64).max(1);
        let is_over = self.calls == self.candidate_count * self.calls_per_candidate();
        is_over.then(|| self.times())
    }

    pub fn times(&mut self) -> &mut [u64] {
        let count = self.candidate_count * self.samples();
        &mut self.times[..count]
    }

    fn begin_trial(&mut self, phase: Phase, candidates: [Choice; MAX_CANDIDATES], count: usize) {
        (self.phase, self.candidates, self.candidate_count, self.calls) = (phase, candidates, count, 0);
        self.times.fill(0);
    }

    /// Lists `best` and as many of `others` as fit, and returns the list with its length.
    fn candidates_with(&self, others: impl Iterator<Item = Choice>) -> ([Choice; MAX_CANDIDATES], usize) {
        let (mut candidates, mut count) = ([self.best; _], 1);
        for choice in others.filter(|&choice| choice != self.best).take(MAX_CANDIDATES - 1) {
            candidates[count] = choice;
            count += 1;
        }
        (candidates, count)
    }

    fn begin_sweep(&mut self) {
        (self.best_before_sweep, self.sweep_overhead) = (self.best, 0);
        // A call that is timed only once takes too long to spend a trial on its stores.
        if self.space.may_stream_result && (self.samples > 1 || self.is_restless) {
            let flipped = Choice { streams_result: !self.best.streams_result, ..self.best };
            let (candidates, count) = self.candidates_with([flipped].into_iter());
            self.begin_trial(Phase::Stores, candidates, count);
        } else {
            self.compare_methods();
        }
    }

    fn compare_methods(&mut self) {
        let (candidates, count) = self.candidates_with(self.space.other_methods(self.best));
        if count > 1 { self.begin_trial(Phase::Methods, candidates, count) } else { self.descend(0, self.best, None) }
    }

    /// Starts a trial of the neighbours of `best` and of `runner_up`, or ends the sweep. It leaves out `previous`, the
    /// choice that the last step came from.
    fn descend(&mut self, steps: u32, previous: Choice, runner_up: Option<Choice>) {
        let starts = [Some(self.best), runner_up].into_iter().flatten();
        let (candidates, count) = self.candidates_with(
            starts.flat_map(|start| self.space.neighbours(start)).filter(|&choice| choice != previous),
        );
        if count > 1 && steps < MAX_DESCENT_STEPS {
            self.begin_trial(Phase::Descent(steps), candidates, count)
        } else {
            self.end_sweep()
        }
    }

    fn end_sweep(&mut self) {
        // If a sweep that drift started changes nothing, the drift was noise, of which a shared machine has much.
        self.drift_limit =
            if self.best == self.best_before_sweep && self.drifts > 0 { (2 * self.drift_limit).min(16) } else { 2 };
        self.drifts = 0;
        let amortising_calls = WORK_PER_OVERHEAD.saturating_mul(self.sweep_overhead) / self.expected.max(1);
        self.calls_until_sweep = amortising_calls.max(MIN_CALLS_BETWEEN_SWEEPS);
        if self.is_restless { self.begin_sweep() } else { self.schedule_check(self.expected) }
    }

    /// Stops timing calls until the next check. `nanos` is what one call takes.
    fn schedule_check(&mut self, nanos: u64) {
        // A routine check takes two rounds.
        let calls =
            (CHECK_INTERVAL_NANOS / nanos.max(1)).clamp((2 * WORK_PER_OVERHEAD / self.rounds_per_call).max(8), 2048);
        self.calls_until_sweep = self.calls_until_sweep.saturating_sub(calls);
        self.phase = Phase::Steady(calls as u32);
    }

    /// Ends a trial or a check whose [`times`](Self::times) are final, and moves to the next phase. `latency` is that
    /// between the ranks, or 0 if it is not measured.
    pub fn conclude(&mut self, latency: u64) {
        let (mut medians, count, samples) = ([0; MAX_CANDIDATES], self.candidate_count, self.samples());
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
            false => (1..count)
                .min_by_key(|&index| medians[index])
                .filter(|&index| medians[index] < medians[0] - margin)
                .unwrap_or(0),
        };
        let (previous, best_time) = (self.best, medians[winner]);
        let losses = medians.iter().fold(0u64, |sum, median| sum.saturating_add(median.saturating_sub(best_time)));
        let waits = best_time.saturating_mul(2 * (count * samples) as u64 + 1) / self.rounds_per_call;
        self.sweep_overhead = self
            .sweep_overhead
            .saturating_add(losses.saturating_mul(self.calls_per_candidate() as u64))
            .saturating_add(waits);
        (self.best, self.expected) = (self.candidates[winner], best_time);
        // The descent leaves the latency alone. A change during it has to show at the next check, since the methods
        // were compared before that change.
        if matches!(self.phase, Phase::Methods) || self.space.methods.len() == 1 {
            self.latency = latency;
        }
        match self.phase {
            Phase::Stores => self.compare_methods(),
            Phase::Descent(_) if winner == 0 || self.is_restless => self.end_sweep(),
            Phase::Descent(steps) => self.descend(steps + 1, previous, None),
            _ => {
                let second = (0..count).filter(|&index| index != winner).min_by_key(|&index| medians[index]);
                let within = |divisor: u64| {
                    second
                        .filter(|&index| medians[index].saturating_sub(best_time) < best_time / divisor)
                        .map(|index| self.candidates[index])
                };
                // Calls that need at most one warm-up have no cache to fill.
                if let Some(runner_up) =
                    within(4).filter(|_| self.phase == Phase::Methods && self.warm_ups > 1 && self.samples > 1)
                {
                    let (candidates, count) = self.candidates_with([runner_up].into_iter());
                    return self.begin_trial(Phase::TieBreak, candidates, count);
                }
                let divisor = if self.phase == Phase::TieBreak { 16 } else { 8 };
                self.descend(0, self.best, within(divisor).filter(|_| self.samples > 1))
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
            drifts if drifts >= self.drift_limit => self.begin_sweep(),
            // When calls have become several times as slow, each one that goes by costs more than another check does.
            1.. if nanos > 4 * self.expected => self.phase = Phase::Steady(8),
            _ => self.schedule_check(nanos),
        }
    }
}

#[cfg(test)]
mod tests;
