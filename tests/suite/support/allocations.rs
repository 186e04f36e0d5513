//! Checks that code allocates nothing, and counts the bytes that the process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

thread_local! {
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
    static FIRST_ALLOCATION: Cell<Option<Backtrace>> = const { Cell::new(None) };
}

static HELD: AtomicUsize = AtomicUsize::new(0);

fn record(layout: Layout) {
    // The watch ends first, since taking a backtrace allocates. It also takes a lock, which a panic may hold already.
    if IS_WATCHED.replace(false) && !std::thread::panicking() {
        FIRST_ALLOCATION.set(Some(Backtrace::force_capture()));
    }
    HELD.fetch_add(layout.size(), Ordering::Relaxed);
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record(layout);
        // SAFETY: the caller meets the requirements of this method, which are the same for `System`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record(layout);
        // SAFETY: the caller meets the requirements of this method, which are the same for `System`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller meets the requirements of this method, which are the same for `System`.
        unsafe { System.dealloc(ptr, layout) }
    }
}

pub fn bytes_held() -> usize {
    HELD.load(Ordering::Relaxed)
}

/// Fails if this thread allocates while it runs `body`, and shows where it first did.
#[track_caller]
pub fn assert_none(body: impl FnOnce()) {
    IS_WATCHED.set(true);
    body();
    IS_WATCHED.set(false);
    if let Some(backtrace) = FIRST_ALLOCATION.take() {
        panic!("this allocated:\n{backtrace}");
    }
}
