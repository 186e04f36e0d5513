//! Blocking calls that let Python's signal handlers run.
//!
//! Only the main thread runs handlers, and a handler may make calls of its own, which have to come after the one that
//! it interrupted. So the main thread makes each call in a coroutine. A call that has waited for a while is suspended,
//! the handlers run, and whichever comes first resumes it: their return, or a call that one of them makes.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{mem, ptr};

use anyccl::{Error, ErrorKind};
use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use pyo3::prelude::*;

use crate::errors::{exception, invalid};

/// How often a waiting call lets the signal handlers run.
pub const CHECK_EVERY: Duration = Duration::from_millis(50);
/// A coroutine's stack is as large as a main thread's usually is, since vendors' libraries run on it. Only the part
/// that is used takes memory.
const STACK_BYTES: usize = 8 << 20;

/// The coroutine of a blocking call. It is resumed with whether a handler has raised an exception.
type BlockingCall = Coroutine<bool, (), ()>;

#[derive(Default)]
struct ThreadState {
    is_main: Cell<Option<bool>>,
    spare_stack: Cell<Option<DefaultStack>>,
    /// This is null unless a coroutine is running.
    yielder: Cell<*const Yielder<bool, ()>>,
    suspended: RefCell<Option<BlockingCall>>,
}

thread_local! {
    // The state is never dropped, since `exit` in a handler would then unwind a suspended call.
    static THREAD: mem::ManuallyDrop<ThreadState> = Default::default();
}

static FORKS: AtomicUsize = AtomicUsize::new(0);

/// Clears the yielder when a coroutine suspends, returns or panics.
struct YielderGuard<'a>(&'a ThreadState);

impl Drop for YielderGuard<'_> {
    fn drop(&mut self) {
        self.0.yielder.set(ptr::null());
    }
}

impl ThreadState {
    fn is_main(&self) -> bool {
        let ask = |py: Python<'_>| {
            let threading = py.import("threading")?;
            threading.call_method0("get_ident")?.eq(threading.call_method0("main_thread")?.getattr("ident")?)
        };
        if self.is_main.get().is_none() {
            self.is_main.set(Python::try_attach(ask).and_then(Result::ok));
        }
        self.is_main.get() == Some(true)
    }

    /// Resumes `call` until it has ended, and runs the signal handlers whenever it suspends. A handler may finish it
    /// too.
    fn finish(&self, mut call: BlockingCall) -> PyResult<()> {
        let mut handled = Ok(());
        loop {
            let running = YielderGuard(self);
            if let CoroutineResult::Return(()) = call.resume(handled.is_err()) {
                self.spare_stack.set(Some(call.into_stack()));
                return handled;
            }
            drop(running);
            self.suspended.replace(Some(call));
            handled = handled.and_then(|()| Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(())));
            let Some(still_suspended) = self.suspended.take() else { return handled };
            call = still_suspended;
        }
    }

    fn finish_suspended(&self) -> PyResult<()> {
        self.suspended.take().map_or(Ok(()), |call| self.finish(call))
    }

    fn call<T>(&self, body: impl FnOnce() -> T) -> PyResult<T> {
        if !self.is_main() {
            return Ok(body());
        }
        self.finish_suspended()?;
        let stack = self.spare_stack.take().map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
        let stack = stack.map_err(|cause| {
            let message = format!("out of address space for the call's stack: {cause}; raise `ulimit -v`");
            Python::attach(|py| exception(py, &Error::new(ErrorKind::Backend, message)))
        })?;
        let outcome = Cell::new(None);
        // SAFETY: `finish` returns only when the coroutine has ended, or in a forked child, which never resumes it.
        self.finish(unsafe {
            Coroutine::with_stack_unchecked(stack, |yielder, _| {
                self.yielder.set(yielder);
                outcome.set(Some(body()));
            })
        })?;
        let lost = || invalid("a signal handler forked or panicked during the call");
        outcome.take().ok_or_else(|| Python::attach(|py| exception(py, &lost())))
    }
}

/// Lets Python's signal handlers run, and returns whether one has raised. The library calls this while it waits.
pub fn has_raised() -> bool {
    THREAD.with(|thread| {
        // SAFETY: the yielder is set only while its coroutine is running, and this code is then in that coroutine.
        unsafe { thread.yielder.get().as_ref() }.is_some_and(|yielder| {
            let has_raised = yielder.suspend(());
            thread.yielder.set(yielder);
            has_raised
        })
    })
}

/// Runs in a forked child. The thread that forked is the child's main thread, and a call that it had suspended belongs
/// to the parent.
#[pyfunction]
pub fn after_fork() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    THREAD.with(|thread| {
        thread.is_main.set(Some(true));
        mem::forget(thread.suspended.take());
    });
}

/// How many forks lie between the first process and this one. A child's count differs from its parent's.
pub fn forks() -> usize {
    FORKS.load(Ordering::Relaxed)
}

/// Makes a blocking call without the GIL. What a signal handler raises meanwhile takes the place of its result.
pub fn call<T: Send>(py: Python<'_>, body: impl FnOnce() -> T + Send) -> PyResult<T> {
    py.detach(|| THREAD.with(|thread| thread.call(body)))
}

/// Calls `wait_for` with a short limit until it gives a value, or a signal handler raises. This is for work that goes
/// on by itself on another thread.
pub fn wait<T: Send>(py: Python<'_>, mut wait_for: impl FnMut(Duration) -> Option<T> + Send) -> PyResult<T> {
    loop {
        if let Some(value) = call(py, || wait_for(CHECK_EVERY))? {
            return Ok(value);
        }
        py.check_signals()?;
    }
}
