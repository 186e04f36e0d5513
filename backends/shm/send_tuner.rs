//! Chooses how each batch of transfers is sent. Every cell tells its reader the choice, so a sender can choose alone.

use strum::VariantArray;

use super::cell::CELL_BYTES;
use super::map::MAX_DEPTH;
use super::method::{Method, Methods, SMALL_BELOW};
use super::state::ShmState;
use crate::coll::tune::{self, Space, TunedCall, Tuner};
use crate::comm::tuning::{Case, Choice, Kind};
use crate::platform::kernels::Stores;
use crate::types::error::Result;
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

/// A batch's size class and the tuner's choice for it, packed for a cell's header. Any bits are valid, and 0 is the
/// mode of a batch that is too small to tune.
#[derive(Clone, Copy, Default)]
pub(super) struct SendMode(pub u16);

/// A field of a [`SendMode`]: its lowest bit, and its number of bits.
type Field = (u32, u32);
const CLASS: Field = (0, 6);
const METHOD: Field = (6, 4);
const PREFETCHES: Field = (10, 1);
/// How many times a whole cell is halved to give a chunk.
const HALVINGS: Field = (11, 2);
const STREAMS_RESULT: Field = (13, 1);
const DEPTH: Field = (14, 2);

/// The tuner's segment is the base-2 logarithm of the bytes in a chunk. A message that is too short for single copy
/// always fits one chunk, so whether its send has to wait never depends on the tuner.
const SEGMENTS: std::ops::RangeInclusive<u8> = 14..=CELL_BYTES.ilog2() as u8;
/// The tuner's depth is the base-2 logarithm of [`SendMode::max_ahead`]. With two chunks, the peer has one to read
/// while the next is written.
const USUAL_DEPTH: u8 = 1;

/// The methods that are also tried with a reader that prefetches, and the names under which profiles store those.
const PREFETCHING: [(Method, &str); 3] =
    [(Method::Copy, "copy_prefetch"), (Method::Stream, "stream_prefetch"), (Method::Swap, "swap_prefetch")];
/// Longer batches are too few to pay for trying more methods.
const PREFETCHING_BELOW: usize = 2 << 20;

const _: () = assert!(Case::CLASSES <= 1 << CLASS.1 && Method::VARIANTS.len() <= 1 << METHOD.1);
const _: () = assert!(Method::Copy as u8 == 0);

impl SendMode {
    #[inline]
    fn new(case: Case, choice: Choice) -> Self {
        let mode = Self::default().with(CLASS, case.class);
        let mode = mode.with(PREFETCHES, choice.method >> METHOD.1);
        let mode = mode.with(HALVINGS, SEGMENTS.end().saturating_sub(choice.segment));
        let mode = mode.with(STREAMS_RESULT, choice.streams_result.into());
        let mode = mode.with(DEPTH, choice.depth);
        mode.with(METHOD, choice.method)
    }

    #[inline]
    fn with(self, (lowest, bits): Field, value: u8) -> Self {
        Self(self.0 | (u16::from(value) % (1 << bits)) << lowest)
    }

    #[inline]
    fn get(self, (lowest, bits): Field) -> usize {
        usize::from(self.0 >> lowest) % (1 << bits)
    }

    /// Whether a message of `bytes` is in the size class that the choice was made for.
    #[inline]
    fn is_for(self, bytes: usize) -> bool {
        usize::from(Case::new(Operation::Batch, Kind::Plain, bytes).class) == self.get(CLASS)
    }

    /// The most bytes of a message of `whole` bytes that go in one cell.
    #[inline]
    pub fn chunk_bytes(self, whole: usize) -> usize {
        if self.is_for(whole) { CELL_BYTES >> self.get(HALVINGS) } else { CELL_BYTES }
    }

    /// How many more chunks a rank may write than it reads, while there is something to read.
    #[inline]
    pub fn max_ahead(self) -> usize {
        1 << self.get(DEPTH)
    }

