//! One of torch's collectives, between being queued and being waited for.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyccl::{Communicator, Error, Operation, catch_panic};
use pyo3::prelude::*;

use crate::handle::Handle;
use crate::operation::Collective;

pub enum Failure {
    Library(Error),
    Python(PyErr),
}

pub enum Task {
    /// The steps in Python copy tensors into and out of the buffers that the calls use.
    Calls { before: Option<Py<PyAny>>, calls: Vec<Collective>, after: Option<Py<PyAny>> },
    /// Uses up the sequence number of a call whose arguments were wrong.
    Refusal(String),
}

#[derive(Default)]
struct Audience {
    /// Threads that are waiting for the job, and so will learn of its end by themselves.
    waiters: usize,
    watcher: Option<Py<PyAny>>,
}

pub struct Job {
    operation: Operation,
    pub needs_python: bool,
    task: Mutex<Option<Task>>,
    pub outcome: OnceLock<Result<(), Failure>>,
    audience: Mutex<Audience>,
}

pub fn run_all(calls: &mut [Collective], communicator: &mut dyn Communicator) -> anyccl::Result<()> {
    match calls {
        [call] => call.run(communicator),
        // They have been checked, so each makes a call.
        _ => communicator.run_together(calls.iter_mut().flat_map(Collective::call).collect()),
    }
}

fn call_python(step: Option<Py<PyAny>>) -> Result<(), Failure> {
    let Some(step) = step else { return Ok(()) };
    let called = Python::try_attach(|py| step.into_bound(py).call0().map(drop).map_err(Failure::Python));
    called.unwrap_or_else(|| Err(Failure::Library(Error::new(ErrorKind::Aborted, "Python is shutting down"))))
}

impl Job {
    pub fn new(operation: Operation, task: Task) -> Self {
        let needs_python = matches!(&task, Task::Calls { before, after, .. } if before.is_some() || after.is_some());
        Self {
            operation,
            needs_python,
            task: Mutex::new(Some(task)),
            outcome: OnceLock::new(),
            audience: Mutex::default(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn audience(&self) -> MutexGuard<'_, Audience> {
        self.audience.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn carry_out(&self, task: Task, handle: &Handle) -> Result<(), Failure> {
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

    /// Returns the watcher, if it has to be told of the end.
    pub fn run(&self, handle: &Handle) -> Option<Py<PyAny>> {
        let task = self.task.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        // A job with no outcome would be waited for for ever.
        let outcome = catch_panic(|| self.carry_out(task, handle)).unwrap_or_else(|error| {
            handle.abort();
            Err(Failure::Library(error))
        });
        self.outcome.get_or_init(|| outcome);
        self.due_watcher(self.audience())
    }

    fn due_watcher(&self, mut audience: MutexGuard<'_, Audience>) -> Option<Py<PyAny>> {
        let is_due = self.has_ended() && audience.waiters == 0;
        audience.watcher.take_if(|_| is_due)
    }

    /// Returns the watcher at once if the job has ended already.
    pub fn watch(&self, watcher: Py<PyAny>) -> Option<Py<PyAny>> {
        let mut audience = self.audience();
        audience.watcher = Some(watcher);
        self.due_watcher(audience)
    }

    /// Runs `wait`. If the job ends meanwhile, its watcher is returned to this caller instead of to the runner.
    pub fn waited_for<T>(&self, wait: impl FnOnce() -> T) -> (T, Option<Py<PyAny>>) {
        self.audience().waiters += 1;
        let waited = wait();
        let mut audience = self.audience();
        audience.waiters -= 1;
        (waited, self.due_watcher(audience))
    }
}
