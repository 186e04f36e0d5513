//! Handles UCX's log messages. By itself UCX would print to the program's standard output, and abort after a fatal one.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::backends::sys::ucp::{Choice, VaList};
use crate::platform::sync::lock;

/// The words that mark a lack of descriptors or memory. After such an error UCX drops a message or stops accepting
/// connections, and only its log says so.
const SHORTAGES: [&str; 4] = ["Too many open files", "ulimit -n", "Out of memory", "Cannot allocate memory"];

/// A message does not say which worker it is about, so a fatal one counts against all that exist.
static FATAL_COUNT: AtomicU64 = AtomicU64::new(0);
static LAST_FATAL: Mutex<String> = Mutex::new(String::new());

thread_local! {
    static FIRST_ERROR: Cell<Option<String>> = const { Cell::new(None) };
}

#[inline]
pub(super) fn fatal_count() -> u64 {
    FATAL_COUNT.load(Ordering::Relaxed)
}

pub(super) fn last_fatal() -> String {
    lock(&LAST_FATAL).clone()
}

/// The first error that UCX has logged on this thread since the last call. It says more than the status that follows.
pub(super) fn take_error() -> Option<String> {
    FIRST_ERROR.take()
}

unsafe extern "C" {
    fn vsnprintf(text: *mut c_char, room: usize, format: *const c_char, arguments: VaList) -> c_int;
}

pub(super) unsafe extern "C" fn handle(
    _: *const c_char,
    _: c_uint,
    _: *const c_char,
    level: Choice,
    _: *const c_void,
    format: *const c_char,
    arguments: VaList,
) -> Choice {
    let mut text = [0; 1024];
    // SAFETY: UCX passes a format with its arguments, and the result is cut to fit and terminated.
    let text = unsafe {
        vsnprintf(text.as_mut_ptr(), text.len(), format, arguments);
        CStr::from_ptr(text.as_ptr()).to_string_lossy()
    };
    match level {
        Choice::LOG_FATAL | Choice::LOG_ERROR => {
            if level == Choice::LOG_FATAL || SHORTAGES.iter().any(|words| text.contains(words)) {
                *lock(&LAST_FATAL) = text.to_string();
                FATAL_COUNT.fetch_add(1, Ordering::Relaxed);
            }
            // This fails only while the thread exits.
            let _ = FIRST_ERROR.try_with(|first| first.set(first.take().or_else(|| Some(text.to_string()))));
            tracing::warn!("UCX: {text}");
        }
        Choice::LOG_WARNING => tracing::info!("UCX: {text}"),
        _ => tracing::debug!("UCX: {text}"),
    }
    Choice::LOG_HANDLED
}
