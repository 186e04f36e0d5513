//! The tables that NCCL looks for: version 3 from NCCL 2.22, 4 from 2.24, 5 from 2.28 and 6 from 2.30. Version 2 does not
//! say which algorithms are available. Every function succeeds, since an error would fail the program's call.

use std::ffi::{c_char, c_int, c_void};

use crate::orders;

const SUCCESS: c_int = 0;

/// A pointer that this plugin has no use for.
type Ignored = *const c_void;
type Open = extern "C" fn(&mut usize, u64, usize, usize, Ignored, Ignored, Ignored) -> c_int;
type OldOpen = extern "C" fn(usize, usize, Ignored, &mut usize) -> c_int;
type Advise = unsafe extern "C" fn(usize, c_int, usize, c_int, *mut f32, c_int, c_int, c_int, &mut c_int) -> c_int;
type OldAdvise = unsafe extern "C" fn(usize, c_int, usize, c_int, *mut f32, c_int, c_int, &mut c_int) -> c_int;
type Chunk = extern "C" fn(usize, c_int, usize, c_int, c_int, c_int, &mut usize) -> c_int;

#[repr(C)]
struct Table<O, A, C = ()> {
    name: *const c_char,
    open: O,
    advise: A,
    close: extern "C" fn(usize) -> c_int,
    chunk: C,
}

// SAFETY: the name is a constant, and the rest are functions.
unsafe impl<O: Sync, A: Sync, C: Sync> Sync for Table<O, A, C> {}

const fn table<O, A, C>(open: O, advise: A, chunk: C) -> Table<O, A, C> {
    Table { name: c"anyccl".as_ptr(), open, advise, close, chunk }
}

#[unsafe(export_name = "ncclTunerPlugin_v3")]
static V3: Table<OldOpen, OldAdvise> = table(old_open, old_advise, ());
#[unsafe(export_name = "ncclTunerPlugin_v4")]
static V4: Table<OldOpen, Advise> = table(old_open, advise, ());
#[unsafe(export_name = "ncclTunerPlugin_v5")]
static V5: Table<Open, Advise> = table(open, advise, ());
#[unsafe(export_name = "ncclTunerPlugin_v6")]
static V6: Table<Open, Advise, Chunk> = table(open, advise, chunk);

extern "C" fn old_open(_ranks: usize, _nodes: usize, _log: Ignored, context: &mut usize) -> c_int {
    *context = std::ptr::from_mut(context).addr();
    orders::open(*context);
    SUCCESS
}

extern "C" fn open(
    context: &mut usize,
    _id: u64,
    ranks: usize,
    nodes: usize,
    log: Ignored,
    _: Ignored,
    _: Ignored,
) -> c_int {
    old_open(ranks, nodes, log, context)
}

extern "C" fn close(context: usize) -> c_int {
    orders::close(context);
    SUCCESS
}

/// # Safety
/// `costs` must have `algorithms` rows of `protocols` numbers.
unsafe extern "C" fn old_advise(
    context: usize,
    function: c_int,
    bytes: usize,
    _grouped: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: &mut c_int,
) -> c_int {
    // SAFETY: the caller's promise. NCCL's header calls it `float**`, but the rows lie back to back.
    let table = unsafe { std::slice::from_raw_parts_mut(costs, (algorithms * protocols) as usize) };
    orders::advise(context, (function, bytes), table, protocols as usize, channels);
    SUCCESS
}

/// # Safety
/// As for [`old_advise`].
unsafe extern "C" fn advise(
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
    // SAFETY: the caller's promise.
    unsafe { old_advise(context, function, bytes, grouped, costs, algorithms, protocols, channels) }
}

extern "C" fn chunk(context: usize, _: c_int, _: usize, _: c_int, _: c_int, _: c_int, bytes: &mut usize) -> c_int {
    *bytes = orders::chunk(context).unwrap_or(*bytes);
    SUCCESS
}
