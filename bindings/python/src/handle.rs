//! A communicator that Python's threads may all hold.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

use anyccl::{AbortHandle, Communicator, DeviceMonitor, Error, ErrorKind, Operation, Result, SharedBuffer, Worker};
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::errors::{Unfit, argument, exception, invalid, seconds};
use crate::operation::{Arguments, Batch, Collective, Message, operation_named};
use crate::posted::Posted;
use crate::shared::SharedMemory;
use crate::signals;

pub const CLOSED: &str = "the communicator is closed";

enum Engine {
    Direct(Mutex<Box<dyn Communicator>>),
    /// Can also post transfers, but its blocking ones then cross a thread.
    Posting(Worker),
}

impl Engine {
    fn with<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        match self {
            Self::Posting(worker) => worker.blocking(calls),
            Self::Direct(communicator) => match communicator.try_lock() {
                Ok(mut communicator) => calls(&mut **communicator),
                Err(TryLockError::WouldBlock) => Err(invalid(
                    "the communicator is in another call; expected one at a time, or a split for each thread",
                )),
                Err(TryLockError::Poisoned(_)) => Err(Error::new(ErrorKind::Backend, "an earlier call has panicked")),
            },
        }
    }
}

#[pyclass(frozen, module = "anyccl._native")]
pub struct Handle {
    /// A call holds a share, so closing frees nothing that is in use.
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
                false => Engine::Direct(Mutex::new(communicator)),
            }))),
        })
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<Engine>>> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn monitor(&self) -> MutexGuard<'_, Option<DeviceMonitor>> {
        self.monitor.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn engine(&self) -> Result<Arc<Engine>> {
        self.slot().clone().ok_or_else(|| invalid(CLOSED))
    }

    /// Blocks, so the caller must not hold the GIL.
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

    /// The arguments outlive the call, so that they are released with the GIL at hand.
    fn call<A: Send, T: Send>(
        &self,
        py: Python<'_>,
        (operation, arguments): (Operation, std::result::Result<A, Unfit>),
        run: impl FnOnce(&mut A, &mut dyn Communicator) -> Result<T> + Send,
    ) -> PyResult<T> {
        let mut arguments = arguments.map_err(|unfit| self.turn_down(py, operation, unfit))?;
        self.block(py, |communicator| run(&mut arguments, communicator))
    }

    fn turn_down(&self, py: Python<'_>, operation: Operation, unfit: Unfit) -> PyErr {
        let refused = self.block(py, |communicator| Ok(communicator.refuse(operation, unfit.reason())));
        match unfit {
            Unfit::Raised(raised) => raised,
            Unfit::Because(_) => refused.map_or_else(|raised| raised, |error| exception(py, &error)),
        }
    }
}

#[pymethods]
impl Handle {
    #[expect(clippy::too_many_arguments, reason = "positional arguments are the fastest way in from Python")]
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
    ) -> PyResult<()> {
        let (py, device) = (input.py(), self.device);
        let operation = operation_named(py, operation)?;
        let given = |timeout| Arguments { input, output, op, root, layouts, device, stream, timeout };
        let collective = seconds(timeout).and_then(|timeout| Collective::new(operation, given(timeout)));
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
        let message = Message::new(transfer, Default::default()).map_err(|unfit| unfit.into_exception(py))?;
        let posted = signals::call(py, || match &*self.engine()? {
            Engine::Posting(worker) => Posted::new(worker, message),
            Engine::Direct(_) => Err(invalid("the communicator was not made for posting")),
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
        let exclude: Vec<usize> = argument("exclude", exclude).map_err(|unfit| unfit.into_exception(py))?;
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

    /// Without the GIL, since the threads that it waits for may be releasing arrays.
    pub fn close(&self, py: Python<'_>) {
        let engine = self.slot().take();
        py.detach(|| drop(engine));
        // One that has failed goes on saying so.
        self.monitor().take_if(|monitor| monitor.check().is_ok());
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
