//! What a forked child gets of a shared mapping: a copy-on-write view of one part, at the same address.
//!
//! The program may hold pointers into that part, so leaving it out would crash the child, and sharing it would let the
//! child change its parent's data. The view is mapped in advance, which saves keeping a descriptor for each mapping.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, Once};
use std::{io, ptr};

use memmap2::{Advice, MmapRaw};

use crate::platform::sync::lock;

struct View {
    start: usize,
    bytes: usize,
    /// The address to which a child moves the view.
    target: usize,
}

/// All views. The lock is held across a fork, so that the child's list is exact.
static VIEWS: Mutex<Vec<View>> = Mutex::new(Vec::new());

thread_local! {
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Vec<View>>>>> = const { Cell::new(None) };
}

extern "C" fn before_fork() {
    HELD.set(Some(ManuallyDrop::new(lock(&VIEWS))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut views) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    for View { start, bytes, target } in views.drain(..) {
        let [start, target] = [start, target].map(ptr::with_exposed_provenance_mut::<libc::c_void>);
        // SAFETY: both ranges are ours and show the same pages. Nothing in this process unmaps either.
        unsafe {
            libc::mprotect(start, bytes, libc::PROT_READ | libc::PROT_WRITE);
            libc::mremap(start, bytes, bytes, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, target);
        }
    }
}

/// Owns the view that is prepared for forked children, and holds its address. It is `None` if they inherit nothing.
pub(in crate::platform::os) struct Inheritance(Option<usize>);

impl Inheritance {
    /// # Safety
    /// `part` must be whole pages of `memory`, which must map `file` from its start and outlive the result.
    pub unsafe fn new(file: &OwnedFd, memory: &MmapRaw, part: Range<usize>) -> io::Result<Self> {
        // A child has no use for the rest of the mapping, and would keep it alive after the job.
        memory.advise(Advice::DontFork)?;
        if part.is_empty() {
            return Ok(Self(None));
        }
        static HOOKS: Once = Once::new();
        // SAFETY: the C library forgets the hooks if this library is unloaded.
        HOOKS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        // The child inherits the part itself too, which reserves its addresses until the view is moved there.
        memory.advise_range(Advice::DoFork, part.start, part.len())?;
        let (flags, offset) = (libc::MAP_PRIVATE | libc::MAP_NORESERVE, part.start as libc::off_t);
        // SAFETY: the kernel picks unused addresses. With no access allowed, the view takes no memory.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), part.len(), libc::PROT_NONE, flags, file.as_raw_fd(), offset) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let (start, target) = (start.expose_provenance(), memory.as_ptr().expose_provenance() + part.start);
        lock(&VIEWS).push(View { start, bytes: part.len(), target });
        Ok(Self(Some(start)))
    }
}

impl Drop for Inheritance {
    fn drop(&mut self) {
        for view in lock(&VIEWS).extract_if(.., |view| Some(view.start) == self.0) {
            // SAFETY: the view is ours, and nothing points into it.
            unsafe { libc::munmap(ptr::with_exposed_provenance_mut(view.start), view.bytes) };
        }
    }
}
