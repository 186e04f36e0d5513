//! Reads an object through the buffer protocol. PyO3's own type for that refuses scalars and the arrays of ctypes.

use std::ffi::{CStr, c_char};

use anyccl::{LogicalType, Place};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::view::{Element, View};

/// An exported buffer, which is released on drop. It is boxed, since an exporter may point from one field to another.
pub struct Export(Box<ffi::Py_buffer>);

impl Export {
    /// Returns `None` for an object that does not have the buffer protocol.
    pub fn new(object: &Bound<'_, PyAny>) -> Option<PyResult<Self>> {
        let mut buffer = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is alive and this thread is attached. The buffer is released only if it was filled.
        unsafe {
            (ffi::PyObject_CheckBuffer(object.as_ptr()) != 0).then(|| {
                match ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_FULL_RO) {
                    0 => Ok(Self(buffer)),
                    _ => Err(PyErr::fetch(object.py())),
                }
            })
        }
    }

    pub fn view(&self, _: Python<'_>) -> Result<View, String> {
        let ffi::Py_buffer { buf, len, itemsize, readonly, format, .. } = *self.0;
        // SAFETY: the exporter has filled the buffer, with a format that is null or a string.
        let (format, is_contiguous) = unsafe {
            let format = if format.is_null() { c"B" } else { CStr::from_ptr(format) };
            (format, ffi::PyBuffer_IsContiguous(&*self.0, b'C' as c_char) != 0)
        };
        let element = element(format.to_bytes(), itemsize as usize).ok_or_else(|| {
            format!("has the format {format:?}; expected numbers or bools in this machine's byte order")
        })?;
        let count = len as usize / itemsize as usize;
        Ok(View {
            address: buf,
            count,
            element,
            place: Place::host(),
            device: None,
            is_contiguous,
            is_writable: readonly == 0,
        })
    }

    /// The shape, if the buffer is contiguous in Fortran order.
    pub fn column_major_shape(&self) -> Option<Vec<usize>> {
        let ffi::Py_buffer { shape, ndim, .. } = *self.0;
        // SAFETY: the exporter has filled the buffer, whose shape is null or has a number for each dimension.
        unsafe {
            let is_column_major = !shape.is_null() && ffi::PyBuffer_IsContiguous(&*self.0, b'F' as c_char) != 0;
            is_column_major.then(|| std::slice::from_raw_parts(shape.cast::<usize>(), ndim as usize).to_vec())
        }
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the buffer was filled by `new`, and is released once, by an attached thread.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// The element type for a format of the `struct` module. Formats other than plain numbers and bools in this machine's
/// byte order give `None`, since they may hold pointers or need swapping.
fn element(format: &[u8], bytes: usize) -> Option<Element> {
    let own_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = match format {
        [order, code @ ..] if [b'@', b'=', own_order].contains(order) => code,
        code => code,
    };
    match code {
        // ctypes gives a union as bytes of the union's size.
        [b'b' | b'B' | b'c'] if bytes != 1 => None,
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => Element::signed(bytes),
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => Element::unsigned(bytes),
        [b'e' | b'f' | b'd'] => Element::float(bytes),
        [b'Z', b'f' | b'd'] | [b'F' | b'D'] => Element::complex(bytes),
        [b'?'] if bytes == 1 => Some(Element::Logical(LogicalType::Bool)),
        _ => None,
    }
}
