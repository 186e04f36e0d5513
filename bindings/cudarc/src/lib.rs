//! Lends [cudarc]'s slices and views to [anyccl]'s calls, with no copy and no `unsafe`.
//!
//! ```no_run
//! use anyccl::{Config, Io, ReduceOp};
//! use cudarc::driver::CudaContext;
//!
//! let config = Config::builder().set("device", "cuda").build()?;
//! let mut comm = anyccl::connect(&config)?;
//! let stream = CudaContext::new(config.local_rank())?.new_stream()?;
//! let (parts, mut sums) = (stream.clone_htod(&[1.0f32; 1024])?, stream.alloc_zeros::<f32>(1024)?);
//!
//! anyccl_cudarc::on_stream(&stream, |scope| {
//!     comm.all_reduce(Io::from_bufs(scope.buf(&parts)?, scope.buf_mut(&mut sums)?), ReduceOp::Sum)
//! })?;
//! comm.synchronize()?; // the result is valid only if this succeeds
//! println!("{}", stream.clone_dtoh(&sums)?[0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![deny(missing_docs)]
#![deny(clippy::panic, clippy::unwrap_used, clippy::expect_used)]

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use anyccl::{Buf, BufMut, Element, Error, ErrorKind, Place, Result};
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DriverError, SyncOnDrop};

/// Runs `calls` with a [`Scope`], whose buffers put a call on `stream`. It does not wait for the device.
///
/// Afterwards the slices may be used or dropped at once, since their own streams wait for the calls. That holds if
/// `calls` fails or panics too.
///
/// A buffer cannot leave the scope:
///
/// ```compile_fail
/// # fn f(stream: &std::sync::Arc<cudarc::driver::CudaStream>, x: &cudarc::driver::CudaSlice<f32>) {
/// let escaped = anyccl_cudarc::on_stream(stream, |scope| scope.buf(x));
/// # }
/// ```
///
/// ```compile_fail,E0521
/// # fn f(stream: &std::sync::Arc<cudarc::driver::CudaStream>, x: &mut cudarc::driver::CudaSlice<f32>) {
/// let mut escaped = None;
/// anyccl_cudarc::on_stream(stream, |scope| Ok(escaped = Some(scope.buf_mut(x)?)));
/// # }
/// ```
///
/// A slice cannot be dropped inside the scope, or lent for writing twice:
///
/// ```compile_fail,E0505
/// # fn f(stream: &std::sync::Arc<cudarc::driver::CudaStream>, x: cudarc::driver::CudaSlice<f32>) {
/// anyccl_cudarc::on_stream(stream, |scope| {
///     scope.buf(&x)?;
///     Ok(drop(x))
/// });
/// # }
/// ```
///
/// ```compile_fail,E0499
/// # fn f(stream: &std::sync::Arc<cudarc::driver::CudaStream>, x: &mut cudarc::driver::CudaSlice<f32>) {
/// anyccl_cudarc::on_stream(stream, |scope| {
///     scope.buf_mut(x)?;
///     scope.buf_mut(x).map(drop)
/// });
/// # }
/// ```
pub fn on_stream<'env, R>(stream: &Arc<CudaStream>, calls: impl FnOnce(&Scope<'_, 'env>) -> Result<R>) -> Result<R> {
    // The null, legacy and per-thread handles stand for whichever device and thread they are used on, which need not be
    // this stream's. A fork has a handle that means the same everywhere.
    let is_default = stream.cu_stream().addr() <= 2;
    let fork = is_default.then(|| stream.fork()).transpose().map_err(failure)?;
    let scope = Scope {
        stream: fork.as_ref().unwrap_or(stream),
        guards: RefCell::default(),
        waiting_streams: RefCell::default(),
        env: PhantomData,
    };
    scope.add_waiting_stream(stream);
    let outcome = calls(&scope);
    drop(scope);
    let ordered = stream.context().check_err().map_err(failure);
    outcome.and_then(|value| ordered.map(|()| value))
}

/// Turns slices into buffers. A slice stays borrowed until [`on_stream`] returns.
// Programs only ever get a reference, so they cannot forget it and skip its drop.
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    stream: &'scope CudaStream,
    /// Dropping a guard tells cudarc that its slice is in use up to this point of the stream.
    guards: RefCell<Vec<SyncOnDrop<'scope>>>,
    /// The other streams that have to wait for the calls.
    waiting_streams: RefCell<Vec<Arc<CudaStream>>>,
    /// Tells the compiler that what the closure has borrowed outlives `'scope`.
    env: PhantomData<&'env ()>,
}

