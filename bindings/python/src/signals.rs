//! Waiting without the GIL, and still hearing Ctrl-C.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use pyo3::prelude::*;

use crate::errors::exception;

const CHECK_EVERY: Duration = Duration::from_millis(50);

thread_local! {
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// For the library to ask while it waits. Runs Python's signal handlers, and returns whether one has raised.
pub fn has_raised() -> bool {
    // The library's own threads must never wait for the GIL. A call may wait several times, and each has to end.
    IS_IN_CALL.get()
        && (RAISED.with_borrow(Option::is_some)
            || match Python::try_attach(|py| py.check_signals()) {
                Some(Err(raised)) => RAISED.replace(Some(raised)).is_none(),
                _ => false,
            })
}

/// Makes a blocking call of the library. What a signal handler raises meanwhile takes the place of its result.
pub fn call<T: Send>(py: Python<'_>, body: impl FnOnce() -> anyccl::Result<T> + Send) -> PyResult<T> {
    let was_in_call = IS_IN_CALL.replace(true);
    let result = py.detach(body);
    IS_IN_CALL.set(was_in_call);
    RAISED.take().map_or_else(|| result.map_err(|error| exception(py, &error)), Err)
}

/// Calls `wait_for` with a short limit until it gives a value, or a signal handler raises.
pub fn wait<T: Send>(py: Python<'_>, mut wait_for: impl FnMut(Duration) -> Option<T> + Send) -> PyResult<T> {
    loop {
        if let Some(value) = py.detach(|| wait_for(CHECK_EVERY)) {
            return Ok(value);
        }
        py.check_signals()?;
    }
}
