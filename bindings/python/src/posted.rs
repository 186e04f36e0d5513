//! A call that progresses in the background. As in PyTorch, a transfer's timeout starts only when it is waited for.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anyccl::{Request, Result, Worker};
use pyo3::prelude::*;

use crate::array::Array;
use crate::errors::{exception, seconds};
use crate::operation::{Collective, Message, Route};
use crate::signals;

/// The worker's request for a transfer with a known peer, for a receive from any rank, or for a collective.
enum Pending {
    With(usize, Request<Array>),
    WithAny(Request<(Array, usize), Array>),
    Collective(Request<Collective>),
}

/// Evaluates `$body` for whichever type of request a [`Pending`] has.
macro_rules! with_request {
    ($pending:expr, $request:ident => $body:expr) => {
        match $pending {
            Pending::With(_, $request) => $body,
            Pending::WithAny($request) => $body,
            Pending::Collective($request) => $body,
        }
    };
}

impl Pending {
    fn is_done(&self) -> bool {
        with_request!(self, request => request.is_done())
    }

    fn wait_timeout(&self, limit: Duration) -> bool {
        with_request!(self, request => request.wait_timeout(limit))
    }

    fn set_timeout(&self, timeout: Duration) {
        with_request!(self, request => request.set_timeout(timeout));
    }

    /// Takes the result, which for a transfer is the peer's rank, if the call has ended.
    fn poll(&mut self, waker: &Waker) -> Poll<Result<usize>> {
        let (context, finish) =
            (&mut Context::from_waker(waker), |(mut array, peer): (Array, _)| (array.finish(), peer).1);
        match self {
            Self::With(peer, request) => {
                Pin::new(request).poll(context).map_ok(|array| finish((array, *peer))).map_err(Into::into)
            }
            Self::WithAny(request) => Pin::new(request).poll(context).map_ok(finish).map_err(Into::into),
            Self::Collective(request) => Pin::new(request).poll(context).map_ok(|_| 0).map_err(Into::into),
        }
    }
}

/// Calls a Python function when it is woken.
struct Callback(Py<PyAny>);

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        Python::try_attach(|py| self.0.call0(py).map_err(|raised| raised.write_unraisable(py, None)));
    }
}

#[pyclass(frozen, module = "anyccl._native")]
pub struct Posted {
    pending: RwLock<Pending>,
    /// The result is kept here, since a request gives it only once and any number of threads may ask.
    outcome: Mutex<Option<Result<usize>>>,
}

impl Posted {
    /// Posts the transfer, and fails if it is refused at once.
    pub fn new(worker: &Worker, Message { array, route, tag }: Message) -> Result<Self> {
        let pending = match route {
            Route::To(peer) => Pending::With(peer, worker.send(array, peer, tag)),
            Route::From(peer) => Pending::With(peer, worker.recv(array, peer, tag)),
            Route::FromAny => Pending::WithAny(worker.recv_any(array, tag)),
        };
        pending.set_timeout(Duration::MAX);
        Self::start(pending)
    }

    /// Queues the collective, and fails if it is refused at once.
    pub fn collective(worker: &Worker, collective: Collective) -> Result<Self> {
        Self::start(Pending::Collective(
            worker.submit(collective, |communicator, collective| collective.run(communicator)),
        ))
    }

    fn start(pending: Pending) -> Result<Self> {
        let posted = Self { pending: RwLock::new(pending), outcome: Mutex::new(None) };
        posted.outcome().transpose().map(|_| posted)
    }

    fn with_pending<T>(&self, look: impl FnOnce(&Pending) -> T) -> T {
        look(&self.pending.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// The result, if there is one yet. Asking does not count as waiting, so a receive that has only been asked is not
    /// cancelled when it is dropped.
    fn outcome(&self) -> Option<Result<usize>> {
        self.with_pending(Pending::is_done).then_some(())?;
        self.poll(Waker::noop())
    }

    fn poll(&self, waker: &Waker) -> Option<Result<usize>> {
        let mut outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        if outcome.is_none()
            && let Poll::Ready(result) = self.pending.write().unwrap_or_else(PoisonError::into_inner).poll(waker)
        {
            *outcome = Some(result);
        }
        outcome.clone()
    }
}

#[pymethods]
impl Posted {
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        signals::call(py, || self.outcome().is_some())
    }

    fn cancel(&self, py: Python<'_>) {
        py.detach(|| self.with_pending(|pending| with_request!(pending, request => request.cancel())));
    }

    /// Starts the timeout, and calls `callback` once the call has ended, on any thread. It replaces an earlier one.
    fn call_when_done(&self, py: Python<'_>, callback: Py<PyAny>, timeout: &Bound<'_, PyAny>) -> PyResult<()> {
        let (timeout, waker) =
            (seconds(timeout).map_err(|error| error.into_exception(py))?, Waker::from(Arc::new(Callback(callback))));
        py.detach(|| {
            timeout.inspect(|&timeout| self.with_pending(|pending| pending.set_timeout(timeout)));
            self.poll(&waker).inspect(|_| waker.wake());
        });
        Ok(())
    }

    /// Waits for the transfer and returns the peer. If a signal handler raises, the timeout is lifted again, and
    /// dropping a receive then cancels it.
    fn wait(&self, py: Python<'_>, timeout: &Bound<'_, PyAny>) -> PyResult<usize> {
        let mut timeout = seconds(timeout).map_err(|error| error.into_exception(py))?;
        let outcome = signals::wait(py, |limit| {
            timeout.take().inspect(|&timeout| self.with_pending(|pending| pending.set_timeout(timeout)));
            self.with_pending(|pending| pending.wait_timeout(limit)).then(|| self.outcome()).flatten()
        });
        let stop_clock = |_: &PyErr| self.with_pending(|pending| pending.set_timeout(Duration::MAX));
        outcome.inspect_err(stop_clock)?.map_err(|error| exception(py, &error))
    }
}