impl<'scope> Scope<'scope, '_> {
    /// A buffer that a call reads, after the pending writes to the slice.
    ///
    /// A slice of another `CudaContext` than the stream's is an `InvalidArgument`.
    pub fn buf<T: Element>(&self, slice: &'scope impl Slice<T>) -> Result<Buf<'_>> {
        self.check_owner(slice.stream())?;
        let address = self.keep_guard(slice.device_ptr(self.stream))?;
        // SAFETY: these are the slice's elements, and the stream has waited for their writers. They are borrowed for the
        // whole scope, whose drop puts later writes and the free behind the call. The stream outlives the scope, and if it
        // is destroyed after that, the driver keeps it until its work is done.
        Ok(unsafe { Buf::from_raw(ptr::without_provenance(address), slice.len(), T::DTYPE, self.place()) })
    }

    /// A buffer that a call writes, after the pending reads and writes of the slice. `.into()` makes it an in-place `Io`.
    ///
    /// A slice of another `CudaContext` than the stream's is an `InvalidArgument`.
    pub fn buf_mut<T: Element>(&self, slice: &'scope mut (impl Slice<T> + DevicePtrMut<T>)) -> Result<BufMut<'_>> {
        self.check_owner(slice.stream())?;
        let len = slice.len();
        let address = self.keep_guard(slice.device_ptr_mut(self.stream))?;
        // SAFETY: as in `buf`, but the borrow is exclusive and the stream has waited for the readers too. Any bits are a
        // valid `Element`.
        Ok(unsafe { BufMut::from_raw(ptr::without_provenance_mut(address), len, T::DTYPE, self.place()) })
    }

    fn place(&self) -> Place {
        Place::cuda(self.stream.cu_stream().cast())
    }

    /// Refuses a slice whose stream `owner` is of another context. Otherwise that stream will wait for the calls.
    fn check_owner(&self, owner: &Arc<CudaStream>) -> Result<()> {
        let (ours, theirs) = (self.stream.context(), owner.context());
        // Two contexts of one device compare equal, but each decides by its own streams whether to track events.
        if !Arc::ptr_eq(ours, theirs) {
            let message = format!(
                "the slice is of another CudaContext, on device {}; expected the stream's, on device {}",
                theirs.ordinal(),
                ours.ordinal()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        self.add_waiting_stream(owner);
        Ok(())
    }

    fn add_waiting_stream(&self, stream: &Arc<CudaStream>) {
        let mut waiting_streams = self.waiting_streams.borrow_mut();
        if **stream != *self.stream && !waiting_streams.contains(stream) {
            waiting_streams.push(Arc::clone(stream));
        }
    }

    /// Keeps a slice's guard until the scope ends, and returns the slice's address.
    fn keep_guard(&self, (address, guard): (u64, SyncOnDrop<'scope>)) -> Result<usize> {
        self.guards.borrow_mut().push(guard);
        // cudarc does not return the error of a wait, but leaves it in the context.
        self.stream.context().check_err().map_err(failure)?;
        Ok(address as usize)
    }
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        // A slice is freed on its own stream, and the guards alone would not hold that back: cudarc remembers only a
        // slice's last reader, and stops looking at events once the last stream that it made is dropped.
        for waiting in self.waiting_streams.get_mut() {
            if let Err(error) = waiting.join(self.stream) {
                // The host waits instead. If that fails too, the device has faulted and runs nothing any more.
                let _ = self.stream.synchronize();
                self.stream.context().record_err::<()>(Err(error));
            }
        }
    }
}

/// A [`CudaSlice`], [`CudaView`] or [`CudaViewMut`].
///
/// It is sealed because safe code can implement [`DevicePtr`] with any address.
///
/// ```compile_fail,E0277
/// fn lend<'s>(scope: &anyccl_cudarc::Scope<'s, '_>, anything: &'s impl cudarc::driver::DevicePtr<f32>) {
///     scope.buf(anything);
/// }
/// ```
pub trait Slice<T>: DevicePtr<T> + sealed::Sealed {}

impl<T> Slice<T> for CudaSlice<T> {}
impl<T> Slice<T> for CudaView<'_, T> {}
impl<T> Slice<T> for CudaViewMut<'_, T> {}

mod sealed {
    pub trait Sealed {}

    impl<T> Sealed for super::CudaSlice<T> {}
    impl<T> Sealed for super::CudaView<'_, T> {}
    impl<T> Sealed for super::CudaViewMut<'_, T> {}
}

fn failure(error: DriverError) -> Error {
    Error::new(ErrorKind::Backend, format!("cudarc could not order its streams around the call: {:?}", error.0))
}
