//! CUDA and HIP, whose libraries are loaded at run time.
//!
//! A [`Device`] hands out memory, streams and events, which are used while it is [`Current`]. [`staging`] copies device
//! buffers through pinned memory for the host backends, and [`DeviceBuffer`] is for programs with no GPU framework.

mod buffer;
mod current;
#[cfg(all(feature = "cuda", ucx))]
pub(crate) mod kernels;
#[cfg(all(feature = "cuda", ucx))]
mod nvrtc;
mod resources;
pub(crate) mod runtime;
pub(crate) mod staging;
mod sys;

pub use self::buffer::{DeviceBuffer, Stream};
pub(crate) use self::current::Current;
pub(crate) use self::resources::{Allocation, Event, OwnedStream, PreparedRecord};
pub(crate) use self::runtime::Device;
pub(crate) use self::sys::StreamHandle;
use crate::types::buffer::Place;
use crate::types::error::{Result, error};

impl StreamHandle {
    /// Whether the handle names a different stream on each thread.
    pub fn is_per_thread(self) -> bool {
        Place::cuda(self.0).is_per_thread_stream()
    }
}

impl Device {
    /// Returns the stream of `place`, or `Unsupported` if the place is on another kind of device than this one.
    #[inline]
    pub fn stream_of(&self, place: Place) -> Result<StreamHandle> {
        if place.device() != Some(self.runtime.kind) {
            return Err(error!(
                Unsupported,
                "the buffers are in {place:?}, but the device setting is for the other vendor"
            ));
        }
        Ok(StreamHandle(place.stream()))
    }
}
