//! The CPU kernel of `torch.ops.anyccl.all_reduce_`. `anyccl/_torch/operator.py` defines the operator.

mod shim;

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use anyccl::{Error, ErrorKind, ReduceOp};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use self::shim::{Arguments, Shim, Value};
use crate::errors::exception;
use crate::queue::CallQueue;

/// A queue that a thread without the GIL can hold on to.
type SharedQueue = Arc<Py<CallQueue>>;

static SHIM: OnceLock<Shim> = OnceLock::new();
/// The groups that the kernel serves by itself, by the name that the operator is given.
static GROUPS: RwLock<Vec<(String, SharedQueue)>> = RwLock::new(Vec::new());

thread_local! {
    /// Why the kernel has just failed on this thread. Only its text can cross torch's C++ code.
    static FAILURE: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

fn queue_named(name: &[u8]) -> Option<SharedQueue> {
    let groups = GROUPS.read().unwrap_or_else(PoisonError::into_inner);
    groups.iter().find(|(known, _)| known.as_bytes() == name).map(|(_, queue)| Arc::clone(queue))
}

fn all_reduce(mut arguments: Arguments<'_>) -> PyResult<()> {
    if let (Some(queue), Some(buffer)) = (arguments.group().and_then(queue_named), arguments.buffer()) {
        let result = queue.get().all_reduce(buffer.into(), ReduceOp::Sum);
        arguments.release();
        return result;
    }
    FAILURE.take();
    let was_called = arguments.pass_on(c"anyccl::_all_reduce_in_python");
    let failed = || Python::attach(|py| exception(py, &Error::new(ErrorKind::Backend, "torch's dispatcher failed")));
    FAILURE.take().or_else(|| (!was_called).then(failed)).map_or(Ok(()), Err)
}

unsafe extern "C-unwind" fn kernel(stack: *mut Value, _arguments: u64, _results: u64) {
    let Some(shim) = SHIM.get() else { return };
    // SAFETY: `register_operator` gives torch this function for an operator with those arguments.
    if let Err(failure) = all_reduce(unsafe { Arguments::new(shim, stack) }) {
        let message = failure.to_string();
        FAILURE.set(Some(failure));
        shim.throw(&message);
    }
}

#[pyfunction]
pub fn register_operator(py: Python<'_>, library: PathBuf) -> PyResult<()> {
    let unavailable = |cause| exception(py, &Error::new(ErrorKind::Unavailable, format!("torch's library: {cause}")));
    let shim = Shim::load(&library).map_err(|cause| unavailable(cause.to_string()))?;
    let is_taken = SHIM.get_or_init(|| shim).register(c"anyccl", c"all_reduce_", kernel);
    is_taken.then_some(()).ok_or_else(|| unavailable("it refused the operator".into()))
}

#[pyfunction]
pub fn bind_operator(name: String, queue: Py<CallQueue>) {
    if queue_named(name.as_bytes()).is_none() {
        GROUPS.write().unwrap_or_else(PoisonError::into_inner).push((name, Arc::new(queue)));
    }
}

#[pyfunction]
pub fn unbind_operator(queue: Py<CallQueue>) {
    GROUPS.write().unwrap_or_else(PoisonError::into_inner).retain(|(_, bound)| !bound.is(&queue));
}

/// For the operator in Python that the kernel passes other calls on to.
#[pyfunction]
pub fn fail_operator(failure: Bound<'_, PyAny>) {
    FAILURE.set(Some(PyErr::from_value(failure)));
}

/// Wraps torch's callable for the operator. Where that raises a plain `RuntimeError` for the kernel, this raises the
/// kernel's own exception.
#[pyclass(frozen, module = "anyccl._native")]
pub struct Reraising(Py<PyAny>);

#[pymethods]
impl Reraising {
    #[new]
    fn new(inner: Py<PyAny>) -> Self {
        Self(inner)
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__(&self, args: &Bound<'_, PyTuple>, kwargs: Option<&Bound<'_, PyDict>>) -> PyResult<Py<PyAny>> {
        self.0.call(args.py(), args, kwargs).map_err(|raised| {
            // A failure under a caller in C++ is never collected, and must not be taken for this one.
            let text = raised.to_string();
            FAILURE.take().filter(|failure| text.contains(&failure.to_string())).unwrap_or(raised)
        })
    }

    fn __getattr__(&self, name: &Bound<'_, PyString>) -> PyResult<Py<PyAny>> {
        self.0.getattr(name.py(), name)
    }
}
