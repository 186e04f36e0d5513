//! Chooses how data crosses between cores. No choice changes a result's bits.
//!
//! Which is fastest depends on whether the ranks share a cache, and in a virtual machine that changes while the job
//! runs. So unless a method is forced, each operation and size has a search that keeps timing them.

use std::time::{Duration, Instant};

use super::map::SLOT_BYTES;
use crate::config::{Config, ShmMethod, Tune};
use crate::kernels::Stores;
use crate::signature::Operation;
use crate::tune::{Costs, Search};

/// Below this, a call is mostly latency, and ordinary stores have the least.
pub(super) const SMALL_BELOW: usize = 4 << 10;
/// Below this, a system call costs more than the copy that it saves.
const LEND_FROM: usize = 32 << 10;
/// A reduction over fewer bytes than this, on all ranks together, is not worth a second round.
const SPLIT_FROM: usize = 16 << 10;
const SIZE_CLASSES: usize = usize::BITS as usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Method {
    Copy,
    Stream,
    Lend,
}

impl Method {
    const ALL: [Self; 3] = [Self::Copy, Self::Stream, Self::Lend];

    /// How to write `bytes` bytes into shared memory.
    #[inline]
    pub fn stores(self, bytes: usize) -> Stores {
        if self == Self::Stream && bytes >= SMALL_BELOW { Stores::Streaming } else { Stores::Cached }
    }

    #[inline]
    pub fn lends(self, bytes: usize) -> bool {
        self == Self::Lend && bytes >= LEND_FROM
    }
}

/// Bytes of a block in one round: several rounds for a pipeline, but each long enough to hide its latency.
#[inline]
pub(super) fn chunk(longest: usize) -> usize {
    (longest / 4).clamp(SLOT_BYTES / 4, SLOT_BYTES) & !63
}

/// Whether each rank should fold one block of a reduction, rather than one or all of them folding everything.
#[inline]
pub(super) fn splits(bytes: usize, ranks: usize) -> bool {
    ranks > 2 && bytes.saturating_mul(ranks) >= SPLIT_FROM
}

/// The method for one call, to be given back to [`Methods::record`].
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub method: Method,
    search: Option<usize>,
    start: Option<Instant>,
}

#[derive(Clone)]
pub(super) struct Methods {
    forced: Option<Method>,
    can_lend: bool,
    /// By operation and size class. Empty with tuning off.
    searches: Vec<Option<Box<Search>>>,
}

impl Methods {
    pub fn new(config: &Config, can_lend: bool) -> Self {
        let forced = match config.shm_method {
            ShmMethod::Auto => None,
            ShmMethod::Copy => Some(Method::Copy),
            ShmMethod::Stream => Some(Method::Stream),
            ShmMethod::Read => Some(Method::Lend),
        };
        let searches =
            if config.tune == Tune::Off || forced.is_some() { 0 } else { Operation::ALL.len() * SIZE_CLASSES };
        Self { forced, can_lend, searches: vec![None; searches] }
    }

    /// `bytes` is the longest block. For a collective, all ranks give the same arguments and get the same method.
    #[inline]
    pub fn choose(&mut self, operation: Operation, reduces: bool, bytes: usize) -> Choice {
        let fixed = |method| Choice { method, search: None, start: None };
        if bytes < SMALL_BELOW {
            return fixed(Method::Copy);
        }
        let beyond_cache = Stores::for_result(bytes) == Stores::Streaming;
        let usual = if beyond_cache { Method::Stream } else { Method::Copy };
        let index = operation as usize * SIZE_CLASSES + bytes.ilog2() as usize;
        let Some(search) = self.searches.get_mut(index) else { return fixed(self.forced.unwrap_or(usual)) };
        let methods = if self.can_lend && !reduces && Method::Lend.lends(bytes) { 3 } else { 2 };
        let search = search.get_or_insert_with(|| Box::new(Search::new(methods, usual as usize, bytes)));
        Choice {
            method: Method::ALL[search.method()],
            search: Some(index),
            start: search.is_timing().then(Instant::now),
        }
    }

    /// Counts a finished call. When a search has timings to compare, `agree` sums them over the ranks that share it.
    #[inline]
    pub fn record<E>(&mut self, choice: Choice, agree: impl FnOnce(Costs) -> Result<Costs, E>) -> Result<(), E> {
        if let Some(search) = choice.search.and_then(|index| self.searches[index].as_mut())
            && let Some(costs) = search.record(choice.start.map_or(Duration::ZERO, |start| start.elapsed()))
        {
            search.conclude(agree(costs)?);
        }
        Ok(())
    }
}
