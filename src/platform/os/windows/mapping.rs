//! Maps shared memory on Windows.

use std::io;
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, OwnedHandle};

use windows_sys::Win32::System::Memory::{
    FILE_MAP_WRITE, MEM_RESET, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile, PAGE_READWRITE, UnmapViewOfFile, VirtualAlloc,
};

/// A segment of shared memory as it is mapped in this process. It starts on a page boundary.
pub(crate) struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: a mapping only gives out raw pointers, and any thread may unmap it.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives access only to raw pointers and the length.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(super) fn new(section: &OwnedHandle, bytes: usize) -> io::Result<Self> {
        // SAFETY: the system picks unused addresses, and refuses a view that is longer than the section.
        let start = unsafe { MapViewOfFile(section.as_raw_handle(), FILE_MAP_WRITE, 0, 0, bytes) }.Value.cast::<u8>();
        if start.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self { start, bytes }) }
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Does nothing, since Windows cannot take the page faults of a range at once.
    pub fn fault_in(&self, _: Range<usize>, _writes: bool) {}

    /// Gives whole pages back to the system, in every process. They stay mapped, and may then hold anything.
    ///
    /// # Safety
    /// The range must be inside the mapping, and nothing may rely on what it holds.
    pub unsafe fn discard(&self, range: Range<usize>) {
        // SAFETY: the caller guarantees that the range is inside the mapping and that its content is not needed.
        unsafe { VirtualAlloc(self.start.add(range.start).cast(), range.len(), MEM_RESET, PAGE_READWRITE) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the view's own address, and its last use.
        unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.start.cast() }) };
    }
}
