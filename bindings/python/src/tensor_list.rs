//! Unpacks a future's value for DDP without running Python.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

/// Replaces torch's Python function that finds the tensors in any object, and handles a list of tensors itself. DDP
/// calls it after a wait, where an exception from a signal handler in Python code would become a `RuntimeError`.
#[pyclass(frozen, module = "anyccl._native")]
pub struct TensorFinder {
    tensor_class: Py<PyType>,
    /// Torch's own function, which gets any other object.
    general: Py<PyAny>,
}

#[pymethods]
impl TensorFinder {
    #[new]
    fn new(tensor_class: Py<PyType>, general: Py<PyAny>) -> Self {
        Self { tensor_class, general }
    }

    fn __call__<'py>(&self, value: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, list) = (value.py(), value.cast_exact::<PyList>());
        match list.is_ok_and(|list| list.iter().all(|item| item.is_exact_instance(self.tensor_class.bind(py)))) {
            true => Ok(value),
            false => self.general.bind(py).call1((value,)),
        }
    }
}
