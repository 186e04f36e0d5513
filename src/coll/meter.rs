//! Keeps the latency and the rate of the links between a group's hosts, and says when to measure them again.
//!
//! The meter advances by counting calls and by samples that all ranks have agreed on, so it is the same on all of them.

use std::time::Duration;

use super::runner::Received;
use crate::coll::schedule::LinkModel;

/// The rate is measured on calls whose blocks have at least this many bytes.
const LONG_BLOCK: usize = 1 << 20;
/// A job that makes no long calls has its latency measured once in this many calls.
const CALLS_BETWEEN_LATENCIES: u64 = 4096;
/// While the rate stays the same, the number of long calls between measurements grows by this factor, up to the limit.
const GAP_GROWTH: u32 = 16;
const LONGEST_GAP: u32 = 256;
/// The model follows the measurements only when they have moved by this factor, since the searches then start again.
const SIGNIFICANT_CHANGE: f64 = 1.5;
/// Below this many nanoseconds, a latency changes more with the hosts' load than with the link.
const NOISY_LATENCY: u64 = 250_000;

/// What is to be measured along with a call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Due {
    Nothing,
    Latency,
    LatencyAndRate,
}

pub(super) struct LinkMeter {
    /// See [`Transport::ROUND_TRIPS`](super::Transport::ROUND_TRIPS).
    round_trips: u32,
    calls: u64,
    /// The long calls from one measurement of the rate to the next, and those that remain until the next.
    gap: u32,
    long_calls_left: u32,
    /// The last two samples of each. Noise only ever makes a link seem slower, so the better one counts.
    latencies: [Option<u64>; 2],
    rates: [Option<u64>; 2],
    /// The nanoseconds for one way and the bytes per second that the model was last made from.
    adopted: Option<(u64, u64)>,
}

impl LinkMeter {
    pub fn new(round_trips: u32) -> Self {
        // The first long call is not measured, since it also opens connections and touches new pages.
        Self {
            round_trips,
            calls: 0,
            gap: 1,
            long_calls_left: 2,
            latencies: [None; 2],
            rates: [None; 2],
            adopted: None,
        }
    }

    /// Counts a call. `block` is the bytes in its longest block, or 0 if the ranks may disagree on that.
    #[inline]
    pub fn count_call(&mut self, block: usize) -> Due {
        self.calls += 1;
        self.long_calls_left -= u32::from(block >= LONG_BLOCK);
        if self.long_calls_left == 0 {
            self.long_calls_left = self.gap;
            Due::LatencyAndRate
        } else if self.calls % CALLS_BETWEEN_LATENCIES == 1 {
            Due::Latency
        } else {
            Due::Nothing
        }
    }

    /// This rank's estimate of its host's bytes per second, from a call that took `time`.
    pub fn rate_of(&self, received: Received, time: Duration) -> u64 {
        let rate = (received.bytes as f64 * received.sharers as f64 / time.as_secs_f64().max(1e-9)) as u64;
        let least_nanos = self.latency().saturating_mul(received.rounds as u64);
        // A call that spent most of its time on latency shows only that the link is at least so fast. Taking that for
        // the rate would shrink the window, which would make the next measurement lower still.
        let is_lower_bound = time.as_nanos() < 2 * u128::from(least_nanos);
        if is_lower_bound { rate.max(LinkModel::USUAL_RATE) } else { rate }
    }

    /// Takes a sample of the nanoseconds for one way. Returns a new model if the links have changed.
    pub fn record_latency(&mut self, nanos: u64) -> Option<LinkModel> {
        self.latencies = [self.latencies[1], Some(nanos.max(1))];
        self.changed_model()
    }

    /// Takes a sample of the bytes per second. Returns a new model if the links have changed.
    pub fn record_rate(&mut self, rate: u64) -> Option<LinkModel> {
        self.rates = [self.rates[1], Some(rate.max(1))];
        // A sample that is far below the rate may be noise or a real change, which the next long call will tell.
        let is_confirmed = self.rates[0].is_some() && rate >= self.rate() / 4;
        self.gap = if is_confirmed { (self.gap * GAP_GROWTH).min(LONGEST_GAP) } else { 1 };
        self.long_calls_left = self.gap;
        self.changed_model()
    }

