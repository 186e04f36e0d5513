//! Typed views of the caller's memory. The type is erased here, so that `Communicator` can be a trait object.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::{fmt, ptr, slice};

use crate::types::device_kind::DeviceKind;
use crate::types::dtype::{DType, Element};
use crate::types::logical_type::{LogicalType, TypeCode};

/// Where a buffer lives and, for device memory, the stream that the call is ordered on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    /// `None` for host memory.
    device: Option<DeviceKind>,
    stream: *mut c_void,
}

// SAFETY: the stream is an opaque handle, which CUDA and HIP allow any thread to use.
unsafe impl Send for Place {}
// SAFETY: a place is never changed, and its stream is only handed to the runtime.
unsafe impl Sync for Place {}

impl Place {
    /// Ordinary memory.
    #[inline]
    pub const fn host() -> Self {
        Self { device: None, stream: ptr::null_mut() }
    }

    /// CUDA device memory, used on the `cudaStream_t` given. Null is the default stream.
    pub const fn cuda(stream: *mut c_void) -> Self {
        Self { device: Some(DeviceKind::Cuda), stream }
    }

    /// ROCm device memory, used on the `hipStream_t` given. Null is the default stream.
    pub const fn rocm(stream: *mut c_void) -> Self {
        Self { device: Some(DeviceKind::Rocm), stream }
    }

    pub(crate) const fn new(device: Option<DeviceKind>, stream: *mut c_void) -> Self {
        Self { device, stream }
    }

    #[inline]
    pub(crate) fn device(self) -> Option<DeviceKind> {
        self.device
    }

    /// Whether this is ordinary memory.
    #[inline]
    pub fn is_host(self) -> bool {
        self.device.is_none()
    }

    /// Whether the stream is `cudaStreamPerThread` or `hipStreamPerThread`, which name a different stream on each
    /// thread.
    pub(crate) fn is_per_thread_stream(self) -> bool {
        self.stream.addr() == 2
    }

    /// The stream of a device place; null on the host.
    pub fn stream(self) -> *mut c_void {
        self.stream
    }
}

impl fmt::Debug for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.device {
            None => f.write_str("host memory"),
            Some(kind) => write!(f, "{} memory on stream {:?}", kind.properties().title, self.stream),
        }
    }
}

/// A buffer without its borrow. Any type that holds a region also carries the borrow's lifetime.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub ptr: *mut u8,
    pub len: usize,
    pub dtype: DType,
    /// The type that ranks have to agree on. It is `dtype`, unless the caller has given a logical one.
    pub declared: TypeCode,
    pub place: Place,
}

// SAFETY: a region stands for a slice of plain numbers, and its holder's lifetime gives the usual borrow rules.
unsafe impl Send for Region {}
// SAFETY: sharing a region shares only an address, which takes `unsafe` to use.
unsafe impl Sync for Region {}

impl Region {
    pub const NONE: Self = Self::new(ptr::null_mut(), 0, DType::U8, Place::host());

    #[inline]
    pub const fn new(ptr: *mut u8, len: usize, dtype: DType, place: Place) -> Self {
        Self { ptr, len, dtype, declared: TypeCode::of(dtype), place }
    }

    /// Returns the type and the count in the caller's terms, which ranks compare and messages show.
    pub fn contents(&self) -> Contents {
        Contents { declared: self.declared, elements: self.len as u64 }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.len.saturating_mul(self.dtype.size())
    }

    /// Returns the region that holds just these elements. The range is not checked.
    #[inline]
    pub fn part(&self, elements: Range<usize>) -> Self {
        Self { ptr: self.ptr.wrapping_add(elements.start * self.dtype.size()), len: elements.len(), ..*self }
    }

    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        let (this, that) = (self.ptr.addr(), other.ptr.addr());
        this.max(that) < this.saturating_add(self.bytes()).min(that.saturating_add(other.bytes()))
    }

    /// The bytes as a raw slice, which is never null.
    #[inline]
    pub fn raw_bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(if self.len == 0 { ptr::dangling_mut() } else { self.ptr }, self.bytes())
    }
}

/// The type and count of a message, which the two ends of a transfer have to agree on. It displays as `f32, count 3`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Contents {
    pub declared: TypeCode,
    pub elements: u64,
}

impl Contents {
    pub fn count(self) -> u64 {
        self.declared.values_in(self.elements)
    }
}

impl fmt::Display for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, count {}", self.declared, self.count())
    }
}

/// A buffer that a call reads.
#[derive(Clone, Copy, Debug)]
pub struct Buf<'a> {
    pub(crate) region: Region,
    borrow: PhantomData<&'a [u8]>,
}

/// A buffer that a call writes.
#[derive(Debug)]
pub struct BufMut<'a> {
    pub(crate) region: Region,
    borrow: PhantomData<&'a mut [u8]>,
}

