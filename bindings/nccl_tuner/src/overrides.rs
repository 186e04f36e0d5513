//! The choices with which anyccl overrides NCCL's, and the two exported functions that set and clear them. The version
//! suffix of such a function has to change whenever its signature does.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

const PROTOCOLS: usize = 3;
/// A method is an algorithm's number times [`PROTOCOLS`], plus a protocol's.
const METHODS: usize = 7 * PROTOCOLS;
const UNAVAILABLE: f32 = -1.0;

/// How anyccl wants NCCL to run the next call of one communicator.
struct Override {
    /// The call that this applies to: NCCL's number for the collective, and its size in bytes.
    call: (c_int, usize),
    method: usize,
    /// The number of channels, or 0 to let NCCL decide.
    channels: c_int,
    /// The chunk size in bytes, or 0 to let NCCL decide.
    chunk: usize,
    /// NCCL's own estimates, once it has asked about the call.
    costs: Option<[f32; METHODS]>,
    is_applied: bool,
}

/// The override, if any, for each plugin context. NCCL never says which communicator a context is for, but it stores the
/// context inside that communicator. So the plugin uses the address at which a context is stored as its value, and a
/// context belongs to the communicator with the nearest address below that.
static OVERRIDES: Mutex<BTreeMap<usize, Option<Override>>> = Mutex::new(BTreeMap::new());

fn overrides() -> MutexGuard<'static, BTreeMap<usize, Option<Override>>> {
    OVERRIDES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn with_communicator<T>(comm: usize, act: impl FnOnce(&mut Option<Override>) -> T) -> Option<T> {
    overrides().range_mut(comm..).next().map(|(_, entry)| act(entry))
}

/// Sets the communicator's override, which lasts until [`anyccl_tuner_withdraw_v1`]. With a `method` out of range, NCCL
/// keeps its own choice, and the plugin only records NCCL's cost estimates.
#[unsafe(no_mangle)]
extern "C" fn anyccl_tuner_order_v1(
    comm: usize,
    function: c_int,
    bytes: usize,
    method: usize,
    channels: c_int,
    chunk: usize,
) {
    let entry = Override { call: (function, bytes), method, channels, chunk, costs: None, is_applied: false };
    with_communicator(comm, |slot| *slot = Some(entry));
}

/// Clears the communicator's override. If NCCL asked the plugin about the call, `costs` receives NCCL's estimates.
#[unsafe(no_mangle)]
extern "C" fn anyccl_tuner_withdraw_v1(comm: usize, costs: &mut [f32; METHODS]) {
    *costs = with_communicator(comm, Option::take).flatten().and_then(|entry| entry.costs).unwrap_or(*costs);
}

pub fn add_context(context: usize) {
    overrides().insert(context, None);
}

pub fn remove_context(context: usize) {
    overrides().remove(&context);
}

/// Edits NCCL's cost table so that NCCL picks the override's method, if the context has an override for this call.
/// `table` has a row of `protocols` costs for each algorithm, and NCCL picks the lowest.
pub fn apply(context: usize, call: (c_int, usize), table: &mut [f32], protocols: usize, channels: &mut c_int) {
    let mut overrides = overrides();
    let Some(Some(entry)) = overrides.get_mut(&context) else { return };
    if entry.call != call || protocols != PROTOCOLS {
        return;
    }
    entry.costs = Some(std::array::from_fn(|method| table.get(method).copied().unwrap_or(UNAVAILABLE)));
    // A method that is unavailable for this type and operation is unavailable on every rank, so the ranks still agree.
    entry.is_applied = table.get(entry.method).is_some_and(|&cost| cost >= 0.0);
    if entry.is_applied {
        table.fill(UNAVAILABLE);
        (table[entry.method], *channels) = (0.0, entry.channels);
    }
}

/// Returns the chunk size of the override that was applied. NCCL asks for it once for each channel's share of the call,
/// and limits the answer to what its buffers hold.
pub fn chunk_size(context: usize) -> Option<usize> {
    overrides().get(&context)?.as_ref().filter(|entry| entry.is_applied && entry.chunk != 0).map(|entry| entry.chunk)
}
