//! The process that the library is a guest in.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn_quiet<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(body)).map_err(|cause| match cause.kind() {
        // The system's own words for this are "Resource temporarily unavailable".
        io::ErrorKind::WouldBlock => io::Error::other("out of address space or threads; raise `ulimit -v` or `-u`"),
        _ => cause,
    })
}

/// Threads that `start` makes inherit the mask, so there is no moment at which they could take a signal.
pub(crate) fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` initialises `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = start();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    started
}

/// Runs `hook` when the program calls `exit`.
pub(crate) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: the C library also runs the hook if this library is unloaded first, so it never dangles.
    unsafe { libc::atexit(hook) };
}

/// The same for the ranks that one `mpiexec` has started on this host. It made the socket that they talk to it over,
/// which a wrapper script passes on.
pub(crate) fn launcher_id() -> u32 {
    let descriptor = std::env::var("PMI_FD").ok().and_then(|text| text.parse().ok()).filter(|&number| number >= 0);
    descriptor.and_then(super::kernel::process_behind).unwrap_or_else(std::os::unix::process::parent_id)
}

pub(crate) use std::env::vars_os as environment;
