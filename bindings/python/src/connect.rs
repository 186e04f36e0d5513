//! Joins a job from Python, in a way that Ctrl-C can interrupt.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{hint, thread};

use anyccl::{Config, ConfigBuilder, Error, ErrorKind, Result, Store};
use pyo3::prelude::*;

use crate::errors::exception;
use crate::handle::Handle;
use crate::signals;

/// How long an interrupted attempt gets to end. That is enough to free its port, unless it is stuck on a server.
const CANCEL_WITHIN: Duration = Duration::from_millis(500);
/// The memory that a new thread needs for its stack and first allocations. With only a stack, it would abort the
/// process.
const THREAD_BYTES: usize = 4 << 20;

/// An `anyccl.Store` that the program has written in Python.
struct PythonStore(Py<PyAny>);

impl PythonStore {
    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        let answer = Python::try_attach(|py| call(self.0.bind(py)).map_err(|raised| raised.to_string()));
        let answer = answer.unwrap_or_else(|| Err("Python is shutting down".into()));
        answer.map_err(|reason| Error::new(ErrorKind::Backend, format!("the store failed: {reason}")))
    }
}

impl Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(|store| store.call_method1("set", (key, value)).map(drop))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call(|store| store.call_method1("get", (key,))?.extract())
    }
}

/// Builds the config and runs `join` on a thread of its own. A name server or a store may block that thread for
/// seconds, during which Ctrl-C has to work.
fn connect_interruptibly<T: Send + 'static>(
    py: Python<'_>,
    builder: ConfigBuilder,
    settings: Vec<(String, String)>,
    store: Option<Py<PyAny>>,
    join: impl FnOnce(&Config) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let given_up = Arc::new(AtomicBool::new(false));
    let has_given_up = Arc::clone(&given_up);
    let mut builder = builder.interrupt(move || has_given_up.load(Ordering::Relaxed) || signals::has_raised());
    builder = settings.iter().fold(builder, |builder, (key, value)| builder.set(key, value));
    if let Some(store) = store {
        builder = builder.store(Arc::new(PythonStore(store)));
    }
    let config = builder.build().map_err(|error| exception(py, &error))?;

    if hint::black_box(&mut Vec::<u8>::new()).try_reserve_exact(THREAD_BYTES).is_err() {
        // There is no memory for a thread. Connecting on this one will fail too, but it tells the other ranks why.
        return py.detach(move || join(&config)).map_err(|error| exception(py, &error));
    }
    let (sender, mut outcome) = mpsc::channel();
    let started = thread::Builder::new().name("anyccl-connect".into()).spawn(move || drop(sender.send(join(&config))));
    started.map_err(|_| {
        let message = "cannot start a thread: out of threads or memory; raise `ulimit -u` or `ulimit -v`";
        exception(py, &Error::new(ErrorKind::Backend, message))
    })?;
    let receiver = &mut outcome;
    let waited = signals::wait(py, move |limit| match receiver.recv_timeout(limit) {
        Ok(result) => Some(result),
        Err(RecvTimeoutError::Timeout) => None,
        Err(RecvTimeoutError::Disconnected) => Some(Err(Error::new(ErrorKind::Backend, "connecting has panicked"))),
    });
    if waited.is_err() {
        given_up.store(true, Ordering::Relaxed);
        py.detach(move || drop(outcome.recv_timeout(CANCEL_WITHIN)));
    }
    waited?.map_err(|error| exception(py, &error))
}

fn connect_handle(config: &Config) -> Result<Handle> {
    Ok(Handle::new(anyccl::connect(config)?, config.device_index(config.local_rank()), config.timeout().as_secs_f64()))
}

#[pyfunction]
pub fn connect(py: Python<'_>, settings: Vec<(String, String)>, store: Option<Py<PyAny>>) -> PyResult<Handle> {
    connect_interruptibly(py, Config::builder(), settings, store, connect_handle)
}

/// Connects a process group, whose rank, size and store come from torch.
#[pyfunction]
pub fn connect_group(py: Python<'_>, settings: Vec<(String, String)>, store: Py<PyAny>) -> PyResult<Handle> {
    connect_interruptibly(py, Config::builder().ignore_launcher(), settings, Some(store), connect_handle)
}

/// What the user has set for `key` in an `ANYCCL_` variable or the config file, and where.
#[pyfunction]
pub fn user_setting(py: Python<'_>, key: &str) -> PyResult<Option<(String, String)>> {
    Config::builder().ignore_launcher().lookup(key).map_err(|error| exception(py, &error))
}

#[pyfunction]
pub fn connect_local(py: Python<'_>, settings: Vec<(String, String)>, ranks: usize) -> PyResult<Vec<Handle>> {
    connect_interruptibly(py, Config::builder(), settings, None, move |config| {
        let handle =
            |(rank, communicator)| Handle::new(communicator, config.device_index(rank), config.timeout().as_secs_f64());
        Ok(anyccl::connect_local(config, ranks)?.into_iter().enumerate().map(handle).collect())
    })
}
