use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

/// A view of a segment, which starts on a page.
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    pub(super) fn new(file: &OwnedFd, bytes: usize) -> io::Result<Self> {
        // Touching memory past the end would be a bus error.
        if (rustix::fs::fstat(file)?.st_size as u64) < bytes as u64 {
            return Err(io::Error::other("the segment has the wrong size"));
        }
        let memory = MmapOptions::new().len(bytes).map_raw(file)?;
        // A forked child would keep it alive after the job.
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::DontFork)?;
        Ok(Self(memory))
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    /// Takes the page faults of a range at once. macOS, and Linux before 5.14, leave them for later.
    #[cfg_attr(target_os = "macos", expect(unused_variables))]
    pub fn fault_in(&self, range: Range<usize>, writes: bool) {
        #[cfg(target_os = "linux")]
        {
            let advice = if writes { memmap2::Advice::PopulateWrite } else { memmap2::Advice::PopulateRead };
            let _ = self.0.advise_range(advice, range.start, range.len());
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
        // SAFETY: the caller's promise.
        let _ = unsafe { self.0.unchecked_advise_range(advice, range.start, range.len()) };
    }
}
