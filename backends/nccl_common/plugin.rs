//! Our side of the tuner plugin in `bindings/nccl_tuner`, and NCCL's choices in the tuner's terms.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use crate::backends::sys::nccl::Comm;
use crate::coll::tune::{Method, Space};
use crate::comm::call::Call;
use crate::comm::tuning::Choice;
use crate::platform::library::Library;
use crate::platform::library::table::function_table;
use crate::platform::os::dynamic;
use crate::types::operation::Operation;

/// Each algorithm with each protocol, in the order of NCCL's table of costs. Profiles store these names, so they must
/// never change.
const METHODS: [&str; 21] = [
    "tree_ll",
    "tree_ll128",
    "tree_simple",
    "ring_ll",
    "ring_ll128",
    "ring_simple",
    "net_direct_ll",
    "net_direct_ll128",
    "net_direct_simple",
    "net_chain_ll",
    "net_chain_ll128",
    "net_chain_simple",
    "nvls_ll",
    "nvls_ll128",
    "nvls_simple",
    "nvls_tree_ll",
    "nvls_tree_ll128",
    "nvls_tree_simple",
    "pat_ll",
    "pat_ll128",
    "pat_simple",
];
/// Channels and chunk sizes are tuned for this many of the first methods, which are the trees and rings. The others
/// keep NCCL's values, since NCCL does not check a count of channels for every algorithm.
const ADJUSTABLE_METHODS: u8 = 6;
/// A search tries at most this many methods.
const MAX_METHODS: usize = 6;
/// A method that NCCL finds this many times slower than its pick is not worth a trial.
const MAX_COST_RATIO: f32 = 4.0;

/// NCCL's estimate for each method, as the bits of an `f32`, or [`UNAVAILABLE`]. The bits sort as the numbers do, so
/// ranks can take their maximum.
pub(super) type Costs = [u64; METHODS.len()];
const UNAVAILABLE: u64 = u64::MAX;

function_table! {
    #[allow(dead_code, reason = "it has no header to be checked against; the suite calls the real plugin")]
    struct Plugin {
        order: ["anyccl_tuner_order_v1"] fn(Comm, c_int, usize, usize, c_int, usize) -> ();
        withdraw: ["anyccl_tuner_withdraw_v1"] fn(Comm, *mut [f32; METHODS.len()]) -> ();
    }
}

/// A collective that NCCL asks a plugin about.
#[derive(Clone, Copy)]
pub(super) struct Query {
    /// NCCL's number for the collective.
    function: c_int,
    /// The size of the call as NCCL gives it to a plugin, which is that of the larger buffer.
    bytes: usize,
    /// The bytes in one rank's block, or in the buffer.
    pub block: usize,
}

impl Query {
    #[inline]
    pub fn of(call: &Call<'_, '_>) -> Option<Self> {
        let (input, output) = (call.input.bytes(), call.output.bytes());
        let (function, bytes, block) = match call.operation {
            Operation::Broadcast => (0, input, input),
            Operation::Reduce => (1, input, input),
            Operation::AllGather => (2, output, input),
            Operation::ReduceScatter => (3, input, output),
            Operation::AllReduce => (4, input, input),
            _ => return None,
        };
        (bytes > 0).then_some(Self { function, bytes, block })
    }
}

impl Plugin {
    /// Finds the plugin among the loaded libraries. Loading it is left to NCCL, which has done so, if it ever will, by
    /// the time that a communicator exists.
    pub fn find() -> Option<Self> {
        let named = PathBuf::from(std::env::var_os("NCCL_TUNER_PLUGIN").unwrap_or_default());
        let is_tuner = |path: &Path| {
            let name = path.file_name();
            name.is_some_and(|name| {
                name.to_string_lossy().starts_with("libnccl-tuner") || Some(name) == named.file_name()
            })
        };
        let mut tuners = dynamic::loaded().into_iter().filter(|path| is_tuner(path));
        tuners.find_map(|path| Self::load(&Library::already_loaded(path)?).ok())
    }

    /// Runs `enqueue`, and has NCCL make that call as `choice` says, or in its own way if there is no choice. This also
    /// returns NCCL's estimates, which are all unavailable if NCCL did not ask the plugin about that very call.
    pub fn apply_choice<T>(
        self,
        comm: Comm,
        query: Query,
        choice: Option<Choice>,
        enqueue: impl FnOnce() -> T,
    ) -> (T, Costs) {
        let power = |coordinate: fn(Choice) -> u8| {
            let logarithm = choice.filter(|choice| choice.method < ADJUSTABLE_METHODS).map(coordinate);
            logarithm.and_then(Choice::power).unwrap_or(0)
        };
        let (channels, chunk) = (power(|choice| choice.depth) as c_int, power(|choice| choice.segment));
        let method = choice.map_or(usize::MAX, |choice| choice.method.into());
        let mut costs = [-1.0; _];
        // SAFETY: neither function dereferences the communicator, and `withdraw` writes only to `costs`.
        let outcome = unsafe {
            (self.order)(comm, query.function, query.bytes, method, channels, chunk);
            let outcome = enqueue();
            (self.withdraw)(comm, &mut costs);
            outcome
        };
        (outcome, costs.map(|cost| if cost >= 0.0 { cost.abs().to_bits().into() } else { UNAVAILABLE }))
    }
}

/// The search space for a case with these estimates, or `None` if there are none. NCCL's own pick comes first.
pub(super) fn space(costs: &Costs, release: (i32, i32)) -> Option<Space> {
    let cost = |number: u8| u32::try_from(costs[usize::from(number)]).map(f32::from_bits);
    let mut ranked: Vec<_> = (0..METHODS.len() as u8).filter_map(|number| Some((number, cost(number).ok()?))).collect();
    ranked.sort_by(|one, other| one.1.total_cmp(&other.1));
    let &(method, least) = ranked.first()?;
    let candidates = ranked.into_iter().filter(|&(_, cost)| cost <= MAX_COST_RATIO * least).take(MAX_METHODS);
    let describe = |(number, _)| Method::new(number, METHODS[usize::from(number)], number < ADJUSTABLE_METHODS);
    Some(Space {
        methods: candidates.map(describe).collect(),
        segments: if release >= (2, 30) { 15..=21 } else { Choice::UNSET..=Choice::UNSET },
        depths: 0..=6,
        may_stream_result: false,
        usual: Choice { method, segment: Choice::UNSET, depth: Choice::UNSET, streams_result: false },
    })
}
