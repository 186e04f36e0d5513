//! The memory of a Python object, through the buffer protocol or DLPack, with no copy.

use anyccl::{Buf, BufMut, DType, OwnedBuffer};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffer::Export;
use crate::dlpack;
use crate::errors::Unfit;
use crate::view::{Element, View};

/// What keeps the memory where it is.
#[expect(dead_code, reason = "they are held, not read")]
enum Owner {
    Nobody,
    Buffer(Export),
    Capsule(Py<PyCapsule>),
    Copy(Vec<u64>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

/// Where a call's device arrays are to be used.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub device: Option<usize>,
    pub stream: usize,
}

pub struct Array {
    view: View,
    _owner: Owner,
}

// SAFETY: the address is of plain numbers, which the owner keeps alive on any thread.
unsafe impl Send for Array {}

impl Array {
    pub fn new(name: &str, object: &Bound<'_, PyAny>, access: Access, target: Target) -> Result<Self, Unfit> {
        let refuse = |reason: &str| Unfit::Because(format!("{name} {reason}"));
        let found =
            Self::find(object, target.stream).map_err(|raised| Unfit::from_python(object.py(), name, raised))?;
        let array = found.map_err(|reason| refuse(&reason))?;
        if !array.view.is_contiguous {
            return Err(refuse("is strided, or not in row-major order; expected a contiguous array, such as a copy"));
        }
        if let Some((device, own)) = array.view.device.zip(target.device).filter(|(device, own)| device != own) {
            return Err(refuse(&format!("is on device {device}; expected the communicator's, {own}")));
        }
        if access == Access::Write && !array.view.is_writable {
            return Err(refuse("is read-only; expected an array that can be written"));
        }
        Ok(array)
    }

    fn find(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Result<Self, String>> {
        let held = |capsule: Bound<'_, PyCapsule>| {
            dlpack::view(&capsule, stream).map(|view| Self { view, _owner: Owner::Capsule(capsule.unbind()) })
        };
        if let Ok(capsule) = object.cast::<PyCapsule>() {
            return Ok(held(capsule.clone()));
        }
        let of_buffer =
            |export: Export| export.view(object.py()).map(|view| Self { view, _owner: Owner::Buffer(export) });
        let export = Export::new(object);
        // NumPy exports the types of ml_dtypes in neither way.
        if let Some(Err(_)) = export
            && let Some(element) = ml_dtypes_element(object)
        {
            let size = element.dtype().size();
            let bits = Self::find(&object.call_method1("view", (format!("u{size}"),))?, stream)?;
            return Ok(bits.and_then(|bits| match bits.view.element.dtype().size() == size {
                true => Ok(Self { view: View { element, ..bits.view }, ..bits }),
                false => Err(format!("has a type that should be {size} bytes wide, and is not")),
            }));
        }
        match export {
            Some(Ok(export)) => Ok(of_buffer(export)),
            _ if object.hasattr("__dlpack__")? => dlpack::export(object, stream).map(held),
            Some(Err(raised)) => Err(raised),
            None => Ok(Err(format!("is a {}; expected an array with DLPack or a buffer", object.get_type().name()?))),
        }
    }

    /// For the root of a broadcast, which the library is free to write to. A read-only array is copied.
    pub fn into_writable(self) -> Result<Self, Unfit> {
        if self.view.is_writable {
            return Ok(self);
        }
        let refusal = || Unfit::Because("the array is read-only; expected that only in host memory".into());
        let bytes = self.as_buf().as_bytes().ok_or_else(refusal)?;
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        // SAFETY: the words are new, and cover the bytes.
        unsafe { words.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let view = View { address: words.as_mut_ptr().cast(), is_writable: true, ..self.view };
        Ok(Self { view, _owner: Owner::Copy(words) })
    }

    pub fn empty_like(&self) -> Self {
        Self { view: View { count: 0, is_writable: true, ..self.view }, _owner: Owner::Nobody }
    }

    pub fn element(&self) -> Element {
        self.view.element
    }

    fn len(&self) -> usize {
        self.view.count.saturating_mul(self.view.element.width())
    }
}

// That no other thread uses an array during a call is up to the program, as it is with NumPy's own functions.
impl OwnedBuffer for Array {
    fn as_buf(&self) -> Buf<'_> {
        // SAFETY: the exporter describes this memory, and keeps it for as long as the owner lives. That a device array
        // outlives its stream's work is up to the program.
        let buf = unsafe { Buf::from_raw(self.view.address, self.len(), self.view.element.dtype(), self.view.place) };
        self.view.element.logical().into_iter().fold(buf, Buf::with_logical_type)
    }

    fn as_buf_mut(&mut self) -> BufMut<'_> {
        let len = if self.view.is_writable { self.len() } else { 0 };
        // SAFETY: as above, and nothing of an array that is marked read-only is lent. An unversioned capsule has no mark.
        let buf = unsafe { BufMut::from_raw(self.view.address, len, self.view.element.dtype(), self.view.place) };
        self.view.element.logical().into_iter().fold(buf, BufMut::with_logical_type)
    }
}

fn ml_dtypes_element(object: &Bound<'_, PyAny>) -> Option<Element> {
    object.getattr("__array_interface__").ok()?;
    let name: String = object.getattr("dtype").ok()?.getattr("name").ok()?.extract().ok()?;
    match name.as_str() {
        "bfloat16" => Some(Element::Number(DType::BF16)),
        _ if name.starts_with("float8_") => name.parse().ok().map(Element::Logical),
        _ => None,
    }
}
