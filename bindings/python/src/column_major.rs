//! A copy in row-major order of an array that is in Fortran order.
//!
//! Ranks cannot tell how the others' arrays are laid out. With a copy, the same element meets the same element in any case.

use std::ptr;

pub struct RowMajorCopy {
    pub words: Vec<u64>,
    original: *mut u8,
    shape: Vec<usize>,
    element_bytes: usize,
}

impl RowMajorCopy {
    /// # Safety
    /// `original` must be a contiguous array of this shape in Fortran order, for as long as the copy lives.
    pub unsafe fn new(original: *mut u8, shape: Vec<usize>, element_bytes: usize) -> Self {
        let words = vec![0u64; (shape.iter().product::<usize>() * element_bytes).div_ceil(8)];
        let mut copy = Self { words, original, shape, element_bytes };
        // SAFETY: the caller's promise, and the words are new.
        copy.for_each_element(|original, own| unsafe { ptr::copy_nonoverlapping(original, own, element_bytes) });
        copy
    }

    /// # Safety
    /// The original must be writable.
    pub unsafe fn write_back(&mut self) {
        let bytes = self.element_bytes;
        // SAFETY: the promises to `new` and to this function.
        self.for_each_element(|original, own| unsafe { ptr::copy_nonoverlapping(own, original, bytes) });
    }

    /// Calls `visit` with each element's address in the original and in the copy.
    fn for_each_element(&mut self, mut visit: impl FnMut(*mut u8, *mut u8)) {
        let Self { words, original, shape, element_bytes } = self;
        let strides =
            shape.iter().scan(*element_bytes, |stride, extent| Some(std::mem::replace(stride, *stride * extent)));
        let (strides, mut index, mut offset): (Vec<_>, _, _) = (strides.collect(), vec![0; shape.len()], 0);
        for position in 0..shape.iter().product() {
            visit(
                original.wrapping_add(offset),
                words.as_mut_ptr().cast::<u8>().wrapping_add(position * *element_bytes),
            );
            for axis in (0..shape.len()).rev() {
                (index[axis], offset) = (index[axis] + 1, offset + strides[axis]);
                if index[axis] < shape[axis] {
                    break;
                }
                (index[axis], offset) = (0, offset - shape[axis] * strides[axis]);
            }
        }
    }
}
