//! Reads a DLPack capsule. It is kept and not consumed, so its own destructor gives the memory back.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use anyccl::{DType, LogicalType, Place};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyType};

use crate::view::{Element, View};

// These are the flags of a versioned capsule.
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
// These are values of DLPack's `DLDeviceType`.
const ROCM: i32 = 10;
const CUDA_MANAGED: i32 = 13;
/// The handles that both vendors reserve for their default streams. DLPack takes them only for CUDA.
const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;
/// DLPack's type codes 7 to 14.
const FLOAT8_BY_CODE: [Element; 8] = {
    use Element::{Logical, Number};
    use LogicalType::*;
    [
        Logical(F8E3M4),
        Logical(F8E4M3Ieee),
        Logical(F8E4M3B11Fnuz),
        Number(DType::F8E4M3),
        Logical(F8E4M3Fnuz),
        Number(DType::F8E5M2),
        Logical(F8E5M2Fnuz),
        Logical(F8E8M0Fnu),
    ]
};

/// DLPack's `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// The strides are in elements. Null stands for row-major order.
    strides: *const i64,
    byte_offset: u64,
}

/// DLPack's `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    context: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

/// Fills a [`Tensor`] for an array and returns 0, or sets a Python exception. The shape and strides are valid only
/// until Python code runs again.
type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int;

/// The start of `DLPackExchangeAPI`, a table of C functions that an array's class may have.
#[repr(C)]
struct ExchangeTable {
    major: u32,
    minor: u32,
    older: *const c_void,
    unused: [*const c_void; 3],
    describe: Option<Describe>,
}

/// Reads the arrays of one class with no capsule. It orders no work on a device, so it is for host memory only.
pub struct Exchange {
    class: Py<PyType>,
    describe: Describe,
}

impl Exchange {
    pub fn of(class: Bound<'_, PyType>) -> Option<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?.cast::<ExchangeTable>();
        // SAFETY: by the protocol, a capsule of that name points to a static table that starts with its version.
        let describe = unsafe { if table.cast::<u32>().read() == 1 { table.as_ref().describe } else { None } }?;
        Some(Self { class: class.unbind(), describe })
    }

    /// Returns `None` unless the object is of exactly this class, since a subclass may keep its values elsewhere.
    pub fn view(&self, object: &Bound<'_, PyAny>) -> Option<View> {
        object.is_exact_instance(self.class.bind(object.py())).then_some(())?;
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the function takes an object of this class, and fills the tensor if it succeeds.
        unsafe {
            if (self.describe)(object.as_ptr(), tensor.as_mut_ptr()) != 0 {
                PyErr::take(object.py());
                return None;
            }
            view_of(tensor.assume_init_ref(), 0, 0).ok()
        }
    }
}

/// Asks an array for a capsule. Its framework then orders its own work on the array before whatever follows on
/// `stream`.
pub fn export<'py>(object: &Bound<'py, PyAny>, stream: usize) -> PyResult<Bound<'py, PyCapsule>> {
    let (py, options) = (object.py(), PyDict::new(object.py()));
    let (device_type, _): (i32, i32) = object.call_method0("__dlpack_device__")?.extract()?;
    if (device_type, stream) == (ROCM, PER_THREAD_STREAM) {
        return Err(PyValueError::new_err("DLPack cannot order work on ROCm's per-thread stream; give another stream"));
    }
    // `None` is the legacy default stream, and all that host memory takes. CUDA does not take 0. With no argument at
    // all, PyTorch would order nothing.
    let stream = place(device_type, stream).map_or(0, |place| place.stream().addr());
    options.set_item("stream", Some(stream).filter(|&stream| stream != 0))?;
    // For a lazily negated view, PyTorch exports the memory, which holds the values before negation.
    if object.hasattr("is_neg")? && object.call_method0("is_neg")?.is_truthy()? {
        return Err(PyValueError::new_err("it is a negated view; call resolve_neg"));
    }
    let older = options.copy()?;
    options.set_item("max_version", (1, 0))?;
    options.set_item("copy", false)?;
    let capsule = match object.call_method("__dlpack__", (), Some(&options)) {
        Err(raised) if raised.is_instance_of::<PyTypeError>(py) => object.call_method("__dlpack__", (), Some(&older)),
        exported => exported,
    };
    Ok(capsule?.cast_into()?)
}

pub fn view(capsule: &Bound<'_, PyCapsule>, stream: usize) -> Result<View, String> {
    tensor_in(capsule).and_then(|(tensor, flags)| view_of(tensor, flags, stream))
}