    fn latency(&self) -> u64 {
        self.latencies.into_iter().flatten().min().unwrap_or(0)
    }

    /// A missing sample counts as the usual rate, so one slow call cannot shrink the window.
    fn rate(&self) -> u64 {
        self.rates.map(|rate| rate.unwrap_or(LinkModel::USUAL_RATE)).into_iter().max().unwrap_or(0)
    }

    fn changed_model(&mut self) -> Option<LinkModel> {
        let (latency, rate) = (self.latency(), self.rate());
        let is_near = |one: u64, other: u64| (one.max(other) as f64) < SIGNIFICANT_CHANGE * one.min(other) as f64;
        let has_latency = |adopted: u64| is_near(adopted.max(NOISY_LATENCY), latency.max(NOISY_LATENCY));
        if self.adopted.is_some_and(|adopted| has_latency(adopted.0) && is_near(adopted.1, rate)) {
            return None;
        }
        self.adopted = Some((latency, rate));
        Some(LinkModel::measured(latency, rate, self.round_trips))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIGABIT: u64 = 125_000_000;

    /// Makes `calls` long calls on a link of 10 ms, and returns the numbers of those on which the rate was measured.
    fn measure(meter: &mut LinkMeter, calls: usize, rate: u64) -> Vec<usize> {
        let mut is_measured = |_: &usize| {
            let due = meter.count_call(LONG_BLOCK);
            (due != Due::Nothing).then(|| meter.record_latency(10_000_000));
            (due == Due::LatencyAndRate).then(|| meter.record_rate(rate)).is_some()
        };
        (1..=calls).filter(|call| is_measured(call)).collect()
    }

    #[test]
    fn a_steady_link_is_measured_less_and_less_often() {
        let mut meter = LinkMeter::new(2);
        assert_eq!(measure(&mut meter, 1000, GIGABIT), [2, 3, 19, 275, 531, 787]);
        assert_eq!(meter.adopted, Some((10_000_000, GIGABIT)));
    }

    #[test]
    fn short_calls_measure_only_the_latency() {
        let mut meter = LinkMeter::new(2);
        let due = (0..5000).map(|call| (call, meter.count_call(LONG_BLOCK - 1))).filter(|call| call.1 != Due::Nothing);
        assert_eq!(due.collect::<Vec<_>>(), [(0, Due::Latency), (4096, Due::Latency)]);
    }

    #[test]
    fn one_slow_sample_changes_nothing_and_a_second_does() {
        let mut meter = LinkMeter::new(2);
        measure(&mut meter, 275, GIGABIT);
        assert!(meter.record_latency(900_000_000).is_none() && meter.record_rate(GIGABIT / 20).is_none());
        assert_eq!(measure(&mut meter, 1, GIGABIT / 20), [1]);
        assert_eq!(meter.adopted, Some((10_000_000, GIGABIT / 20)));
    }

    #[test]
    fn the_jitter_of_a_short_latency_changes_nothing() {
        let mut meter = LinkMeter::new(2);
        let changes =
            [90_000, 20_000, 200_000, 200_000, 900_000, 900_000].map(|nanos| meter.record_latency(nanos).is_some());
        assert_eq!(changes, [true, false, false, false, false, true]);
    }

    #[test]
    fn a_call_that_waits_for_latency_does_not_lower_the_rate() {
        let mut meter = LinkMeter::new(2);
        meter.record_latency(50_000_000);
        let received = Received { bytes: 1_000_000, rounds: 6, sharers: 2 };
        assert_eq!(meter.rate_of(received, Duration::from_millis(310)), LinkModel::USUAL_RATE);
        assert_eq!(meter.rate_of(received, Duration::from_secs(2)), 1_000_000);
    }
}
