//! The buffers that a worker owns while their calls run.

use std::ptr::NonNull;

use crate::types::buffer::{Buf, BufMut};
use crate::types::dtype::Element;

/// Memory that a [`Worker`](crate::Worker) can own while a call runs. Implement it for a tensor type of your own.
pub trait OwnedBuffer: Send + 'static {
    /// All the elements, to be read.
    fn as_buf(&self) -> Buf<'_>;

    /// All the elements, to be written.
    fn as_buf_mut(&mut self) -> BufMut<'_>;
}

macro_rules! slice_owners {
    ($([$($generics:tt)*] $owner:ty),*) => {$(
        impl<T: Element, $($generics)*> OwnedBuffer for $owner {
            fn as_buf(&self) -> Buf<'_> {
                Buf::new(&self[..])
            }

            fn as_buf_mut(&mut self) -> BufMut<'_> {
                BufMut::new(&mut self[..])
            }
        }
    )*};
}

slice_owners!([] Vec<T>, [] Box<[T]>, [] crate::comm::shared::SharedBuffer<T>, [const N: usize] [T; N]);

#[cfg(device)]
impl<T: Element> OwnedBuffer for crate::device::DeviceBuffer<T> {
    fn as_buf(&self) -> Buf<'_> {
        // SAFETY: other uses are ordered on the buffer's stream, and the memory is freed only after that has drained.
        unsafe { Buf::from_region(self.whole()) }
    }

    fn as_buf_mut(&mut self) -> BufMut<'_> {
        // SAFETY: other uses are ordered on the buffer's stream, and the memory is freed only after that has drained.
        unsafe { BufMut::from_region(self.whole()) }
    }
}

/// Keeps a buffer in one place, untouched, while a channel uses it. Dropping this leaks it, which is always safe.
pub(super) struct InFlight<B>(NonNull<B>);

// SAFETY: an `InFlight` owns its `B`, as a box would.
unsafe impl<B: Send> Send for InFlight<B> {}

impl<B: OwnedBuffer> InFlight<B> {
    /// Moves `buffer` to the heap, and also returns what `borrow` makes of it.
    ///
    /// # Safety
    /// What `borrow` makes of the buffer must be out of use before [`take_back`](Self::take_back).
    pub unsafe fn new<T>(buffer: B, borrow: impl FnOnce(&'static mut B) -> T) -> (Self, T) {
        let mut pointer = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: nothing else uses the buffer until the caller has done with it.
        (Self(pointer), borrow(unsafe { pointer.as_mut() }))
    }

    pub fn take_back(self) -> B {
        // SAFETY: the pointer came from a box, and the caller of `new` has promised that the borrow is over.
        *unsafe { Box::from_raw(self.0.as_ptr()) }
    }
}
