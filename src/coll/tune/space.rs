//! The methods and sizes that a search chooses among.

use std::ops::RangeInclusive;

use crate::comm::tuning::{CacheEntry, Case, Choice};
use crate::platform::kernels::Stores;

/// One of a backend's algorithms or ways to copy, as the tuner sees it.
#[derive(Clone, Copy)]
pub(crate) struct Method {
    /// The backend's number for the method, as in [`Choice::method`].
    pub number: u8,
    /// Profiles store this name, so it must never change.
    pub name: &'static str,
    /// Whether the segment length and the depth affect the method.
    pub has_segments: bool,
    /// Whether some of the result goes through the cache whatever the choice says. What other methods gain by streaming
    /// stores then says nothing about this one.
    pub caches_result: bool,
}

impl Method {
    pub const fn new(number: u8, name: &'static str, has_segments: bool) -> Self {
        Self { number, name, has_segments, caches_result: false }
    }
}

/// The choices that are allowed for one case. Segment lengths and depths are base-2 logarithms, as in [`Choice`].
#[derive(Clone)]
pub(crate) struct Space {
    pub methods: Vec<Method>,
    pub segments: RangeInclusive<u8>,
    pub depths: RangeInclusive<u8>,
    pub may_stream_result: bool,
    /// The default choice. A search starts from it, and it is used when there is no search.
    pub usual: Choice,
}

impl Space {
    /// A result of fewer bytes is better left in the cache for the program, though the time of the call would not show
    /// that.
    const STREAMS_FROM: usize = 2 << 20;

    /// The usual choice is the first method, with `segment`. `result` is the bytes in a call's result. Segments are
    /// limited to the shortest that holds a whole block, since longer ones change nothing.
    pub fn new(case: Case, methods: Vec<Method>, segments: RangeInclusive<u8>, segment: u8, result: usize) -> Self {
        let longest = case.class.min(*segments.end());
        let (method, segment) = (methods[0].number, segment.min(longest));
        Self {
            methods,
            segments: longest.min(*segments.start())..=longest,
            depths: 0..=0,
            may_stream_result: result >= Self::STREAMS_FROM,
            usual: Choice {
                method,
                segment,
                depth: 0,
                streams_result: Stores::for_result(result) == Stores::Streaming,
            },
        }
    }

    /// Makes a space with a single choice.
    pub fn fixed(method: Method, segment: u8) -> Self {
        let usual = Choice { method: method.number, segment, ..Choice::default() };
        Self { methods: vec![method], segments: segment..=segment, depths: 0..=0, may_stream_result: false, usual }
    }

    pub fn method(&self, choice: Choice) -> Option<&Method> {
        self.methods.iter().find(|method| method.number == choice.method)
    }

    /// Returns `None` for an entry outside this space. Such an entry was made under other settings, which may have
    /// allowed another order of reduction.
    pub fn choice_from(&self, CacheEntry { method, choice }: CacheEntry) -> Option<Choice> {
        let method = self.methods.iter().find(|known| known.name == method)?.number;
        Some(Choice { method, ..choice }).filter(|&choice| self.contains(choice))
    }

    pub fn entry_for(&self, choice: Choice) -> Option<CacheEntry> {
        self.method(choice).map(|method| CacheEntry { method: method.name.into(), choice })
    }

    pub fn contains(&self, choice: Choice) -> bool {
        self.method(choice).is_some()
            && (self.segments.contains(&choice.segment) || choice.segment == self.usual.segment)
            && (self.depths.contains(&choice.depth) || choice.depth == self.usual.depth)
            && (self.may_stream_result || !choice.streams_result)
    }

    /// A choice for each method but that of `base`, which keeps as much of `base` as suits the method.
    pub fn other_methods(&self, base: Choice) -> impl Iterator<Item = Choice> {
        self.methods.iter().filter(move |method| method.number != base.method).map(move |method| Choice {
            method: method.number,
            streams_result: if method.caches_result { self.usual.streams_result } else { base.streams_result },
            ..base
        })
    }

    /// The choices that differ from `base` by a step in one coordinate.
    pub fn neighbours(&self, base: Choice) -> impl Iterator<Item = Choice> {
        let has_segments = self.method(base).is_some_and(|method| method.has_segments);
        let segments = steps(base.segment, &self.segments).map(|segment| Choice { segment, ..base });
        let depths = steps(base.depth, &self.depths).map(|depth| Choice { depth, ..base });
        let flipped = Choice { streams_result: !base.streams_result, ..base };
        let adjusted = segments.into_iter().chain(depths).filter(move |_| has_segments);
        adjusted.chain([flipped]).filter(move |&choice| choice != base && self.contains(choice))
    }

    pub fn has_alternatives(&self) -> bool {
        self.methods.len() > 1 || self.neighbours(self.usual).next().is_some()
    }
}

/// The two values to try after `from`. A value that was left to the vendor's library may be anywhere in the range, so
/// the steps from it go to two values far apart.
fn steps(from: u8, range: &RangeInclusive<u8>) -> [u8; 2] {
    let third = (range.end() - range.start()) / 3;
    match from {
        Choice::UNSET => [range.start() + third, range.end() - third],
        _ => [from.saturating_sub(1), from + 1],
    }
}
