//! What a forked child gets of a shared mapping.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use memmap2::MmapRaw;

const VM_INHERIT_COPY: c_int = 1;

unsafe extern "C" {
    fn minherit(start: *mut c_void, bytes: usize, inheritance: c_int) -> c_int;
}

/// Marks a part of a mapping as copy-on-write for forked children. The kernel does the work, so this holds nothing.
pub(in crate::platform::os) struct Inheritance;

impl Inheritance {
    /// # Safety
    /// `part` must be whole pages of `memory`.
    pub unsafe fn new(_: &OwnedFd, memory: &MmapRaw, part: Range<usize>) -> io::Result<Self> {
        // SAFETY: the caller guarantees that the range is whole pages of the mapping. The call affects only children.
        match unsafe { minherit(memory.as_mut_ptr().add(part.start).cast(), part.len(), VM_INHERIT_COPY) } {
            0 => Ok(Self),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
