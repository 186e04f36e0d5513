//! A send or receive that progresses in the background. As in PyTorch, its timeout starts only when it is waited for.

use std::pin::Pin;
use std::sync::{Mutex, PoisonError, RwLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use anyccl::{Request, Result, Worker};
use pyo3::prelude::*;

use crate::array::Array;
use crate::errors::{exception, seconds};
use crate::operation::{Message, Route};
use crate::signals;

/// The worker's request for a transfer, with a known peer or from any rank.
enum Pending {
    With(usize, Request<Array>),
    WithAny(Request<(Array, usize), Array>),
}

impl Pending {
    fn is_done(&self) -> bool {
        match self {
            Self::With(_, request) => request.is_done(),
            Self::WithAny(request) => request.is_done(),
        }
    }

    fn wait_timeout(&self, limit: Duration) -> bool {
        match self {
            Self::With(_, request) => request.wait_timeout(limit),
            Self::WithAny(request) => request.wait_timeout(limit),
        }
    }

    fn set_timeout(&self, timeout: Duration) {
        match self {
            Self::With(_, request) => request.set_timeout(timeout),
            Self::WithAny(request) => request.set_timeout(timeout),
        }
    }

    /// Takes the result, which is the peer's rank, if the transfer has ended.
    fn poll(&mut self) -> Poll<Result<usize>> {
        let context = &mut Context::from_waker(Waker::noop());
        match self {
            Self::With(peer, request) => Pin::new(request).poll(context).map_ok(|_| *peer),
            Self::WithAny(request) => Pin::new(request).poll(context).map_ok(|(_, peer)| peer),
        }
        .map_err(Into::into)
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
        let mut outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        if outcome.is_none()
            && let Poll::Ready(result) = self.pending.write().unwrap_or_else(PoisonError::into_inner).poll()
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
