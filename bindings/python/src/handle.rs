//! A communicator that Python's threads may all hold.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use anyccl::{AbortHandle, Communicator, DeviceMonitor, Error, ErrorKind, Operation, Result, SharedBuffer, Worker};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::errors::{ArgumentError, argument, exception, invalid, seconds, wait_seconds};
use crate::operation::{Batch, CallArguments, Collective, Message, operation_named, target};
use crate::posted::Posted;
use crate::shared::SharedMemory;
use crate::signals;

pub const CLOSED: &str = "the communicator is closed";
const BUSY: &str = "the communicator is in another call; expected one at a time, or a split for each thread";

/// What a handle's calls run on.
enum Engine {
    /// A communicator that makes only blocking calls, on the caller's thread.
    Blocking(Mutex<Box<dyn Communicator>>),
    /// A worker can also post transfers, but its blocking transfers then cross a thread.
    Posting(Worker),
}

impl Engine {
    fn with<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        match self {
            Self::Posting(worker) => worker.blocking(calls),
            Self::Blocking(communicator) => match communicator.try_lock() {
                Ok(mut communicator) => calls(&mut **communicator),
                Err(TryLockError::WouldBlock) => Err(invalid(BUSY)),
                // The core catches a backend's panic. One from elsewhere, such as a split, leaves the state unknown.
                Err(TryLockError::Poisoned(_)) => Err(Error::new(ErrorKind::Backend, "an earlier call has panicked")),
            },
        }
    }
}

#[pyclass(frozen, module = "anyccl._native")]
pub struct Handle {
    /// This is `None` once closed. Each call holds a clone of the `Arc`, so closing frees nothing that is in use.
    engine: Mutex<Option<Arc<Engine>>>,
    abort: AbortHandle,
    pub device: Option<usize>,
    monitor: Mutex<Option<DeviceMonitor>>,
    #[pyo3(get)]
    pub rank: usize,
    #[pyo3(get)]
    pub size: usize,
    #[pyo3(get)]
    backend: String,
    #[pyo3(get)]
    former_ranks: Vec<usize>,
    /// The setting, in seconds.
    #[pyo3(get)]
    timeout: f64,
}

impl Handle {
    pub fn new(communicator: Box<dyn Communicator>, device: Option<usize>, timeout: f64) -> Self {
        let group = communicator.group();
        Self {
            abort: communicator.abort_handle(),
            device,
            timeout,
            monitor: Mutex::new(group.device_monitor()),
            rank: group.rank(),
            size: group.size(),
            backend: group.backend().into(),
            former_ranks: (0..).map_while(|rank| group.former_rank(rank)).collect(),
            engine: Mutex::new(Some(Arc::new(Engine::Blocking(Mutex::new(communicator))))),
        }
    }

    /// The handle of a communicator that has been made from this one.
    fn child(&self, communicator: Box<dyn Communicator>) -> Self {
        Self::new(communicator, self.device, self.timeout)
    }

    fn with_worker<T: Send>(&self, py: Python<'_>, post: impl FnOnce(&Worker) -> Result<T> + Send) -> PyResult<T> {
        let posted = signals::call(py, || match &*self.engine()? {
            Engine::Posting(worker) => post(worker),
            Engine::Blocking(_) => Err(invalid("the communicator was not made for posting")),
        });
        posted?.map_err(|error| exception(py, &error))
    }

    fn lock_engine(&self) -> MutexGuard<'_, Option<Arc<Engine>>> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn monitor(&self) -> MutexGuard<'_, Option<DeviceMonitor>> {
        self.monitor.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn engine(&self) -> Result<Arc<Engine>> {
        self.lock_engine().clone().ok_or_else(|| invalid(CLOSED))
    }

    /// Runs `calls` on the communicator. They may block, so the caller must not hold the GIL.
    pub fn with_communicator<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        self.engine()?.with(calls)
    }