    /// How the reader writes a message of `whole` bytes to its own buffer.
    #[inline]
    pub fn result_stores(self, whole: usize) -> Stores {
        if self.get(STREAMS_RESULT) != 0 && self.is_for(whole) { Stores::Streaming } else { Stores::for_result(whole) }
    }

    /// Whether the reader prefetches a long body ahead of its copy.
    #[inline]
    pub fn prefetches(self) -> bool {
        self.get(PREFETCHES) != 0
    }

    #[inline]
    pub fn method(self) -> Method {
        Method::VARIANTS.get(self.get(METHOD)).copied().unwrap_or(Method::Copy)
    }
}

pub(super) struct SendTuner {
    /// How the current batch is sent.
    pub mode: SendMode,
    /// The tuner's record of the current batch. It is `None` if the batch is too small to tune, or follows another
    /// rank's mode.
    turn: Option<TunedCall>,
    /// For each size class, the mode that a lower rank used in the last batch. If two ranks that exchange messages use
    /// different methods, one has most of the copying to do. So the lower rank tunes, and the higher follows it.
    modes_to_follow: [Option<SendMode>; Case::CLASSES],
}

impl SendTuner {
    pub fn new() -> Self {
        Self { mode: SendMode::default(), turn: None, modes_to_follow: [None; _] }
    }

    /// Chooses the mode for a batch, by its longest send.
    #[inline]
    pub fn begin(&mut self, state: &mut ShmState, transfers: &[Transfer<'_>]) {
        let longest = transfers.iter().filter(|transfer| transfer.is_send).map(|send| send.region.bytes()).max();
        match longest.filter(|&bytes| bytes >= SMALL_BELOW) {
            Some(bytes) => self.choose(state, bytes),
            None => (self.mode, self.turn) = (SendMode::default(), None),
        }
    }

    fn choose(&mut self, state: &mut ShmState, bytes: usize) {
        if state.cma.is_some() && state.map.refused_reads().has_any() {
            state.disable_single_copy();
        }
        let case = Case::new(Operation::Batch, Kind::Plain, bytes);
        (self.mode, self.turn) = match self.modes_to_follow[usize::from(case.class)].take() {
            Some(mode) => (mode, None),
            None => {
                let turn = state.tuner.begin(case, bytes, || space(state.methods, case));
                (SendMode::new(case, turn.choice), Some(turn))
            }
        };
    }

    /// Notes the mode of a cell from a lower rank.
    #[inline]
    pub fn follow(&mut self, theirs: SendMode) {
        let class = self.mode.get(CLASS);
        if class != 0 && theirs.get(CLASS) == class {
            self.modes_to_follow[class] = Some(theirs);
        }
    }

    /// Gives the tuner the time since [`begin`](Self::begin). Any further call for the same batch does nothing.
    #[inline]
    pub fn finish(&mut self, tuner: &mut Tuner) -> Result<()> {
        self.turn.take().map_or(Ok(()), |turn| tuner.end(turn, |_| Ok(0)))
    }
}

/// The choices that the tuner may try for a batch.
#[cold]
fn space(methods: Methods, case: Case) -> Space {
    let mut space = methods.space(case);
    // A single method is one that the settings have fixed.
    if space.methods.len() > 1 && case.least_bytes() < PREFETCHING_BELOW {
        let variant = |(method, name)| tune::Method::new(method as u8 | 1 << METHOD.1, name, false);
        space.methods.extend(PREFETCHING.map(variant));
    }
    // A result that is beyond the cache is always streamed, and such batches are too few to tune anything but the
    // method.
    if Stores::for_result(case.least_bytes()) == Stores::Cached {
        // Of the methods for a batch, only a single copy caches its result, and only it has no chunks.
        space.methods.iter_mut().for_each(|method| method.has_segments = !method.caches_result);
        space = Space::new(case, space.methods, SEGMENTS, *SEGMENTS.end(), case.least_bytes());
        space.depths = if case.least_bytes() > CELL_BYTES { 0..=MAX_DEPTH } else { USUAL_DEPTH..=USUAL_DEPTH };
    }
    space.usual.depth = USUAL_DEPTH;
    space
}
