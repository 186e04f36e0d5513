//! Runs the searches of one communicator: it finds each call's search, times the call, and records the results.

use std::sync::Arc;
use std::time::{Duration, Instant};

use strum::VariantArray;

use super::search::{LATENCY_BYTES, Mode, Search, Timing};
use super::space::Space;
use crate::bootstrap::config::Tune;
use crate::comm::tuning::{Case, Choice, Kind, TuningCache};
use crate::types::error::Result;
use crate::types::operation::Operation;

/// The latency is measured only for blocks of at least this many bytes. Shorter calls are many, so their next sweep is
/// never far off.
const LATENCY_PROBE_FROM: usize = 128 << 10;

/// The searches for one operation and kind, by size class.
type Row = [Option<Box<Search>>; Case::CLASSES];

/// One communicator's searches.
#[derive(Clone)]
pub(crate) struct Tuner {
    mode: Mode,
    probes_latency: bool,
    /// There is a row for each operation and kind, which is allocated on first use.
    rows: Vec<Option<Box<Row>>>,
    cache: Arc<TuningCache>,
}

/// The tuner's record of a call that is under way: the choice for it, and its start if it is timed.
#[derive(Clone, Copy)]
pub(crate) struct TunedCall {
    pub choice: Choice,
    case: Case,
    bytes: usize,
    timing: Timing,
    start: Option<Instant>,
}

impl TunedCall {
    pub fn is_timed(self) -> bool {
        self.start.is_some()
    }

    /// Converts this call's `time` to what the shortest call of its class would have taken, in nanoseconds.
    pub fn scale(self, time: Duration) -> u64 {
        let (actual, standard) = (self.bytes as u128, self.case.least_bytes() as u128);
        (time.as_nanos() * (standard + LATENCY_BYTES) / (actual + LATENCY_BYTES)) as u64
    }
}

impl Tuner {
    pub fn new(setting: Tune, cache: &Arc<TuningCache>) -> Self {
        let mode = match setting {
            Tune::Off => Mode::Fixed,
            Tune::Safe | Tune::Full => Mode::Adaptive,
            Tune::Restless => Mode::Restless,
        };
        let rows = vec![None; Operation::ALL.len() * Kind::VARIANTS.len()];
        Self { mode, probes_latency: false, rows, cache: Arc::clone(cache) }
    }

    /// Makes the tuner also measure the latency between the ranks, which suits a backend whose rounds are cheap. When
    /// ranks move to other cores, the method in use may take as long as before while another becomes twice as fast. The
    /// latency shows such a move.
    pub fn with_latency_probe(self) -> Self {
        Self { probes_latency: true, ..self }
    }

    /// Drops all searches, for when a method can no longer be used. Each starts again, from its best choice if that is
    /// still allowed.
    pub fn reset_searches(&mut self) {
        self.rows.fill(None);
    }

    #[inline]
    fn slot(rows: &mut [Option<Box<Row>>], case: Case) -> &mut Option<Box<Search>> {
        let row = &mut rows[case.operation as usize * Kind::VARIANTS.len() + case.kind as usize];
        &mut row.get_or_insert_with(|| Box::new([const { None }; _]))[usize::from(case.class)]
    }

    #[inline]
    fn search(&mut self, case: Case, space: impl FnOnce() -> Space) -> &mut Search {
        Self::slot(&mut self.rows, case).get_or_insert_with(|| new_search(case, space(), self.mode, &self.cache))
    }

    /// The choice for a call that takes no part in the search.
    #[inline]
    pub fn usual(&mut self, case: Case, space: impl FnOnce() -> Space) -> Choice {
        self.search(case, space).space.usual
    }

    /// Starts a call without waiting for the other ranks. `bytes` is the length of its longest block.
    #[inline]
    pub fn begin(&mut self, case: Case, bytes: usize, space: impl FnOnce() -> Space) -> TunedCall {
        let (choice, timing) = self.search(case, space).next_call();
        TunedCall { choice, case, bytes, timing, start: (timing != Timing::None).then(Instant::now) }
    }

