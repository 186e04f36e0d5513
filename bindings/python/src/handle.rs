//! A communicator that Python's threads may all hold.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use anyccl::{AbortHandle, Communicator, DeviceMonitor, Error, ErrorKind, Operation, Result, SharedBuffer, Worker};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::errors::{ArgumentError, argument, exception, invalid, seconds};
use crate::operation::{Batch, CallArguments, Collective, Message, operation_named};
use crate::posted::Posted;
use crate::shared::SharedMemory;
use crate::signals;

pub const CLOSED: &str = "the communicator is closed";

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
                Err(TryLockError::WouldBlock) => Err(invalid(
                    "the communicator is in another call; expected one at a time, or a split for each thread",
                )),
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
}

impl Handle {
    /// With `posts`, the communicator is put in a [`Worker`], so that it can post transfers.
    pub fn new(communicator: Box<dyn Communicator>, device: Option<usize>, posts: bool) -> Result<Self> {
        let group = communicator.group();
        Ok(Self {
            abort: communicator.abort_handle(),
            device,
            monitor: Mutex::new(group.device_monitor()),
            rank: group.rank(),
            size: group.size(),
            backend: group.backend().into(),
            former_ranks: (0..).map_while(|rank| group.former_rank(rank)).collect(),
            engine: Mutex::new(Some(Arc::new(match posts {
                true => Engine::Posting(Worker::new(communicator)?),
                false => Engine::Blocking(Mutex::new(communicator)),
            }))),
        })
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
        let (py, device) = (input.py(), self.device);
        let operation = operation_named(py, operation)?;
        let given = |timeout| CallArguments { input, output, op, root, layouts, device, stream, timeout };
        let mut collective = seconds(timeout).and_then(|timeout| Collective::new(operation, given(timeout)));
        if let Some((name, residual)) = compression {
            collective = collective.and_then(|collective| collective.with_compression(&name, &residual));
        }
        self.call(py, (operation, collective), Collective::run)
    }

    fn batch(
        &self,
        transfers: &Bound<'_, PyAny>,
        stream: &Bound<'_, PyAny>,
        timeout: &Bound<'_, PyAny>,
    ) -> PyResult<Vec<Option<usize>>> {
        self.call(transfers.py(), (Operation::Batch, Batch::new(transfers, (self.device, stream), timeout)), Batch::run)
    }

    fn post(&self, py: Python<'_>, transfer: &Bound<'_, PyAny>) -> PyResult<Posted> {
        let message = Message::new(transfer, Default::default()).map_err(|error| error.into_exception(py))?;
        let posted = signals::call(py, || match &*self.engine()? {
            Engine::Posting(worker) => Posted::new(worker, message),
            Engine::Blocking(_) => Err(invalid("the communicator was not made for posting")),
        });
        posted?.map_err(|error| exception(py, &error))
    }

    fn split(&self, color: &Bound<'_, PyAny>, key: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let arguments = argument("the color", color).and_then(|color| Ok((color, argument("the key", key)?)));
        self.call(color.py(), (Operation::Split, arguments), |&mut (color, key), communicator| {
            communicator.split(color, key)?.map(|made| Self::new(made, self.device, false)).transpose()
        })
    }

    fn shrink(&self, py: Python<'_>, exclude: &Bound<'_, PyAny>) -> PyResult<Self> {
        let exclude: Vec<usize> = argument("exclude", exclude).map_err(|error| error.into_exception(py))?;
        self.block(py, |communicator| Self::new(communicator.shrink(&exclude)?, self.device, false))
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