macro_rules! shared_methods {
    () => {
        /// # Safety
        /// The region must stay valid, with this type's kind of access, for the chosen lifetime.
        #[inline]
        pub(crate) unsafe fn from_region(region: Region) -> Self {
            Self { region, borrow: PhantomData }
        }

        /// The number of elements.
        #[inline]
        pub fn len(&self) -> usize {
            self.region.len
        }

        /// Whether there are no elements.
        #[inline]
        pub fn is_empty(&self) -> bool {
            self.region.len == 0
        }

        /// The type of the elements.
        #[inline]
        pub fn dtype(&self) -> DType {
            self.region.dtype
        }

        /// Sets the logical type that the elements stand for. Ranks that disagree on it get a `Mismatch`, and a
        /// reduction follows its rules. A call is refused if the elements cannot [hold](LogicalType::dtype) that type.
        #[inline]
        #[must_use]
        pub fn with_logical_type(mut self, logical: LogicalType) -> Self {
            self.region.declared = logical.into();
            self
        }

        /// The logical type, if the caller has set one. A backend has to compare it too when it matches transfers.
        pub fn logical_type(&self) -> Option<LogicalType> {
            self.region.declared.logical()
        }

        /// Where the memory is.
        #[inline]
        pub fn place(&self) -> Place {
            self.region.place
        }
    };
}

impl<'a> Buf<'a> {
    /// Borrows a slice of host memory.
    #[inline]
    pub fn new<T: Element>(elements: &'a [T]) -> Self {
        // SAFETY: the slice is readable for 'a.
        unsafe { Self::from_raw(elements.as_ptr().cast(), elements.len(), T::DTYPE, Place::host()) }
    }

    /// Describes `len` elements at `ptr`.
    ///
    /// # Safety
    /// The memory must be in `place`, initialised, and left unchanged by anything but the call for `'a`. Device memory
    /// must stay so until the stream has run the call, and the stream must be valid for as long. On ROCm the stream
    /// must be valid until `synchronize` has returned, or the communicator has been dropped.
    #[inline]
    pub unsafe fn from_raw(ptr: *const c_void, len: usize, dtype: DType, place: Place) -> Self {
        // SAFETY: the caller promises that the memory stays readable for 'a.
        unsafe { Self::from_region(Region::new(ptr.cast_mut().cast(), len, dtype, place)) }
    }

    /// The address of the first element.
    pub fn as_ptr(&self) -> *const c_void {
        self.region.ptr.cast()
    }

    /// The bytes, or `None` for device memory.
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        // SAFETY: host memory that the constructor's caller made readable for 'a.
        self.place().is_host().then(|| unsafe { &*self.region.raw_bytes() })
    }

    shared_methods!();
}

impl<'a> BufMut<'a> {
    /// Borrows a slice of host memory.
    #[inline]
    pub fn new<T: Element>(elements: &'a mut [T]) -> Self {
        // SAFETY: the slice is exclusively borrowed for 'a, and any bits are a valid `Element`.
        unsafe { Self::from_raw(elements.as_mut_ptr().cast(), elements.len(), T::DTYPE, Place::host()) }
    }

    /// Describes `len` elements at `ptr`.
    ///
    /// # Safety
    /// The memory must be in `place`, initialised, writable, and used by nothing but the call for `'a`. Device memory
    /// must stay so until the stream has run the call, and the stream must be valid for as long. On ROCm the stream
    /// must be valid until `synchronize` has returned, or the communicator has been dropped.
    #[inline]
    pub unsafe fn from_raw(ptr: *mut c_void, len: usize, dtype: DType, place: Place) -> Self {
        // SAFETY: the caller promises exclusive access to the memory for 'a.
        unsafe { Self::from_region(Region::new(ptr.cast(), len, dtype, place)) }
    }

    /// The address of the first element.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.region.ptr.cast()
    }

    /// The bytes, or `None` for device memory.
    pub fn into_bytes(self) -> Option<&'a mut [u8]> {
        let bytes = self.region.raw_bytes();
        // SAFETY: host memory that the constructor's caller lent exclusively for 'a.
        self.place().is_host().then(|| unsafe { slice::from_raw_parts_mut(bytes.cast(), bytes.len()) })
    }

    shared_methods!();
}

/// The input and output of a collective: two buffers, or one that is both.
#[derive(Debug)]
pub struct Io<'a> {
    pub(crate) input: Region,
    pub(crate) output: Region,
    pub(crate) in_place: bool,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Io<'a> {
    /// Reads `input` and writes `output`.
    #[inline]
    pub fn new<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::from_bufs(Buf::new(input), BufMut::new(output))
    }

    /// Reads and writes one buffer. For a gather or a scatter of any kind, pass the full buffer: the rank's own block
    /// of it serves as the other buffer.
    #[inline]
    pub fn in_place<T: Element>(buffer: &'a mut [T]) -> Self {
        BufMut::new(buffer).into()
    }

    /// Reads `input` and writes `output`, which must agree in type and place. Raw buffers may overlap only as they
    /// would in place: they are the same, or the smaller is the rank's own block of the larger.
    #[inline]
    pub fn from_bufs(input: Buf<'a>, output: BufMut<'a>) -> Self {
        Self { input: input.region, output: output.region, in_place: false, borrow: PhantomData }
    }
}

/// Makes a call in place, as [`Io::in_place`] does.
impl<'a> From<BufMut<'a>> for Io<'a> {
    #[inline]
    fn from(buffer: BufMut<'a>) -> Self {
        Self { input: buffer.region, output: buffer.region, in_place: true, borrow: PhantomData }
    }
}
