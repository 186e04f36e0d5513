//! Unpacks a future's value for DDP without running Python.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

/// Takes the place of torch's function that finds the tensors in any object. `anyccl/_torch/ddp.py` has the reason.
#[pyclass(frozen, module = "anyccl._native")]
pub struct TensorFinder {
    tensor_class: Py<PyType>,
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
