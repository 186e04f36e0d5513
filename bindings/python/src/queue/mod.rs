//! The queue of a torch process group's collectives, as Python sees it.
//!
//! [`CallQueue`] checks each call, and either runs it at once or hands the [`Scheduler`] a [`WorkItem`]. [`Queued`] is
//! Python's handle to such an item. [`DirectAllReduce`] is a fast path that skips the planning in Python.

mod devices;
mod direct;
mod scheduler;
mod work_item;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyccl::{BufMut, Call, Error, Operation, ReduceOp};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyList;

pub use self::devices::check_devices;
pub use self::direct::DirectAllReduce;
use self::scheduler::Scheduler;
use self::work_item::{Failure, Task, WorkItem, run_all};
use crate::errors::{ArgumentError, argument, exception, invalid, seconds};
use crate::handle::Handle;
use crate::operation::{Batch, CallArguments, Collective, operation_named};
use crate::signals;

/// The most collectives that wait in one queue.
const MAX_QUEUED: usize = 65_536;

type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "anyccl._native")]
pub struct CallQueue {
    scheduler: Arc<Scheduler>,
    /// A Python function that adds to an exception what only torch knows, such as global ranks.
    explain: Py<PyAny>,
    /// The default timeout in seconds, as the bits of an `f64`.
    timeout: AtomicU64,
    /// The number of calls made through `all_reduce`, which the Python code does not see and so cannot count.
    direct_calls: AtomicU64,
}

fn deadline(py: Python<'_>, limit: &Object<'_>) -> PyResult<Option<Instant>> {
    let limit = seconds(limit).map_err(|error| error.into_exception(py))?;
    Ok(limit.and_then(|limit| Instant::now().checked_add(limit)))
}

impl CallQueue {
    fn default_timeout(&self) -> Duration {
        Duration::try_from_secs_f64(self.get_timeout()).unwrap_or(Duration::MAX)
    }

    fn exception(&self, py: Python<'_>, error: &Error) -> PyErr {
        let made = exception(py, error);
        self.explain.call1(py, (made.value(py),)).err().unwrap_or(made)
    }

    fn block<T: Send>(&self, py: Python<'_>, body: impl FnOnce() -> anyccl::Result<T> + Send) -> PyResult<T> {
        signals::call(py, body)?.map_err(|error| self.exception(py, &error))
    }

    fn push(&self, py: Python<'_>, operation: Operation, task: Task) -> PyResult<Arc<WorkItem>> {
        let item = Arc::new(WorkItem::new(operation, task));
        self.block(py, || self.scheduler.push(Arc::clone(&item), MAX_QUEUED)).map(|()| item)
    }

    /// Queues a refusal, so that the call uses up its sequence number in its turn. Returns what to raise.
    fn reject(&self, py: Python<'_>, operation: Operation, error: ArgumentError) -> PyErr {
        match (self.push(py, operation, Task::Refusal(error.reason().into())), error) {
            (_, ArgumentError::Raised(raised)) | (Err(raised), _) => raised,
            (_, ArgumentError::Invalid(reason)) => exception(py, &invalid(format!("{operation}: {reason}"))),
        }
    }

    /// Rejects the call if any group has failed on a GPU. That group's results may be garbage, which the call would
    /// spread.
    fn check_devices(&self, py: Python<'_>, operation: Operation) -> PyResult<()> {
        check_devices(py).map_err(|raised| self.reject(py, operation, ArgumentError::Raised(raised)))
    }

