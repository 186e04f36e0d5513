//! The memory of a Python object, through the buffer protocol or DLPack. Only an array in Fortran order is copied.

use anyccl::{Buf, BufMut, DType, OwnedBuffer};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::buffer::Export;
use crate::column_major::RowMajorCopy;
use crate::dlpack;
use crate::errors::ArgumentError;
use crate::view::{Element, View};

/// The object that keeps an array's memory alive and at its address.
enum Owner {
    None,
    Buffer(Export),
    Capsule(Py<PyCapsule>),
    Copy(#[expect(dead_code, reason = "it is held, not read")] Vec<u64>),
    /// A copy, and the owner of its original. The flag says whether a result has to go back there.
    Reordered(Box<(RowMajorCopy, Owner)>, bool),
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
    /// Whether the call treats all elements alike. Only then is it clear what an array in Fortran order means.
    pub is_elementwise: bool,
}

/// A contiguous array that the library can use for as long as this lives.
pub struct Array {
    view: View,
    owner: Owner,
}

// SAFETY: the address is of plain numbers, which the owner keeps alive on any thread.
unsafe impl Send for Array {}

impl Array {
    pub fn new(name: &str, object: &Bound<'_, PyAny>, access: Access, target: Target) -> Result<Self, ArgumentError> {
        let refuse = |reason: &str| ArgumentError::Invalid(format!("{name} {reason}"));
        let found = Self::find(object, target.stream)
            .map_err(|raised| ArgumentError::from_python(object.py(), name, raised))?;
        let array = found.map_err(|reason| refuse(&reason))?;
        if let Some((device, own)) = array.view.device.zip(target.device).filter(|(device, own)| device != own) {
            return Err(refuse(&format!("is on device {device}; expected the communicator's, {own}")));
        }
        if access == Access::Write && !array.view.is_writable {
            return Err(refuse("is read-only; expected an array that can be written"));
        }
        if array.view.is_contiguous {
            return Ok(array);
        }
        let shape = match &array.owner {
            Owner::Buffer(export) => export.column_major_shape(),
            Owner::Capsule(capsule) => dlpack::column_major_shape(capsule.bind(object.py())),
            _ => None,
        };
        match shape {
            Some(shape) if target.is_elementwise && array.view.place.is_host() => Ok(array.reordered(shape, access)),
            Some(_) => Err(refuse("is in Fortran order, which this call cannot take; expected row-major order")),
            None => Err(refuse("is strided; expected a contiguous array, such as a copy")),
        }
    }

    fn reordered(self, shape: Vec<usize>, access: Access) -> Self {
        let Self { view, owner } = self;
        // SAFETY: the exporter has described the array, and the copy is kept beside its owner.
        let mut copy = unsafe { RowMajorCopy::new(view.address.cast(), shape, view.element.bytes()) };
        let view = View { address: copy.words.as_mut_ptr().cast(), is_contiguous: true, is_writable: true, ..view };
        Self { view, owner: Owner::Reordered(Box::new((copy, owner)), access == Access::Write) }
    }

    /// Must follow every call that has succeeded, since the call may have written to a copy.
    #[inline]
    pub fn finish(&mut self) {
        if let Owner::Reordered(copy, true) = &mut self.owner {
            // SAFETY: `new` has checked that an array which is to be written is writable.
            unsafe { copy.0.write_back() };
        }
    }

    /// Gets the object's memory by whichever protocol it has. The inner error says why the object is no usable array.
    fn find(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Result<Self, String>> {
        let held = |capsule: Bound<'_, PyCapsule>| {
            dlpack::view(&capsule, stream).map(|view| Self { view, owner: Owner::Capsule(capsule.unbind()) })
        };
        if let Ok(capsule) = object.cast::<PyCapsule>() {
            return Ok(held(capsule.clone()));
        }
        let of_buffer =
            |export: Export| export.view(object.py()).map(|view| Self { view, owner: Owner::Buffer(export) });
        let export = Export::new(object);
        // NumPy exports the types of ml_dtypes by neither protocol, so they are viewed as unsigned integers.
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

    /// Copies the array if it is read-only. The root of a broadcast needs this, since the library may write to its
    /// buffer.
    pub fn into_writable(self) -> Result<Self, ArgumentError> {
        if self.view.is_writable {
            return Ok(self);
        }
        let refusal = || ArgumentError::Invalid("the array is read-only; expected that only in host memory".into());
        let bytes = self.as_buf().as_bytes().ok_or_else(refusal)?;
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        // SAFETY: the words are new, and cover the bytes.
        unsafe { words.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let view = View { address: words.as_mut_ptr().cast(), is_writable: true, ..self.view };
        Ok(Self { view, owner: Owner::Copy(words) })
    }

    pub fn empty_like(&self) -> Self {
        Self { view: View { count: 0, is_writable: true, ..self.view }, owner: Owner::None }
    }

    pub fn element(&self) -> Element {
        self.view.element
    }

    fn len(&self) -> usize {
        self.view.count.saturating_mul(self.view.element.width())
    }
}

// The program has to keep other threads off an array during a call, as it does for NumPy's own functions.
impl OwnedBuffer for Array {
    fn as_buf(&self) -> Buf<'_> {
        // SAFETY: the exporter describes this memory, and keeps it for as long as the owner lives. The program has
        // to keep a device array until its stream's work is done.
        let buf = unsafe { Buf::from_raw(self.view.address, self.len(), self.view.element.dtype(), self.view.place) };
        self.view.element.logical().into_iter().fold(buf, Buf::with_logical_type)
    }

    fn as_buf_mut(&mut self) -> BufMut<'_> {
        let len = if self.view.is_writable { self.len() } else { 0 };
        // SAFETY: the memory is valid as in `as_buf`, and an array that is marked read-only gives an empty buffer. An
        // unversioned DLPack capsule has no such mark.
        let buf = unsafe { BufMut::from_raw(self.view.address, len, self.view.element.dtype(), self.view.place) };
        self.view.element.logical().into_iter().fold(buf, BufMut::with_logical_type)
    }
}

fn ml_dtypes_element(object: &Bound<'_, PyAny>) -> Option<Element> {
    object.getattr("__array_interface__").ok()?;
    let name: String = object.getattr("dtype").ok()?.getattr("name").ok()?.extract().ok()?;
    match name.as_str() {
        "bfloat16" => Some(Element::Number(DType::BF16)),
        "float8_e4m3fn" => Some(Element::Number(DType::F8E4M3)),
        "float8_e5m2" => Some(Element::Number(DType::F8E5M2)),
        _ if name.starts_with("float8_") => name.parse().ok().map(Element::Logical),
        _ => None,
    }
}
