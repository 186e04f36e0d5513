//! Device memory for programs that have no GPU framework, and want no `unsafe`.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::Device;
use super::resources::{Allocation, OwnedStream};
use crate::bootstrap::config::Config;
use crate::comm::blocks::Span;
use crate::types::buffer::{Buf, BufMut, Place, Region};
use crate::types::dtype::Element;
use crate::types::error::{Result, error, require};

/// A queue of work on a GPU. Clones are the same stream.
#[derive(Clone)]
pub struct Stream(Arc<OwnedStream>);

impl Stream {
    /// Makes a stream on the device that `config` names, which is the one that a communicator would use.
    pub fn new(config: &Config) -> Result<Self> {
        Ok(Self(Arc::new(Device::open(config)?.stream()?)))
    }

    /// The place of memory that is used on this stream. It is for raw buffers, and for launching your own work on the
    /// stream.
    pub fn place(&self) -> Place {
        Place::new(Some(self.0.device().runtime.kind), self.0.handle().0)
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: `self` keeps the stream alive.
        self.0
            .device()
            .enter()?
            .call("finish the stream's work", |api| unsafe { (api.synchronize_stream)(self.0.handle()) })
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:?} of device {})", self.0.handle().0, self.0.device().index)
    }
}

/// Elements in a GPU's memory. All work on a buffer is on its stream, and the buffer waits for that work before it is
/// read, dropped or moved to another stream.
///
/// ```no_run
/// use anyccl::{Config, DeviceBuffer, ReduceOp, Stream};
///
/// let config = Config::builder().set("device", "cuda").build()?;
/// let mut comm = anyccl::connect(&config)?;
/// let mut gradients = DeviceBuffer::from_slice(&Stream::new(&config)?, &[1.0f32; 1024])?;
/// comm.all_reduce(gradients.buf_mut(..)?.into(), ReduceOp::Sum)?;
/// comm.synchronize()?; // the result counts only if this succeeds
/// println!("{}", gradients.to_vec()?[0]);
/// # Ok::<(), anyccl::Error>(())
/// ```
pub struct DeviceBuffer<T> {
    memory: Allocation,
    len: usize,
    stream: Stream,
    _elements: PhantomData<T>,
}

impl<T: Element> DeviceBuffer<T> {
    /// Allocates `len` zeros on the stream's device.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| error!(InvalidArgument, "{len} elements are more than memory can hold"))?;
        let device = stream.0.device();
        let buffer = Self { memory: device.allocate(bytes)?, len, stream: stream.clone(), _elements: PhantomData };
        // SAFETY: the memory belongs to the buffer, which waits for the stream before freeing it.
        let clear =
            |api: &super::sys::Driver| unsafe { (api.fill)(buffer.memory.handle(), 0, bytes, stream.0.handle()) };
        device.enter()?.call_unless_empty(buffer.span(), "clear device memory", clear)?;
        Ok(buffer)
    }

    /// Allocates a copy of `elements` on the stream's device.
    pub fn from_slice(stream: &Stream, elements: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(stream, elements.len())?;
        buffer.copy_from_slice(elements)?;
        Ok(buffer)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Overwrites all elements, after the work that is pending.
    pub fn copy_from_slice(&mut self, elements: &[T]) -> Result<()> {
        let (given, len) = (elements.len(), self.len);
        require!(given == len, "the slice has {given} elements; expected {len}, like the buffer");
        // SAFETY: the slice and the buffer are equally long, and the slice is borrowed until the stream is done with
        // it.
        unsafe { self.memory.device().enter()?.upload(self.span(), elements.as_ptr().cast(), self.stream.0.handle()) }?;
        self.stream.wait()
    }

    /// Waits for the work that is pending, and copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut elements = vec![T::default(); self.len];
        // SAFETY: the vector and the buffer are equally long, any bits are a valid element, and the stream is done
        // before the vector is returned.
        unsafe {
            self.memory.device().enter()?.download(elements.as_mut_ptr().cast(), self.span(), self.stream.0.handle())
        }?;
        self.stream.wait().map(|()| elements)
    }

    /// Waits for the work that is pending, and puts later work on another stream of the same device.
    pub fn set_stream(&mut self, stream: &Stream) -> Result<()> {
        let identity = |device: &Device| (device.runtime.kind, device.index);
        let (ours, theirs) = (identity(self.memory.device()), identity(stream.0.device()));
        require!(ours == theirs, "the stream is on device {}; expected device {}, like the buffer", theirs.1, ours.1);
        self.stream.wait()?;
        self.stream = stream.clone();
        Ok(())
    }

    /// Some or all of the elements, for a call to read on this buffer's stream.
    pub fn buf(&self, elements: impl RangeBounds<usize>) -> Result<Buf<'_>> {
        // SAFETY: later writes are ordered on the same stream, and the memory is freed only after the stream has
        // drained.
        self.region(elements).map(|region| unsafe { Buf::from_region(region) })
    }

    /// Some or all of the elements, for a call to write on this buffer's stream.
    pub fn buf_mut(&mut self, elements: impl RangeBounds<usize>) -> Result<BufMut<'_>> {
        // SAFETY: later uses are ordered on the same stream, and the memory is freed only after the stream has drained.
        self.region(elements).map(|region| unsafe { BufMut::from_region(region) })
    }

    fn span(&self) -> Span {
        Span { ptr: self.memory.ptr(), len: self.len * size_of::<T>() }
    }

    fn region(&self, elements: impl RangeBounds<usize>) -> Result<Region> {
        let len = self.len;
        let start = match elements.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match elements.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        require!(start <= end && end <= len, "the range is {start}..{end}; expected it within the {len} elements");
        Ok(self.whole().part(start..end))
    }

    pub(crate) fn whole(&self) -> Region {
        Region::new(self.memory.ptr(), self.len, T::DTYPE, self.stream.place())
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        // If this wait fails the device has faulted, and so runs nothing that could use the memory.
        let _ = self.stream.wait();
    }
}

impl<T: Element> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceBuffer({} x {} on {:?})", self.len, T::DTYPE, self.stream)
    }
}
