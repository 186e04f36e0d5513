//! The tables that NCCL looks for: version 3 from NCCL 2.22, 4 from 2.24, 5 from 2.28 and 6 from 2.30. Version 2 does not
//! say which algorithms are available. Every function succeeds, since an error would fail the program's call.

use std::ffi::{c_char, c_int, c_void};

use crate::overrides;

const SUCCESS: c_int = 0;

/// A pointer that this plugin has no use for.
type Ignored = *const c_void;
type Init = extern "C" fn(&mut usize, u64, usize, usize, Ignored, Ignored, Ignored) -> c_int;
type InitV3 = extern "C" fn(usize, usize, Ignored, &mut usize) -> c_int;
type GetCollInfo = unsafe extern "C" fn(usize, c_int, usize, c_int, *mut f32, c_int, c_int, c_int, &mut c_int) -> c_int;
type GetCollInfoV3 = unsafe extern "C" fn(usize, c_int, usize, c_int, *mut f32, c_int, c_int, &mut c_int) -> c_int;
type GetChunkSize = extern "C" fn(usize, c_int, usize, c_int, c_int, c_int, &mut usize) -> c_int;

/// The layout of NCCL's `ncclTuner_vN_t`. Only version 6 has the last function, so `C` is `()` in the others.
#[repr(C)]
struct Table<I, G, C = ()> {
    name: *const c_char,
    init: I,
    get_coll_info: G,
    destroy: extern "C" fn(usize) -> c_int,
    get_chunk_size: C,
}

// SAFETY: the name is a constant, and the rest are functions.
unsafe impl<I: Sync, G: Sync, C: Sync> Sync for Table<I, G, C> {}

const fn table<I, G, C>(init: I, get_coll_info: G, get_chunk_size: C) -> Table<I, G, C> {
    Table { name: c"anyccl".as_ptr(), init, get_coll_info, destroy, get_chunk_size }
}

#[unsafe(export_name = "ncclTunerPlugin_v3")]
static V3: Table<InitV3, GetCollInfoV3> = table(init_v3, get_coll_info_v3, ());
#[unsafe(export_name = "ncclTunerPlugin_v4")]
static V4: Table<InitV3, GetCollInfo> = table(init_v3, get_coll_info, ());
#[unsafe(export_name = "ncclTunerPlugin_v5")]
static V5: Table<Init, GetCollInfo> = table(init, get_coll_info, ());
#[unsafe(export_name = "ncclTunerPlugin_v6")]
static V6: Table<Init, GetCollInfo, GetChunkSize> = table(init, get_coll_info, get_chunk_size);

extern "C" fn init_v3(_ranks: usize, _nodes: usize, _log: Ignored, context: &mut usize) -> c_int {
    *context = std::ptr::from_mut(context).addr();
    overrides::add_context(*context);
    SUCCESS
}

extern "C" fn init(
    context: &mut usize,
    _id: u64,
    ranks: usize,
    nodes: usize,
    log: Ignored,
    _: Ignored,
    _: Ignored,
) -> c_int {
    init_v3(ranks, nodes, log, context)
}

extern "C" fn destroy(context: usize) -> c_int {
    overrides::remove_context(context);
    SUCCESS
}

/// # Safety
/// `costs` must have `algorithms` rows of `protocols` numbers.
unsafe extern "C" fn get_coll_info_v3(
    context: usize,
    function: c_int,
    bytes: usize,
    _grouped: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: &mut c_int,
) -> c_int {
    // SAFETY: the caller promises that `costs` has this many numbers. NCCL's header declares it as `float**`, but the rows
    // are contiguous.
    let table = unsafe { std::slice::from_raw_parts_mut(costs, (algorithms * protocols) as usize) };
    overrides::apply(context, (function, bytes), table, protocols as usize, channels);
    SUCCESS
}

/// # Safety
/// As for [`get_coll_info_v3`].
unsafe extern "C" fn get_coll_info(
    context: usize,
    function: c_int,
    bytes: usize,
    grouped: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    _is_registered: c_int,
    channels: &mut c_int,
) -> c_int {
    // SAFETY: both functions require the same of `costs`, and the caller promises that.
    unsafe { get_coll_info_v3(context, function, bytes, grouped, costs, algorithms, protocols, channels) }
}

extern "C" fn get_chunk_size(
    context: usize,
    _: c_int,
    _: usize,
    _: c_int,
    _: c_int,
    _: c_int,
    bytes: &mut usize,
) -> c_int {
    *bytes = overrides::chunk_size(context).unwrap_or(*bytes);
    SUCCESS
}
