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
        // SAFETY: as for `buf`.
        unsafe { Buf::from_region(self.whole()) }
    }

    fn as_buf_mut(&mut self) -> BufMut<'_> {
        // SAFETY: as for `buf_mut`.
        unsafe { BufMut::from_region(self.whole()) }
    }
}

/// Keeps a buffer in one place, untouched, while a channel uses it. Dropping this leaks it, which is always safe.
pub(super) struct Lent<B>(NonNull<B>);

// SAFETY: it owns its `B`, as a box would.
unsafe impl<B: Send> Send for Lent<B> {}

impl<B: OwnedBuffer> Lent<B> {
    /// # Safety
    /// What `borrow` makes of the buffer must be out of use before [`take_back`](Self::take_back).
    pub unsafe fn new<T>(buffer: B, borrow: impl FnOnce(&'static mut B) -> T) -> (Self, T) {
        let mut pointer = NonNull::from(Box::leak(Box::new(buffer)));
        // SAFETY: nothing else uses the buffer until the caller has done with it.
        (Self(pointer), borrow(unsafe { pointer.as_mut() }))
    }

    pub fn take_back(self) -> B {
        // SAFETY: it came from a box, and the borrow is over.
        *unsafe { Box::from_raw(self.0.as_ptr()) }
    }
}