    /// Ends a call. If it was the last of a trial, `agree` gets the trial's times, to make them the same on all ranks
    /// that choose together. `agree` returns the latency between the ranks, or 0.
    #[inline]
    pub fn end(&mut self, tuned: TunedCall, agree: impl FnOnce(&mut [u64]) -> Result<u64>) -> Result<()> {
        let Some(search) = Self::slot(&mut self.rows, tuned.case) else { return Ok(()) };
        if let Some(times) = search.record(tuned.start.map_or(0, |start| tuned.scale(start.elapsed()))) {
            let latency = agree(times)?;
            search.conclude(latency);
            self.cache.update(tuned.case, search.space.entry_for(search.best));
        }
        Ok(())
    }

    /// Makes a collective through `call`. All ranks must give the same case and space. `max_over_ranks` has to replace
    /// each number by its maximum over the ranks, and so to wait for them all. `state` is passed to each closure.
    #[inline]
    pub fn run<C>(
        &mut self,
        (case, bytes): (Case, usize),
        space: impl FnOnce(&C) -> Space,
        state: &mut C,
        max_over_ranks: impl Fn(&mut C, &mut [u64]) -> Result<()>,
        call: impl FnOnce(&mut C, Choice) -> Result<()>,
    ) -> Result<()> {
        let mut tuned = self.begin(case, bytes, || space(state));
        if tuned.is_timed() {
            // The clocks start together, or they would time the rank that came late.
            (0..tuned.timing as u8).try_for_each(|_| max_over_ranks(state, &mut [0]))?;
            tuned.start = Some(Instant::now());
        }
        call(state, tuned.choice)?;
        let probes = self.probes_latency && case.least_bytes() >= LATENCY_PROBE_FROM;
        self.end(tuned, |times| {
            max_over_ranks(state, times)?;
            if probes { probe_latency(|numbers| max_over_ranks(state, numbers)) } else { Ok(0) }
        })
    }
}

/// These methods are for device calls, whose times are known only later.
#[cfg(nccl_common)]
impl Tuner {
    pub fn best(&mut self, case: Case, space: impl FnOnce() -> Space) -> Choice {
        self.search(case, space).best
    }

    /// Ends a call whose time is not known yet, and returns whether it was the last of a trial. If so, no call of that
    /// case may [`begin`](Self::begin) until [`conclude`](Self::conclude).
    pub fn end_untimed(&mut self, tuned: TunedCall) -> bool {
        Self::slot(&mut self.rows, tuned.case).as_mut().and_then(|search| search.record(0)).is_some()
    }

    /// Ends a trial. `times` has the [scaled](TunedCall::scale) times of its timed calls, in order, and must be the same on
    /// all ranks.
    pub fn conclude(&mut self, case: Case, times: &[u64]) {
        let Some(search) = Self::slot(&mut self.rows, case) else { return };
        search.times().iter_mut().zip(times).for_each(|(time, measured)| *time = *measured.max(&1));
        search.conclude(0);
        self.cache.update(case, search.space.entry_for(search.best));
    }
}

/// Measures the nanoseconds that a few rounds between the ranks take. All ranks get the same result.
fn probe_latency(mut max_over_ranks: impl FnMut(&mut [u64]) -> Result<()>) -> Result<u64> {
    let mut least = [u64::MAX];
    for _ in 0..3 {
        let start = Instant::now();
        (0..4).try_for_each(|_| max_over_ranks(&mut [0]))?;
        least[0] = least[0].min(start.elapsed().as_nanos() as u64);
    }
    max_over_ranks(&mut least).map(|()| least[0])
}

#[cold]
fn new_search(case: Case, space: Space, mode: Mode, cache: &TuningCache) -> Box<Search> {
    let known = cache.get(case).and_then(|entry| space.choice_from(entry)).filter(|_| mode != Mode::Fixed);
    let search = Search::new(space, case.least_bytes(), mode, known);
    let search = Box::new(match case {
        Case { operation: Operation::Batch, .. } => search.for_transfers(),
        Case { kind: Kind::Device | Kind::DeviceRounding, .. } => search.for_device(),
        _ => search,
    });
    if !search.is_fixed() {
        cache.reserve(case);
    }
    search
}
