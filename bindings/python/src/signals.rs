//! Waiting without the GIL, and still hearing Ctrl-C.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use pyo3::prelude::*;

use crate::errors::exception;

const CHECK_EVERY: Duration = Duration::from_millis(50);

thread_local! {
    static IS_MAIN: Cell<Option<bool>> = const { Cell::new(None) };
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// For the library to ask while it waits. Runs Python's signal handlers, and returns whether one has raised.
pub fn has_raised() -> bool {
    // Only the main thread runs handlers, so no other need wait for the GIL. A call may wait several times.
    IS_IN_CALL.get()
        && (RAISED.with_borrow(Option::is_some)
            || match Python::try_attach(|py| py.check_signals()) {
                Some(Err(raised)) => RAISED.replace(Some(raised)).is_none(),
                _ => false,
            })
}

fn is_main_thread(py: Python<'_>) -> PyResult<bool> {
    if IS_MAIN.get().is_none() {
        let threading = py.import("threading")?;
        IS_MAIN.set(Some(
            threading.call_method0("get_ident")?.eq(threading.call_method0("main_thread")?.getattr("ident")?)?,
        ));
    }
    Ok(IS_MAIN.get() == Some(true))
}

/// The thread that forks is the child's main thread.
#[pyfunction]
pub fn after_fork() {
    IS_MAIN.set(Some(true));
}

/// Makes a blocking call of the library. What a signal handler raises meanwhile takes the place of its result.
pub fn call<T: Send>(py: Python<'_>, body: impl FnOnce() -> anyccl::Result<T> + Send) -> PyResult<T> {
    let was_in_call = IS_IN_CALL.replace(is_main_thread(py)?);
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
