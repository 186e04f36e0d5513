//! What earlier yields showed about a rank's core, and so when a wait should spin, yield or sleep.

use std::time::{Duration, Instant};
use std::{hint, process};

/// A yield that ran another thread takes at least this long, and at least this many times a bare system call.
const SHARED_CORE: Duration = Duration::from_micros(2);
const SHARED_CORE_CALLS: u32 = 3;
/// The longest that a wait spins. Next to a wait this long, the time that a yield adds is negligible.
const LONGEST_SPIN: Duration = Duration::from_micros(40);
/// A wait that has made no progress for this long sleeps instead of yielding.
const YIELD_FOR: Duration = Duration::from_millis(1);
/// A yield that takes this long gave a whole time slice away. A sleeper would have been woken sooner.
const LOST_SLICE: Duration = Duration::from_millis(1);
/// After two yields in a row have lost a time slice, waits sleep instead of yielding for this long.
const AVOID_YIELD_FOR: Duration = Duration::from_millis(200);
/// Yielding also resumes after this many sleeps, by when sleeping has cost more than trying again can. The busy thread
/// may be long gone.
const MAX_WAITS_WITHOUT_YIELD: u32 = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    Spin,
    Yield,
    Sleep,
}

#[derive(Clone, Copy)]
pub(super) struct Backoff {
    /// Whether the last yield ran another thread, which spinning would only keep waiting.
    pub shares_core: bool,
    /// A yield that takes at least this long has run another thread.
    shared_from: Duration,
    /// How long a wait spins, which is the time lost in yields since the last that ran another thread. A yield makes
    /// this rank late, which makes its peer yield, and so on for ever unless a wait spins for longer than the delay.
    spin_for: Duration,
    lost_slice_at: Option<Instant>,
    no_yield_until: Option<Instant>,
    waits_without_yield: u32,
}

impl Backoff {
    /// Times a bare system call, to compare yields with. Where the kernel guards against Meltdown, or is emulated, a
    /// system call takes ten times as long as elsewhere.
    pub fn measure() -> Self {
        let system_call = |_| {
            let start = Instant::now();
            hint::black_box(process::id());
            start.elapsed()
        };
        Self::new((0..8).map(system_call).min().unwrap_or_default())
    }

    fn new(system_call: Duration) -> Self {
        Self {
            shares_core: false,
            shared_from: SHARED_CORE.max(SHARED_CORE_CALLS * system_call),
            spin_for: Duration::ZERO,
            lost_slice_at: None,
            no_yield_until: None,
            waits_without_yield: 0,
        }
    }

    /// Chooses the next step of a wait that has made no progress for `stalled`.
    pub fn step(&mut self, now: Instant, stalled: Duration) -> Step {
        if stalled < self.spin_for {
            Step::Spin
        } else if stalled >= YIELD_FOR {
            Step::Sleep
        } else if self.no_yield_until.is_some_and(|until| now < until)
            && self.waits_without_yield < MAX_WAITS_WITHOUT_YIELD
        {
            self.waits_without_yield += 1;
            Step::Sleep
        } else {
            Step::Yield
        }
    }

    pub fn note_yield(&mut self, start: Instant, end: Instant) {
        let took = end - start;
        self.shares_core = took >= self.shared_from;
        self.spin_for = if self.shares_core { Duration::ZERO } else { LONGEST_SPIN.min(self.spin_for + took) };
        // One lost time slice may be due to the hypervisor. Two in a row mean a busy thread on the same core.
        if took >= LOST_SLICE && self.lost_slice_at.replace(end).is_some_and(|last| start - last < 4 * LOST_SLICE) {
            (self.no_yield_until, self.waits_without_yield) = (Some(end + AVOID_YIELD_FOR), 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NANOSECOND: Duration = Duration::from_nanos(1);

    fn after(system_call: u32, yields: &[u32]) -> (Backoff, Instant) {
        let (mut backoff, mut now) = (Backoff::new(system_call * NANOSECOND), Instant::now());
        for &took in yields {
            backoff.note_yield(now, now + took * NANOSECOND);
            now += took * NANOSECOND;
        }
        (backoff, now)
    }

    #[test]
    fn a_slow_system_call_is_not_taken_for_a_shared_core() {
        assert!(!after(1000, &[2100]).0.shares_core);
        assert!(after(1000, &[4400]).0.shares_core);
        assert!(after(100, &[2100]).0.shares_core);
    }

    #[test]
    fn a_wait_spins_for_as_long_as_empty_yields_have_lost() {
        let (mut backoff, now) = after(1000, &[1500, 1500]);
        assert_eq!(backoff.step(now, 2999 * NANOSECOND), Step::Spin);
        assert_eq!(backoff.step(now, 3000 * NANOSECOND), Step::Yield);
        assert_eq!(after(1000, &[1500; 1000]).0.step(now, LONGEST_SPIN), Step::Yield);
        assert_eq!(after(1000, &[1500, 1500, 4400]).0.step(now, Duration::ZERO), Step::Yield);
    }

    #[test]
    fn a_busy_neighbour_gets_no_yields_for_a_while() {
        let (mut once, now) = after(100, &[3_000_000]);
        assert_eq!(once.step(now, Duration::ZERO), Step::Yield);
        let (mut twice, now) = after(100, &[3_000_000; 2]);
        assert_eq!(twice.step(now + AVOID_YIELD_FOR, Duration::ZERO), Step::Yield);
        assert!((0..MAX_WAITS_WITHOUT_YIELD).all(|_| twice.step(now, Duration::ZERO) == Step::Sleep));
        assert_eq!(twice.step(now, Duration::ZERO), Step::Yield);
    }
}
