//! One of torch's collectives, between being queued and being waited for.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyccl::{Communicator, Error, ErrorKind, Operation, catch_panic};
use pyo3::prelude::*;

use crate::handle::Handle;
use crate::operation::Collective;

/// Why an item failed: in the library's call, or in one of its steps in Python.
pub enum Failure {
    Library(Error),
    Python(PyErr),
}

/// What an item does when its turn comes.
pub enum Task {
    /// The steps in Python copy tensors into and out of the buffers that the calls use.
    Calls { before: Option<Py<PyAny>>, calls: Vec<Collective>, after: Option<Py<PyAny>> },
    /// Uses up the sequence number of a call whose arguments were wrong.
    Refusal(String),
}

/// Who has to learn that an item has ended.
#[derive(Default)]
struct Observers {
    /// The number of threads that are waiting for the item, and so will learn of its end by themselves.
    waiters: usize,
    /// The Python function to call if the item ends while no thread is waiting.
    callback: Option<Py<PyAny>>,
}

pub struct WorkItem {
    operation: Operation,
    pub needs_python: bool,
    task: Mutex<Option<Task>>,
    pub outcome: OnceLock<Result<(), Failure>>,
    observers: Mutex<Observers>,
}

pub fn run_all(calls: &mut [Collective], communicator: &mut dyn Communicator) -> anyccl::Result<()> {
    match calls {
        [call] => call.run(communicator),
        // The collectives were checked when they were prepared, so `flat_map` drops none.
        _ => {
            communicator.run_together(calls.iter_mut().flat_map(Collective::call).collect())?;
            calls.iter_mut().for_each(Collective::finish);
            Ok(())
        }
    }
}

fn call_python(step: Option<Py<PyAny>>) -> Result<(), Failure> {
    let Some(step) = step else { return Ok(()) };
    let called = Python::try_attach(|py| step.into_bound(py).call0().map(drop).map_err(Failure::Python));
    called.unwrap_or_else(|| Err(Failure::Library(Error::new(ErrorKind::Aborted, "Python is shutting down"))))
}

impl WorkItem {
    pub fn new(operation: Operation, task: Task) -> Self {
        let needs_python = matches!(&task, Task::Calls { before, after, .. } if before.is_some() || after.is_some());
        Self {
            operation,
            needs_python,
            task: Mutex::new(Some(task)),
            outcome: OnceLock::new(),
            observers: Mutex::default(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn observers(&self) -> MutexGuard<'_, Observers> {
        self.observers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn execute(&self, task: Task, handle: &Handle) -> Result<(), Failure> {
        let refuse = |reason| handle.with_communicator(|communicator| Err(communicator.refuse(self.operation, reason)));
        match task {
            Task::Refusal(reason) => refuse(&reason).map_err(Failure::Library),
            Task::Calls { before, mut calls, after } => {
                call_python(before).inspect_err(|_| drop(refuse("its input could not be copied")))?;
                handle.with_communicator(|communicator| run_all(&mut calls, communicator)).map_err(Failure::Library)?;
                call_python(after)
            }
        }
    }

    /// Runs the task and records its outcome. Returns the callback, if that is now due.
    pub fn run(&self, handle: &Handle) -> Option<Py<PyAny>> {
        let task = self.task.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        // The core catches only a backend's panic. After any other, an item with no outcome would be waited for for
        // ever.
        let outcome = catch_panic(|| self.execute(task, handle)).unwrap_or_else(|error| {
            handle.abort();
            Err(Failure::Library(error))
        });
        self.outcome.get_or_init(|| outcome);
        self.due_callback(self.observers())
    }

    fn due_callback(&self, mut observers: MutexGuard<'_, Observers>) -> Option<Py<PyAny>> {
        let is_due = self.has_ended() && observers.waiters == 0;
        observers.callback.take_if(|_| is_due)
    }

    /// Sets the callback, or returns it at once if the item has ended already.
    pub fn watch(&self, callback: Py<PyAny>) -> Option<Py<PyAny>> {
        let mut observers = self.observers();
        observers.callback = Some(callback);
        self.due_callback(observers)
    }

    /// Runs `wait`. If the item ends meanwhile, its callback is returned to this caller instead of to the runner.
    pub fn waited_for<T>(&self, wait: impl FnOnce() -> T) -> (T, Option<Py<PyAny>>) {
        self.observers().waiters += 1;
        let waited = wait();
        let mut observers = self.observers();
        observers.waiters -= 1;
        (waited, self.due_callback(observers))
    }
}