    /// Checks all the calls first, so that wrong arguments are refused where they were given and change nothing.
    fn prepare(
        &self,
        calls: &Bound<'_, PyList>,
        stream: &Object<'_>,
        timeout: &Object<'_>,
    ) -> PyResult<(Operation, Vec<Collective>)> {
        let (py, handle) = (calls.py(), self.scheduler.handle.get());
        let (mut operation, mut prepared) = (Operation::Barrier, Vec::with_capacity(calls.len()));
        for call in calls {
            let (name, input, output, op, root, layouts, factor, (compress, residual)): (
                PyBackedStr,
                _,
                _,
                _,
                _,
                _,
                _,
                (_, _),
            ) = call.extract()?;
            operation = operation_named(py, &name)?;
            if operation != Operation::Synchronize {
                self.check_devices(py, operation)?;
            }
            let checked = seconds(timeout).and_then(|own| {
                let [input, output, op, root, layouts]: [&Object<'_>; 5] = [&input, &output, &op, &root, &layouts];
                let (device, timeout) = (handle.device, Some(own.unwrap_or_else(|| self.default_timeout())));
                let given = CallArguments { input, output, op, root, layouts, device, stream, timeout };
                let collective = Collective::new(operation, given)?.with_factor(&factor, device, stream)?;
                let mut collective = collective.with_compression(&compress, &residual)?;
                collective.check(handle.rank, handle.size).map(|()| collective)
            });
            prepared.push(checked.map_err(|error| self.reject(py, operation, error))?);
        }
        Ok((operation, prepared))
    }

    pub fn all_reduce(&self, py: Python<'_>, buffer: BufMut<'_>, op: ReduceOp) -> PyResult<()> {
        self.direct_calls.fetch_add(1, Relaxed);
        self.check_devices(py, Operation::AllReduce)?;
        let call = Call::all_reduce(buffer.into(), op).timeout(self.default_timeout());
        self.block(py, || self.scheduler.run_now(|communicator| communicator.run(call)))
    }
}

#[pymethods]
impl CallQueue {
    #[new]
    fn new(handle: Py<Handle>, timeout: f64, explain: Py<PyAny>) -> Self {
        let (scheduler, timeout) = (Arc::new(Scheduler::new(handle)), AtomicU64::new(timeout.to_bits()));
        Self { scheduler, explain, timeout, direct_calls: AtomicU64::new(0) }
    }

    #[getter]
    fn handle(&self) -> &Py<Handle> {
        &self.scheduler.handle
    }

    #[getter]
    fn get_timeout(&self) -> f64 {
        f64::from_bits(self.timeout.load(Relaxed))
    }

    #[setter]
    fn set_timeout(&self, seconds: f64) {
        self.timeout.store(seconds.to_bits(), Relaxed);
    }

    #[getter]
    fn direct_calls(&self) -> u64 {
        self.direct_calls.load(Relaxed)
    }

    /// Makes the calls on this thread, after all that are queued.
    fn run(&self, calls: &Bound<'_, PyList>, stream: &Object<'_>, timeout: &Object<'_>) -> PyResult<()> {
        let (_, mut prepared) = self.prepare(calls, stream, timeout)?;
        self.block(calls.py(), || self.scheduler.run_now(|communicator| run_all(&mut prepared, communicator)))
    }

    /// Queues the calls as one item. `before` and `after` are Python functions to run around them.
    fn submit(
        slf: &Bound<'_, Self>,
        before: Option<Py<PyAny>>,
        calls: &Bound<'_, PyList>,
        after: Option<Py<PyAny>>,
        timeout: &Object<'_>,
    ) -> PyResult<Queued> {
        let (py, queue) = (slf.py(), slf.get());
        let (operation, calls) = queue.prepare(calls, &py.None().into_bound(py), timeout)?;
        Ok(Queued {
            item: queue.push(py, operation, Task::Calls { before, calls, after })?,
            queue: slf.clone().unbind(),
        })
    }

    /// As `run`, for sends and receives.
    fn batch(&self, transfers: &Object<'_>, stream: &Object<'_>) -> PyResult<()> {
        let (py, device) = (transfers.py(), self.scheduler.handle.get().device);
        let timeout = self.get_timeout().into_pyobject(py)?.into_any();
        let mut batch =
            Batch::new(transfers, (device, stream), &timeout, false).map_err(|error| error.into_exception(py))?;
        self.block(py, || self.scheduler.run_now(|communicator| batch.run(communicator).map(drop)))
    }