    fn block<T: Send>(
        &self,
        py: Python<'_>,
        calls: impl FnOnce(&mut dyn Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        signals::call(py, || self.with_communicator(calls))?.map_err(|error| exception(py, &error))
    }

    /// Makes a blocking call, or rejects it if its arguments could not be converted. The arguments are dropped only
    /// afterwards, when this thread has the GIL again.
    fn call<A: Send, T: Send>(
        &self,
        py: Python<'_>,
        (operation, arguments): (Operation, std::result::Result<A, ArgumentError>),
        run: impl FnOnce(&mut A, &mut dyn Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut arguments = arguments.map_err(|error| self.reject(py, operation, error))?;
        self.block(py, |communicator| run(&mut arguments, communicator))
    }

    #[inline]
    fn collective<'py>(
        &self,
        operation: Operation,
        [input, output, op, root, layouts, stream, timeout]: [&Bound<'py, PyAny>; 7],
        compression: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    ) -> std::result::Result<Collective, ArgumentError> {
        let (device, timeout) = (self.device, seconds(timeout)?);
        let collective =
            Collective::new(operation, CallArguments { input, output, op, root, layouts, device, stream, timeout })?;
        match compression {
            Some((name, residual)) => collective.with_compression(&name, &residual),
            None => Ok(collective),
        }
    }

    /// Has the communicator refuse a call, so that a collective uses up its sequence number. Returns what to raise.
    fn reject(&self, py: Python<'_>, operation: Operation, error: ArgumentError) -> PyErr {
        let refused = self.block(py, |communicator| Ok(communicator.refuse(operation, error.reason())));
        match error {
            ArgumentError::Raised(raised) => raised,
            ArgumentError::Invalid(_) => refused.map_or_else(|raised| raised, |error| exception(py, &error)),
        }
    }
}

#[pymethods]
impl Handle {
    #[expect(clippy::too_many_arguments, reason = "positional arguments are the fastest way in from Python")]
    #[pyo3(signature = (operation, input, output, op, root, layouts, stream, timeout, compression = None))]
    fn run<'py>(
        &self,
        operation: &str,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        op: &Bound<'py, PyAny>,
        root: &Bound<'py, PyAny>,
        layouts: &Bound<'py, PyAny>,
        stream: &Bound<'py, PyAny>,
        timeout: &Bound<'py, PyAny>,
        compression: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    ) -> PyResult<()> {
        let (py, operation) = (input.py(), operation_named(input.py(), operation)?);
        let collective = self.collective(operation, [input, output, op, root, layouts, stream, timeout], compression);
        self.call(py, (operation, collective), Collective::run)
    }

    /// As `run`, in the background.
    #[expect(clippy::too_many_arguments, reason = "they are those of `run`")]
    #[pyo3(signature = (operation, input, output, op, root, layouts, stream, timeout, compression = None))]
    fn submit<'py>(
        &self,
        operation: &str,
        input: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        op: &Bound<'py, PyAny>,
        root: &Bound<'py, PyAny>,
        layouts: &Bound<'py, PyAny>,
        stream: &Bound<'py, PyAny>,
        timeout: &Bound<'py, PyAny>,
        compression: Option<(Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    ) -> PyResult<Posted> {
        let (py, operation) = (input.py(), operation_named(input.py(), operation)?);
        let collective = self.collective(operation, [input, output, op, root, layouts, stream, timeout], compression);
        match collective.and_then(|mut collective| collective.check(self.rank, self.size).map(|()| collective)) {
            Ok(collective) => self.with_worker(py, |worker| Posted::collective(worker, collective)),
            Err(error) => {
                // The call uses up its sequence number in its turn.
                let reason = error.reason().to_owned();
                let refuse = move |communicator: &mut dyn Communicator, (): &mut ()| {
                    Err(communicator.refuse(operation, &reason))
                };
                self.with_worker(py, |worker| Ok(worker.submit((), refuse))).and(Err(error.into_exception(py)))
            }
        }
    }

    /// Puts the communicator in a worker, if it is not in one yet.
    fn start_posting(&self, py: Python<'_>) -> PyResult<()> {
        let mut slot = self.lock_engine();
        let outcome = match slot.take().map(Arc::try_unwrap) {
            Some(Ok(Engine::Blocking(communicator))) => {
                let worker = Worker::new(communicator.into_inner().unwrap_or_else(PoisonError::into_inner));
                worker.map(|worker| *slot = Some(Arc::new(Engine::Posting(worker))))
            }
            Some(other) => match **slot.insert(other.map_or_else(|shared| shared, Arc::new)) {
                Engine::Posting(_) => Ok(()),
                Engine::Blocking(_) => Err(invalid(BUSY)),
            },
            None => Err(invalid(CLOSED)),
        };
        drop(slot);
        outcome.map_err(|error| exception(py, &error))
    }

    fn batch(
        &self,
        transfers: &Bound<'_, PyAny>,
        stream: &Bound<'_, PyAny>,
        timeout: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<Option<usize>>> {
        let batch = Batch::new(transfers, (self.device, stream), timeout, false);
        self.call(transfers.py(), (Operation::Batch, batch), Batch::run)
    }

    fn recv_up_to(
        &self,
        transfers: &Bound<'_, PyAny>,
        stream: &Bound<'_, PyAny>,
        timeout: &Bound<'_, PyAny>,
    ) -> PyResult<(Option<usize>, usize)> {
        let batch = Batch::new(transfers, (self.device, stream), timeout, true);
        self.call(transfers.py(), (Operation::Batch, batch), Batch::run_up_to)
    }

    /// `timeout` is only checked here, since it counts from when the transfer is waited for.
    fn post(
        &self,
        transfer: &Bound<'_, PyAny>,
        stream: &Bound<'_, PyAny>,
        timeout: &Bound<'_, PyAny>,
    ) -> PyResult<Posted> {
        let message = seconds(timeout).and_then(|_| Message::new(transfer, target(self.device, stream, true)?));
        let message = message.map_err(|error| error.into_exception(transfer.py()))?;
        self.with_worker(transfer.py(), |worker| Posted::new(worker, message))
    }

    fn split(&self, color: &Bound<'_, PyAny>, key: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let arguments = argument("the color", color).and_then(|color| Ok((color, argument("the key", key)?)));
        self.call(color.py(), (Operation::Split, arguments), |&mut (color, key), communicator| {
            Ok(communicator.split(color, key)?.map(|made| self.child(made)))
        })
    }

    fn shrink(&self, py: Python<'_>, exclude: &Bound<'_, PyAny>) -> PyResult<Self> {
        let exclude: Vec<usize> = argument("exclude", exclude).map_err(|error| error.into_exception(py))?;
        self.block(py, |communicator| communicator.shrink(&exclude).map(|made| self.child(made)))
    }

    fn grow(&self, wait: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        self.call(wait.py(), (Operation::Grow, wait_seconds(wait)), |&mut wait, communicator| {
            Ok(communicator.grow(wait)?.map(|made| self.child(made)))
        })
    }

    fn write_trace(&self, py: Python<'_>) -> PyResult<PathBuf> {
        self.block(py, |communicator| communicator.group().write_trace())
    }

    fn address_of(&self, py: Python<'_>, rank: usize) -> PyResult<Option<String>> {
        self.block(py, |communicator| Ok(communicator.group().address_of(rank).map(|address| address.to_string())))
    }

    fn allocate<'py>(&self, bytes: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyMemoryView>> {
        let arguments = (Operation::SharedBuffer, argument("the size", bytes));
        let buffer =
            self.call(bytes.py(), arguments, |&mut bytes, communicator| SharedBuffer::new(communicator, bytes))?;
        PyMemoryView::from(Bound::new(bytes.py(), SharedMemory::from(buffer))?.as_any())
    }

    pub fn abort(&self) {
        self.abort.abort();
    }

    /// Closes the communicator without holding the GIL, since the threads that it waits for may be releasing arrays.
    pub fn close(&self, py: Python<'_>) {
        let engine = self.lock_engine().take();
        py.detach(|| drop(engine));
        // A monitor that has seen a failure is kept, so that it still reports it.
        self.monitor().take_if(|monitor| monitor.check().is_ok());
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
