//! The methods and sizes that a search chooses among.

use std::ops::RangeInclusive;

use crate::comm::tuning::{Case, Choice, Entry};
use crate::platform::kernels::Stores;

#[derive(Clone, Copy)]
pub(crate) struct Method {
    pub number: u8,
    /// Profiles have this, so it never changes.
    pub name: &'static str,
    pub has_segments: bool,
    /// Some of the result goes through the cache whatever the choice says, so what other methods gain by streaming is no guide.
    pub caches_result: bool,
}

impl Method {
    pub const fn new(number: u8, name: &'static str, has_segments: bool) -> Self {
        Self { number, name, has_segments, caches_result: false }
    }
}

#[derive(Clone)]
pub(crate) struct Space {
    pub methods: Vec<Method>,
    pub segments: RangeInclusive<u8>,
    pub depths: RangeInclusive<u8>,
    pub may_stream_result: bool,
    /// Where a search starts, and what is used without one.
    pub usual: Choice,
}

impl Space {
    /// A smaller result is better left in the cache for the program, which no timing of ours would show.
    const STREAMS_FROM: usize = 2 << 20;

    /// The first method is the usual one. A segment that holds the whole block is the longest worth trying.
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

    /// One method, with one length of segment.
    pub fn fixed(method: Method, segment: u8) -> Self {
        let usual = Choice { method: method.number, segment, ..Choice::default() };
        Self { methods: vec![method], segments: segment..=segment, depths: 0..=0, may_stream_result: false, usual }
    }

    pub fn method(&self, choice: Choice) -> Option<&Method> {
        self.methods.iter().find(|method| method.number == choice.method)
    }

    /// `None` for an entry outside this space. That was made under other settings, which may have allowed another order
    /// of reduction.
    pub fn choice_from(&self, Entry { method, choice }: Entry) -> Option<Choice> {
        let method = self.methods.iter().find(|known| known.name == method)?.number;
        Some(Choice { method, ..choice }).filter(|&choice| self.contains(choice))
    }

    pub fn entry_for(&self, choice: Choice) -> Option<Entry> {
        self.method(choice).map(|method| Entry { method: method.name.into(), choice })
    }

    pub fn contains(&self, choice: Choice) -> bool {
        self.method(choice).is_some()
            && (self.segments.contains(&choice.segment) || choice.segment == self.usual.segment)
            && (self.depths.contains(&choice.depth) || choice.depth == self.usual.depth)
            && (self.may_stream_result || !choice.streams_result)
    }

    /// Each method, with as much of this choice as suits it.
    pub fn rivals(&self, of: Choice) -> impl Iterator<Item = Choice> {
        self.methods.iter().filter(move |method| method.number != of.method).map(move |method| Choice {
            method: method.number,
            streams_result: if method.caches_result { self.usual.streams_result } else { of.streams_result },
            ..of
        })
    }

    /// The choices that differ from this one by a step in one coordinate.
    pub fn neighbours(&self, of: Choice) -> impl Iterator<Item = Choice> {
        let has_segments = self.method(of).is_some_and(|method| method.has_segments);
        let segments = steps(of.segment, &self.segments).map(|segment| Choice { segment, ..of });
        let depths = steps(of.depth, &self.depths).map(|depth| Choice { depth, ..of });
        let flipped = Choice { streams_result: !of.streams_result, ..of };
        let adjusted = segments.into_iter().chain(depths).filter(move |_| has_segments);
        adjusted.chain([flipped]).filter(move |&choice| choice != of && self.contains(choice))
    }

    pub fn has_alternatives(&self) -> bool {
        self.methods.len() > 1 || self.neighbours(self.usual).next().is_some()
    }
}

/// A value that was left to the vendor may be anywhere, so from there the steps are to two places far apart.
fn steps(from: u8, range: &RangeInclusive<u8>) -> [u8; 2] {
    let third = (range.end() - range.start()) / 3;
    match from {
        Choice::UNSET => [range.start() + third, range.end() - third],
        _ => [from.saturating_sub(1), from + 1],
    }
}
