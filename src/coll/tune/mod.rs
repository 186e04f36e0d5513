//! Finds the fastest way to make each kind of call, by timing the job's own.

mod search;
mod space;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::search::{Search, Temper, Timing};
pub(crate) use self::space::{Method, Space};
use crate::bootstrap::config::Tune;
use crate::comm::tuning::{Case, Choice, Kind, TuningCache};
use crate::types::error::Result;
use crate::types::operation::Operation;
use strum::VariantArray;

/// The calls of a class differ in size. Their times are compared as if starting one cost as much as this many bytes.
const LATENCY_BYTES: u128 = 32 << 10;
/// Shorter calls are many, so their next trial is never far.
const SENSE_FROM: usize = 128 << 10;

type Row = [Option<Box<Search>>; Case::CLASSES];

/// One communicator's searches.
#[derive(Clone)]
pub(crate) struct Tuner {
    temper: Temper,
    senses_latency: bool,
    /// By operation and kind.
    rows: Vec<Option<Box<Row>>>,
    cache: Arc<TuningCache>,
}

/// A call that is under way.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub choice: Choice,
    case: Case,
    bytes: usize,
    timing: Timing,
    start: Option<Instant>,
}

impl Turn {
    pub fn is_timed(self) -> bool {
        self.start.is_some()
    }

    /// What the shortest call of its class would have taken, in nanoseconds.
    pub fn scale(self, time: Duration) -> u64 {
        let (actual, standard) = (self.bytes as u128, self.case.least_bytes() as u128);
        (time.as_nanos() * (standard + LATENCY_BYTES) / (actual + LATENCY_BYTES)) as u64
    }
}

impl Tuner {
    pub fn new(mode: Tune, cache: &Arc<TuningCache>) -> Self {
        let temper = match mode {
            Tune::Off => Temper::Fixed,
            Tune::Safe | Tune::Full => Temper::Thrifty,
            Tune::Restless => Temper::Restless,
        };
        let rows = vec![None; Operation::ALL.len() * Kind::VARIANTS.len()];
        Self { temper, senses_latency: false, rows, cache: Arc::clone(cache) }
    }

    /// For ranks whose rounds are cheap. When their cores are moved, the method in use may take as long as before while
    /// another becomes twice as fast. The time of a round shows such a move.
    pub fn sensing_latency(self) -> Self {
        Self { senses_latency: true, ..self }
    }

    /// For when a method can no longer be used. Each search starts again, from its best choice if that is still allowed.
    pub fn forget_spaces(&mut self) {
        self.rows.fill(None);
    }

    #[inline]
    fn slot(rows: &mut [Option<Box<Row>>], case: Case) -> &mut Option<Box<Search>> {
        let row = &mut rows[case.operation as usize * Kind::VARIANTS.len() + case.kind as usize];
        &mut row.get_or_insert_with(|| Box::new([const { None }; _]))[usize::from(case.class)]
    }

    #[inline]
    fn search(&mut self, case: Case, space: impl FnOnce() -> Space) -> &mut Search {
        Self::slot(&mut self.rows, case).get_or_insert_with(|| open(case, space(), self.temper, &self.cache))
    }

    /// The choice for a call that takes no part in the search.
    #[inline]
    pub fn usual(&mut self, case: Case, space: impl FnOnce() -> Space) -> Choice {
        self.search(case, space).space.usual
    }

    /// Starts a call that this rank decides about alone. `bytes` is its longest block.
    #[inline]
    pub fn begin(&mut self, case: Case, bytes: usize, space: impl FnOnce() -> Space) -> Turn {
        let (choice, timing) = self.search(case, space).turn();
        Turn { choice, case, bytes, timing, start: (timing != Timing::None).then(Instant::now) }
    }

    /// `agree` gets the times of a heat that is over, and returns the latency between the ranks, or 0.
    #[inline]
    pub fn end(&mut self, turn: Turn, agree: impl FnOnce(&mut [u64]) -> Result<u64>) -> Result<()> {
        let Some(search) = Self::slot(&mut self.rows, turn.case) else { return Ok(()) };
        if let Some(times) = search.record(turn.start.map_or(0, |start| turn.scale(start.elapsed()))) {
            let latency = agree(times)?;
            search.conclude(latency);
            self.cache.note(turn.case, search.space.entry_for(search.best));
        }
        Ok(())
    }

    /// Makes a collective, for which all ranks give the same case and space. `longest` has to replace each number by the
    /// greatest of all ranks', and so to wait for them all.
    #[inline]
    pub fn run<C>(
        &mut self,
        (case, bytes): (Case, usize),
        space: impl FnOnce(&C) -> Space,
        context: &mut C,
        longest: impl Fn(&mut C, &mut [u64]) -> Result<()>,
        call: impl FnOnce(&mut C, Choice) -> Result<()>,
    ) -> Result<()> {
        let mut turn = self.begin(case, bytes, || space(context));
        if turn.is_timed() {
            // The clocks start together, or they would time the rank that came late.
            (0..turn.timing as u8).try_for_each(|_| longest(context, &mut [0]))?;
            turn.start = Some(Instant::now());
        }
        call(context, turn.choice)?;
        let senses = self.senses_latency && case.least_bytes() >= SENSE_FROM;
        self.end(turn, |times| {
            longest(context, times)?;
            if senses { latency(|numbers| longest(context, numbers)) } else { Ok(0) }
        })
    }
}

/// For calls whose times are known only later.
#[cfg(nccl_common)]
impl Tuner {
    pub fn best(&mut self, case: Case, space: impl FnOnce() -> Space) -> Choice {
        self.search(case, space).best
    }

    /// Returns whether a heat is over. The case then has no more turns until [`conclude`](Self::conclude).
    pub fn end_untimed(&mut self, turn: Turn) -> bool {
        Self::slot(&mut self.rows, turn.case).as_mut().and_then(|search| search.record(0)).is_some()
    }

    /// With the scaled times of the heat's timed turns, in order, and the same on all ranks.
    pub fn conclude(&mut self, case: Case, times: &[u64]) {
        let Some(search) = Self::slot(&mut self.rows, case) else { return };
        search.times().iter_mut().zip(times).for_each(|(time, late)| *time = *late.max(&1));
        search.conclude(0);
        self.cache.note(case, search.space.entry_for(search.best));
    }
}

/// The nanoseconds that a few rounds take, the same on all ranks.
fn latency(mut longest: impl FnMut(&mut [u64]) -> Result<()>) -> Result<u64> {
    let mut least = [u64::MAX];
    for _ in 0..3 {
        let start = Instant::now();
        (0..4).try_for_each(|_| longest(&mut [0]))?;
        least[0] = least[0].min(start.elapsed().as_nanos() as u64);
    }
    longest(&mut least).map(|()| least[0])
}

#[cold]
fn open(case: Case, space: Space, temper: Temper, cache: &TuningCache) -> Box<Search> {
    let known = cache.get(case).and_then(|entry| space.choice_from(entry)).filter(|_| temper != Temper::Fixed);
    let search = Search::new(space, case.least_bytes(), temper, known);
    let search = Box::new(match case {
        Case { operation: Operation::Batch, .. } => search.alone(),
        Case { kind: Kind::Device | Kind::DeviceRounding, .. } => search.on_device(),
        _ => search,
    });
    if !search.is_fixed() {
        cache.make_room(case);
    }
    search
}