/// The shape, if the capsule's array is contiguous in Fortran order.
pub fn column_major_shape(capsule: &Bound<'_, PyCapsule>) -> Option<Vec<usize>> {
    let (shape, strides) = axes(tensor_in(capsule).ok()?.0);
    let count = shape.iter().zip(strides).try_fold(1i64, |count, (&extent, &stride)| {
        count.checked_mul(extent).filter(|_| extent == 1 || stride == count)
    });
    count.filter(|_| strides.len() == shape.len()).and_then(|_| shape.iter().map(|&it| it.try_into().ok()).collect())
}

/// Returns the tensor and its flags.
fn tensor_in<'a>(capsule: &'a Bound<'_, PyCapsule>) -> Result<(&'a Tensor, u64), String> {
    let pointer =
        |name| capsule.is_valid_checked(Some(name)).then(|| capsule.pointer_checked(Some(name)).ok()).flatten();
    // SAFETY: by the protocol, a live capsule of either name points to the matching struct. Every version starts with
    // its number, and the older struct starts with its tensor.
    Ok(unsafe {
        match (pointer(c"dltensor"), pointer(c"dltensor_versioned")) {
            (Some(plain), _) => (plain.cast::<Tensor>().as_ref(), 0),
            (_, Some(versioned)) if versioned.cast::<u32>().read() == 1 => {
                let versioned = versioned.cast::<Versioned>().as_ref();
                (&versioned.tensor, versioned.flags)
            }
            _ => return Err("is a capsule of another kind or version, or a used one; expected DLPack 1".into()),
        }
    })
}

/// Returns the shape, and the strides if there are any.
fn axes(tensor: &Tensor) -> (&[i64], &[i64]) {
    let numbers = |first: *const i64| match usize::try_from(tensor.dimensions) {
        // SAFETY: the shape, and the strides if there are any, have a number for each dimension.
        Ok(count @ 1..) if !first.is_null() => unsafe { slice::from_raw_parts(first, count) },
        _ => &[],
    };
    (numbers(tensor.shape), numbers(tensor.strides))
}

fn view_of(tensor: &Tensor, flags: u64, stream: usize) -> Result<View, String> {
    let (shape, strides) = axes(tensor);
    let (mut count, mut is_contiguous) = (1usize, true);
    for (axis, &extent) in shape.iter().enumerate().rev() {
        is_contiguous &= extent == 1 || strides.get(axis).is_none_or(|&stride| stride == count as i64);
        let extent = usize::try_from(extent).ok();
        count = extent.and_then(|extent| count.checked_mul(extent)).ok_or("has an impossible shape")?;
    }
    let &Tensor { code, bits, lanes, .. } = tensor;
    let (element, place) = (element(code, bits.into()).filter(|_| lanes == 1), place(tensor.device_type, stream)?);
    Ok(View {
        address: tensor.data.wrapping_byte_add(tensor.byte_offset as usize),
        count,
        element: element.ok_or_else(|| format!("has DLPack type {code} of {lanes} x {bits} bits; expected numbers"))?,
        // The id of managed memory is always 0, and any GPU can use it.
        device: (!place.is_host() && tensor.device_type != CUDA_MANAGED).then_some(tensor.device_id as usize),
        place,
        is_contiguous: is_contiguous || count == 0,
        is_writable: flags & (READ_ONLY | IS_COPIED) == 0,
    })
}

fn element(code: u8, bits: usize) -> Option<Element> {
    let bytes = Some(bits / 8).filter(|_| bits.is_multiple_of(8))?;
    match (code, bytes) {
        (0, _) => Element::signed(bytes),
        (1, _) => Element::unsigned(bytes),
        (2, _) => Element::float(bytes),
        (4, 2) => Some(Element::Number(DType::BF16)),
        (5, _) => Element::complex(bytes),
        (6, 1) => Some(Element::Logical(LogicalType::Bool)),
        (7..=14, 1) => Some(FLOAT8_BY_CODE[usize::from(code - 7)]),
        _ => None,
    }
}

fn place(device_type: i32, stream: usize) -> Result<Place, String> {
    let stream = ptr::with_exposed_provenance_mut::<c_void>(stream);
    match device_type {
        // These are ordinary memory, and host memory that CUDA or ROCm has pinned.
        1 | 3 | 11 => Ok(Place::host()),
        2 | CUDA_MANAGED => Ok(Place::cuda(stream)),
        // Null is the same stream, and older releases of HIP know it by no other handle.
        ROCM if stream.addr() == LEGACY_STREAM => Ok(Place::rocm(ptr::null_mut())),
        ROCM => Ok(Place::rocm(stream)),
        _ => Err(format!("is on DLPack device type {device_type}; expected the host, CUDA or ROCm")),
    }
}
