//! The CPU kernel of `torch.ops.anyccl.all_reduce_`. `anyccl/_torch/operator.py` defines the operator.
//!
//! The kernel is registered through torch's stable C interface ([`Shim`]). It reduces a contiguous tensor on a known
//! group without running Python code, and redispatches any other call to an operator in Python.

mod shim;

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::{OnceLock, PoisonError, RwLock};

use anyccl::{Error, ErrorKind, ReduceOp, catch_panic};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use self::shim::{Kernel, KernelArguments, Shim, Value};
use crate::errors::exception;
use crate::queue::CallQueue;

static SHIM: OnceLock<Shim> = OnceLock::new();
/// The groups that the kernel serves by itself, by the name that the operator is given.
static GROUPS: RwLock<Vec<(String, Py<CallQueue>)>> = RwLock::new(Vec::new());

thread_local! {
    /// Why the kernel has just failed on this thread. Only its text can cross torch's C++ code.
    static FAILURE: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

fn queue_named(py: Python<'_>, name: &[u8]) -> Option<Py<CallQueue>> {
    let groups = GROUPS.read().unwrap_or_else(PoisonError::into_inner);
    groups.iter().find(|(known, _)| known.as_bytes() == name).map(|(_, queue)| queue.clone_ref(py))
}

fn all_reduce(py: Python<'_>, mut arguments: KernelArguments<'_>) -> PyResult<()> {
    if let (Some(queue), Some(buffer)) = (arguments.group().and_then(|name| queue_named(py, name)), arguments.buffer())
    {
        let result = queue.get().all_reduce(py, buffer, ReduceOp::Sum);
        arguments.release();
        return result;
    }
    FAILURE.take();
    let was_called = arguments.redispatch(c"anyccl::_all_reduce_in_python");
    let failed = || exception(py, &Error::new(ErrorKind::Backend, "torch's dispatcher failed"));
    FAILURE.take().or_else(|| (!was_called).then(failed)).map_or(Ok(()), Err)
}

/// Runs `body` with the GIL. Torch releases the GIL for a kernel without PyO3 knowing, so if Rust code had called the
/// operator, `Python::attach` alone would assume that the GIL is still held.
fn with_gil<T>(body: impl FnOnce(Python<'_>) -> T) -> T {
    // SAFETY: the interpreter is running, since it has called the operator, and the state is released on this thread.
    unsafe {
        let state = ffi::PyGILState_Ensure();
        let result = Python::attach(body);
        ffi::PyGILState_Release(state);
        result
    }
}

unsafe extern "C-unwind" fn kernel(stack: *mut Value, _arguments: u64, _results: u64) {
    let Some(shim) = SHIM.get() else { return };
    // SAFETY: `register_operator` gives torch this function for operators that take a tensor and a string.
    let arguments = unsafe { KernelArguments::new(shim, stack) };
    let keep = |failure: PyErr| (failure.to_string(), FAILURE.set(Some(failure))).0;
    // Only the C++ exception from `throw` may unwind into torch, which cannot catch a panic.
    let call = |py: Python<'_>| catch_panic(|| all_reduce(py, arguments)).map_err(|error| exception(py, &error))?;
    if let Err(message) = with_gil(|py| call(py).map_err(keep)) {
        shim.throw(&message);
    }
}

/// The kernel of `_fence`, which does nothing. The compiler keeps fences in order, and so the calls between them.
unsafe extern "C-unwind" fn fence(stack: *mut Value, _arguments: u64, _results: u64) {
    // SAFETY: `register_operator` gives torch this function for an operator that takes a tensor and a string.
    SHIM.get().inspect(|shim| unsafe { KernelArguments::new(shim, stack) }.release());
}

#[pyfunction]
pub fn register_operator(py: Python<'_>, library: PathBuf) -> PyResult<()> {
    let unavailable = |cause| exception(py, &Error::new(ErrorKind::Unavailable, format!("torch's library: {cause}")));
    let shim = Shim::load(&library).map_err(|cause| unavailable(cause.to_string()))?;
    let shim = SHIM.get_or_init(|| shim);
    let kernels: [(_, Kernel); _] = [(c"all_reduce_", kernel), (c"all_reduce_unfenced_", kernel), (c"_fence", fence)];
    let are_taken = kernels.into_iter().all(|(name, kernel)| shim.register(c"anyccl", name, kernel));
    are_taken.then_some(()).ok_or_else(|| unavailable("it refused the operator".into()))
}

/// Lets the kernel serve the group of this name by itself.
#[pyfunction]
pub fn bind_operator(py: Python<'_>, name: String, queue: Py<CallQueue>) {
    if queue_named(py, name.as_bytes()).is_none() {
        GROUPS.write().unwrap_or_else(PoisonError::into_inner).push((name, queue));
    }
}

#[pyfunction]
pub fn unbind_operator(queue: Py<CallQueue>) {
    GROUPS.write().unwrap_or_else(PoisonError::into_inner).retain(|(_, bound)| !bound.is(&queue));
}

/// Records the exception of the operator in Python that the kernel has redispatched to, for the kernel to raise.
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
            // If C++ code called the operator earlier, its failure is still stored, and must not be taken for this one.
            let text = raised.to_string();
            FAILURE.take().filter(|failure| text.contains(&failure.to_string())).unwrap_or(raised)
        })
    }

    fn __getattr__(&self, name: &Bound<'_, PyString>) -> PyResult<Py<PyAny>> {
        self.0.getattr(name.py(), name)
    }
}
