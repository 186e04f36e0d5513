//! Gives Python a shared buffer through the buffer protocol.

use std::ffi::c_int;

use anyccl::SharedBuffer;
use pyo3::ffi;
use pyo3::prelude::*;

/// Exports a shared buffer's bytes. Every export holds a reference to this.
#[pyclass(frozen, module = "anyccl._native")]
pub struct SharedMemory {
    _buffer: SharedBuffer<u8>,
    address: usize,
    bytes: usize,
}

impl From<SharedBuffer<u8>> for SharedMemory {
    fn from(mut buffer: SharedBuffer<u8>) -> Self {
        Self { address: buffer.as_mut_ptr().expose_provenance(), bytes: buffer.len(), _buffer: buffer }
    }
}

#[pymethods]
impl SharedMemory {
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (start, bytes) = (std::ptr::with_exposed_provenance_mut(this.get().address), this.get().bytes as isize);
        // SAFETY: Python gives a view to fill, which then holds this object, and so the memory.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, bytes, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
