//! Picks the fastest of a few methods by timing the job's own calls.
//!
//! A search moves on by counting calls and by the costs given to [`Search::conclude`], never by its own clock. Ranks
//! that make the same calls and agree on those costs therefore always use the same method.

use std::time::Duration;

pub(crate) const MAX_METHODS: usize = 3;

/// Nanoseconds for each method; 0 for one that was not timed.
pub(crate) type Costs = [u64; MAX_METHODS];

/// A method is timed over this many groups of calls. The fastest counts, which discounts a rank that arrived late.
const GROUPS: u32 = 3;
/// The method in use is timed again after about this many bytes, to see whether conditions have changed.
const CHECK_AFTER_BYTES: usize = 8 << 20;
/// A call this long washes out the caches and evens out noise by itself, so one group is enough.
const LONG_CALL_BYTES: usize = 16 << 20;
/// Some changes help only the other methods, so all are timed again after this many checks.
const CHECKS_BETWEEN_TRIALS: u32 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Settled,
    /// Timing the method in use.
    Check,
    /// Timing each method in turn.
    Trial(usize),
}

/// The choice for one kind and size of call.
#[derive(Clone)]
pub(crate) struct Search {
    methods: usize,
    chosen: usize,
    /// What the chosen method cost when it was last compared with the others.
    expected: u64,
    phase: Phase,
    /// Calls so far in this phase.
    calls: u32,
    checks: u32,
    /// Calls in a timed group, groups in a timing, and calls between checks.
    group: u32,
    groups: u32,
    rest: u32,
    in_group: u64,
    costs: Costs,
}

impl Search {
    /// Method `first` wins a tie. `bytes` is the size of a call.
    pub fn new(methods: usize, first: usize, bytes: usize) -> Self {
        let (rest, is_long) = ((CHECK_AFTER_BYTES / bytes.max(1)).clamp(16, 1024) as u32, bytes >= LONG_CALL_BYTES);
        Self {
            methods,
            chosen: first,
            expected: 0,
            // The first calls also pay for page faults, so they are not timed.
            phase: Phase::Settled,
            calls: rest - 2,
            checks: CHECKS_BETWEEN_TRIALS,
            // Even, because the two ends of a rooted call often take turns.
            group: (rest / 64).clamp(2, 8) & !1,
            groups: if is_long { 1 } else { GROUPS },
            rest,
            in_group: 0,
            costs: Costs::default(),
        }
    }

    /// The method for the next call.
    #[inline]
    pub fn method(&self) -> usize {
        if let Phase::Trial(method) = self.phase { method } else { self.chosen }
    }

    /// Whether [`record`](Self::record) needs the time of the next call.
    #[inline]
    pub fn is_timing(&self) -> bool {
        self.phase != Phase::Settled
    }

    /// Counts a call. If this returns costs, they have to be summed over the ranks and given to `conclude`.
    #[inline]
    pub fn record(&mut self, took: Duration) -> Option<Costs> {
        self.calls += 1;
        match self.phase {
            Phase::Settled if self.calls < self.rest => None,
            Phase::Settled => {
                self.checks += 1;
                self.enter(if self.checks < CHECKS_BETWEEN_TRIALS { Phase::Check } else { Phase::Trial(0) });
                None
            }
            _ => self.record_timed(took),
        }
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.calls) = (phase, 0);
    }

    fn record_timed(&mut self, took: Duration) -> Option<Costs> {
        self.in_group += took.as_nanos() as u64;
        if !self.calls.is_multiple_of(self.group) {
            return None;
        }
        // After a switch, the first group only moves the caches to their new state.
        let warm_up = u32::from(self.phase != Phase::Check && self.groups > 1);
        let (groups, cost) = (self.calls / self.group, std::mem::take(&mut self.in_group).max(1));
        if groups > warm_up {
            let least = &mut self.costs[self.method()];
            *least = if *least == 0 { cost } else { cost.min(*least) };
        }
        match self.phase {
            _ if groups < warm_up + self.groups => None,
            Phase::Trial(method) if method + 1 < self.methods => {
                self.enter(Phase::Trial(method + 1));
                None
            }
            _ => Some(std::mem::take(&mut self.costs)),
        }
    }

    pub fn conclude(&mut self, costs: Costs) {
        let current = costs[self.chosen];
        if self.phase == Phase::Check {
            let has_drifted = self.expected > 0 && current.abs_diff(self.expected) > self.expected / 3;
            return self.enter(if has_drifted { Phase::Trial(0) } else { Phase::Settled });
        }
        // A small lead may be noise.
        let best = (0..self.methods).min_by_key(|&method| costs[method]).unwrap_or(self.chosen);
        if costs[best] < current - current / 20 {
            self.chosen = best;
        }
        (self.expected, self.checks) = (costs[self.chosen], 0);
        self.enter(Phase::Settled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes `calls` calls at the given nanoseconds for each method, and counts those that used each.
    fn drive(search: &mut Search, nanos: Costs, calls: usize) -> [usize; MAX_METHODS] {
        let mut used = [0; MAX_METHODS];
        for _ in 0..calls {
            used[search.method()] += 1;
            if let Some(costs) = search.record(Duration::from_nanos(nanos[search.method()])) {
                search.conclude(costs);
            }
        }
        used
    }

    #[test]
    fn settles_on_the_fastest_and_rarely_tries_the_rest() {
        let used = drive(&mut Search::new(3, 0, 1 << 20), [900, 300, 600], 10_000);
        assert!(used[1] > 9_400, "{used:?}");
    }

    #[test]
    fn leaves_a_method_soon_after_it_slows_down() {
        let mut search = Search::new(2, 0, 1 << 20);
        drive(&mut search, [100, 200, 0], 100);
        assert!(drive(&mut search, [400, 200, 0], 100)[1] > 50);
    }

    #[test]
    fn finds_a_method_that_became_faster_while_unused() {
        let mut search = Search::new(2, 0, 1 << 20);
        drive(&mut search, [400, 200, 0], 100);
        assert!(drive(&mut search, [100, 200, 0], 1_000)[0] > 500);
    }

    #[test]
    fn one_late_call_does_not_decide() {
        let mut search = Search::new(2, 1, 1 << 20);
        drive(&mut search, [100, 200, 0], 5);
        drive(&mut search, [1_000_000, 200, 0], 1);
        drive(&mut search, [100, 200, 0], 20);
        assert_eq!(search.method(), 0);
    }
}