    /// Makes a failure on the GPU fail the calls of every group, and with `ends_process` end the process. Returns
    /// false, and does nothing, on a backend whose calls raise their failures themselves. `global_ranks` is empty for
    /// the default group.
    fn watch_device(slf: &Bound<'_, Self>, ends_process: bool, global_ranks: Vec<usize>) -> bool {
        let handle = slf.get().scheduler.handle.get();
        let (Some(monitor), rank) = (handle.monitor().clone(), handle.rank) else { return false };
        devices::watch(slf, &monitor);
        if ends_process {
            monitor.on_failure(move |error| devices::end_process(error, rank, &global_ranks));
        }
        true
    }

    /// A number that stands for the device calls made so far, to give to `has_finished`.
    fn mark(&self, py: Python<'_>) -> PyResult<u64> {
        let monitor = self.scheduler.handle.get().monitor().clone();
        monitor.map_or(Ok(0), |monitor| monitor.mark()).map_err(|error| self.exception(py, &error))
    }

    /// Whether the device calls up to `mark` have finished. Raises if they have failed.
    fn has_finished(&self, py: Python<'_>, mark: u64) -> PyResult<bool> {
        let monitor = self.scheduler.handle.get().monitor().clone();
        monitor.map_or(Ok(true), |monitor| monitor.has_finished(mark)).map_err(|error| self.exception(py, &error))
    }

    /// Refuses a call whose arguments the Python code has found wrong. Returns the exception to raise.
    fn refuse(&self, operation: &str, reason: &Object<'_>) -> PyResult<PyErr> {
        let (py, reason) =
            (reason.py(), argument("the reason", reason).map_or_else(|error| error, ArgumentError::Invalid));
        Ok(self.reject(py, operation_named(py, operation)?, reason))
    }

    /// Waits until an item ends while nobody is waiting for it, and returns its callback. Returns `None` once the queue
    /// is closed.
    fn next_ended(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        py.detach(|| self.scheduler.next_ended())
    }

    /// Lets the queued calls finish. After `limit` seconds, if that is given, it aborts the communicator.
    fn drain(&self, limit: &Object<'_>) -> PyResult<()> {
        let deadline = deadline(limit.py(), limit)?;
        self.block(limit.py(), || self.scheduler.check_process().map(|()| self.scheduler.drain(deadline)))
    }

    /// Closes the queue and its communicator.
    fn close(&self, py: Python<'_>) {
        devices::forget(py, self);
        self.scheduler.close();
        self.scheduler.handle.get().close(py);
    }
}

/// A collective in a [`CallQueue`].
#[pyclass(frozen, module = "anyccl._native")]
pub struct Queued {
    item: Arc<WorkItem>,
    queue: Py<CallQueue>,
}

#[pymethods]
impl Queued {
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        // A signal handler that polls would otherwise never let the call that it interrupted go on.
        Ok(self.item.has_ended() || signals::call(py, || self.item.has_ended())?)
    }

    /// Returns whether the item has ended within `limit` seconds. If so, the caller has to do the callback's work.
    fn wait(&self, limit: &Object<'_>) -> PyResult<bool> {
        let (py, queue, deadline) = (limit.py(), self.queue.get(), deadline(limit.py(), limit)?);
        let wait = || queue.scheduler.check_process().map(|()| queue.scheduler.wait_for(&self.item, deadline));
        let (has_ended, callback) = self.item.waited_for(|| Ok(self.item.has_ended() || queue.block(py, wait)?));
        if let (Some(callback), false) = (callback, matches!(has_ended, Ok(true))) {
            queue.scheduler.schedule_callback(callback);
        }
        has_ended
    }

    /// The exception that the item has ended with, if any.
    fn error(&self, py: Python<'_>) -> Option<PyErr> {
        self.item.outcome.get()?.as_ref().err().map(|failure| match failure {
            Failure::Library(error) => self.queue.get().exception(py, error),
            Failure::Python(raised) => raised.clone_ref(py),
        })
    }

    /// Has `CallQueue.next_ended` return `callback` when the item ends, unless a thread is in `wait` by then.
    fn watch(&self, callback: Py<PyAny>) {
        if let Some(callback) = self.item.watch(callback) {
            self.queue.get().scheduler.schedule_callback(callback);
        }
    }
}
