//! The fast path for the commonest call: a blocking `dist.all_reduce` of an ordinary tensor.
//!
//! Planning it in Python would take several times as long as the call itself.

use anyccl::{BufMut, ReduceOp};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyType};

use super::CallQueue;
use crate::dlpack::Exchange;
use crate::view::Element;

#[pyclass(frozen, module = "anyccl._native")]
pub struct DirectAllReduce {
    queue: Py<CallQueue>,
    /// Reads a tensor's memory. This is `None` if torch does not have DLPack's C exchange API.
    tensors: Option<Exchange>,
    /// Each op, by the hash of torch's object for it.
    ops: Vec<(isize, ReduceOp)>,
    /// Torch's options have a timeout above this value only if the call has one of its own.
    no_timeout: Py<PyAny>,
}

impl DirectAllReduce {
    /// Returns the tensor and the op, or `None` if the call cannot take the fast path.
    fn read<'py>(
        &self,
        tensors: &Bound<'py, PyAny>,
        options: &Bound<'py, PyAny>,
    ) -> Option<(Bound<'py, PyAny>, ReduceOp)> {
        let py = tensors.py();
        let tensor = tensors.cast::<PyList>().ok().filter(|list| list.len() == 1)?.get_item(0).ok()?;
        let is_set = |value: PyResult<Bound<'_, PyAny>>| value.and_then(|value| value.is_truthy()).unwrap_or(true);
        let is_plain = !is_set(options.getattr(intern!(py, "asyncOp")))
            && options.getattr(intern!(py, "timeout")).ok()?.le(&self.no_timeout).ok()?
            // For a lazily negated view, DLPack describes the memory, which holds the values before negation.
            && !is_set(tensor.call_method0(intern!(py, "is_neg")));
        is_plain.then_some(())?;
        let hash = options.getattr(intern!(py, "reduceOp")).ok()?.hash().ok()?;
        Some((tensor, self.ops.iter().find(|(theirs, _)| *theirs == hash)?.1))
    }
}

#[pymethods]
impl DirectAllReduce {
    #[new]
    fn new(
        queue: Py<CallQueue>,
        tensor_class: Bound<'_, PyType>,
        ops: Vec<(isize, String)>,
        no_timeout: Py<PyAny>,
    ) -> Self {
        let ops = ops.into_iter().filter_map(|(hash, name)| Some((hash, name.parse().ok()?))).collect();
        Self { queue, tensors: Exchange::of(tensor_class), ops, no_timeout }
    }

    /// Takes the arguments of torch's `allreduce`. Returns false, having done nothing, if it needs the general path.
    fn attempt(&self, tensors: &Bound<'_, PyAny>, options: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some((tensor, op)) = self.read(tensors, options) else { return Ok(false) };
        let view = self.tensors.as_ref().and_then(|exchange| exchange.view(&tensor));
        let Some(view) = view.filter(|view| view.is_contiguous && view.place.is_host()) else { return Ok(false) };
        let Element::Number(dtype) = view.element else { return Ok(false) };
        // SAFETY: `tensor` keeps this memory. The program has to keep other threads off it during the call.
        let buffer = unsafe { BufMut::from_raw(view.address, view.count, dtype, view.place) };
        self.queue.get().all_reduce(tensor.py(), buffer, op).map(|()| true)
    }
}
