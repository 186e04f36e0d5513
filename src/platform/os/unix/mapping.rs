//! Maps shared memory on Unix.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use super::kernel::inheritance::Inheritance;

/// A segment of shared memory as it is mapped in this process. It starts on a page boundary.
pub(crate) struct Mapping {
    // This is dropped first, so that a child never inherits a range that has been unmapped.
    _inheritance: Inheritance,
    memory: MmapRaw,
}

impl Mapping {
    /// Maps `bytes` of `file`. A forked child can use the whole pages in `inherited`, and keeps what it writes there to
    /// itself.
    pub(super) fn new(file: &OwnedFd, bytes: usize, inherited: Range<usize>) -> io::Result<Self> {
        // Touching memory past the end would be a bus error.
        if (rustix::fs::fstat(file)?.st_size as u64) < bytes as u64 || inherited.end > bytes {
            return Err(io::Error::other("the segment has the wrong size"));
        }
        let memory = MmapOptions::new().len(bytes).map_raw(file)?;
        // SAFETY: the range is inside the mapping, which is dropped after the result.
        Ok(Self { _inheritance: unsafe { Inheritance::new(file, &memory, inherited) }?, memory })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.memory.as_mut_ptr()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.memory.len()
    }

    /// Takes the page faults of a range at once. macOS, and Linux before 5.14, leave them for later.
    #[cfg_attr(target_os = "macos", expect(unused_variables))]
    pub fn fault_in(&self, range: Range<usize>, writes: bool) {
        #[cfg(target_os = "linux")]
        {
            let advice = if writes { memmap2::Advice::PopulateWrite } else { memmap2::Advice::PopulateRead };
            let _ = self.memory.advise_range(advice, range.start, range.len());
        }
    }

    /// Gives whole pages back to the system, in every process. They stay mapped, and may then hold anything.
    ///
    /// # Safety
    /// The range must be inside the mapping, and nothing may rely on what it holds.
    pub unsafe fn discard(&self, range: Range<usize>) {
        #[cfg(target_os = "linux")]
        let advice = UncheckedAdvice::Remove;
        #[cfg(target_os = "macos")]
        let advice = UncheckedAdvice::Free;
        // SAFETY: the caller guarantees that the range is inside the mapping and that its content is not needed.
        let _ = unsafe { self.memory.unchecked_advise_range(advice, range.start, range.len()) };
    }
}
