//! Records which cache lines a thread reads, so that unit tests can count the lines that cross between cores.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::isa::LINE;

thread_local! {
    static LINES: RefCell<Option<BTreeSet<usize>>> = const { RefCell::new(None) };
}

/// Notes that this thread reads `bytes` bytes at `from`.
pub(crate) fn note<T>(from: *const T, bytes: usize) {
    LINES.with_borrow_mut(|lines| {
        if let Some(lines) = lines.as_mut().filter(|_| bytes > 0) {
            lines.extend((from.addr() / LINE * LINE..from.addr() + bytes).step_by(LINE));
        }
    });
}

/// The addresses of the lines that `body` reads. Each counts once, since polling a line moves it only when it changes.
pub(crate) fn during(body: impl FnOnce()) -> BTreeSet<usize> {
    LINES.set(Some(BTreeSet::new()));
    body();
    LINES.take().unwrap()
}
