//! What anyccl has asked for, and the two functions that it calls. Their numbers change with their signatures.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

const PROTOCOLS: usize = 3;
/// A method is an algorithm's number times [`PROTOCOLS`], plus a protocol's.
const METHODS: usize = 7 * PROTOCOLS;
const UNAVAILABLE: f32 = -1.0;

struct Order {
    /// NCCL's number for the collective, and its bytes.
    call: (c_int, usize),
    method: usize,
    /// For these two, 0 leaves it to NCCL.
    channels: c_int,
    chunk: usize,
    /// NCCL's own estimates, once it has asked about the call.
    costs: Option<[f32; METHODS]>,
    is_followed: bool,
}

/// By context. NCCL never says which communicator a context is for, but it keeps the context inside that communicator.
/// So a context is the address at which it is kept, and belongs to the nearest communicator below it.
static ORDERS: Mutex<BTreeMap<usize, Option<Order>>> = Mutex::new(BTreeMap::new());

fn orders() -> MutexGuard<'static, BTreeMap<usize, Option<Order>>> {
    ORDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn of_communicator<T>(comm: usize, act: impl FnOnce(&mut Option<Order>) -> T) -> Option<T> {
    orders().range_mut(comm..).next().map(|(_, order)| act(order))
}

/// Holds until [`anyccl_tuner_withdraw_v1`]. With a `method` out of range, the call is only watched.
#[unsafe(no_mangle)]
extern "C" fn anyccl_tuner_order_v1(
    comm: usize,
    function: c_int,
    bytes: usize,
    method: usize,
    channels: c_int,
    chunk: usize,
) {
    let order = Order { call: (function, bytes), method, channels, chunk, costs: None, is_followed: false };
    of_communicator(comm, |slot| *slot = Some(order));
}

/// Gives NCCL's estimates, if it asked about the call.
#[unsafe(no_mangle)]
extern "C" fn anyccl_tuner_withdraw_v1(comm: usize, costs: &mut [f32; METHODS]) {
    *costs = of_communicator(comm, Option::take).flatten().and_then(|order| order.costs).unwrap_or(*costs);
}

pub fn open(context: usize) {
    orders().insert(context, None);
}

pub fn close(context: usize) {
    orders().remove(&context);
}

/// `table` has a row of `protocols` costs for each algorithm. The lowest wins.
pub fn advise(context: usize, call: (c_int, usize), table: &mut [f32], protocols: usize, channels: &mut c_int) {
    let mut orders = orders();
    let Some(Some(order)) = orders.get_mut(&context) else { return };
    if order.call != call || protocols != PROTOCOLS {
        return;
    }
    order.costs = Some(std::array::from_fn(|method| table.get(method).copied().unwrap_or(UNAVAILABLE)));
    // What NCCL cannot do for this type and operation, it cannot do on any rank.
    order.is_followed = table.get(order.method).is_some_and(|&cost| cost >= 0.0);
    if order.is_followed {
        table.fill(UNAVAILABLE);
        (table[order.method], *channels) = (0.0, order.channels);
    }
}

/// NCCL asks this for each channel's share of the call, and keeps the answer within its buffers.
pub fn chunk(context: usize) -> Option<usize> {
    orders().get(&context)?.as_ref().filter(|order| order.is_followed && order.chunk != 0).map(|order| order.chunk)
}
