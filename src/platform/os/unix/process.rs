//! Threads, exit hooks, and what can be learnt about the processes that launched this one.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{io, ptr};

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    check_room_for_thread(0)?;
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(body)).map_err(|cause| match cause.kind() {
        // The system's own message for this wrongly suggests that trying again would help.
        io::ErrorKind::WouldBlock => io::Error::other("out of threads or memory; raise `ulimit -u` or `ulimit -v`"),
        _ => cause,
    })
}

/// Whether there is address space for one more thread and `extra` bytes. A thread that gets its stack and then no memory
/// would abort the process.
pub(crate) fn check_room_for_thread(extra: usize) -> io::Result<()> {
    const STACK_AND_HEAP: usize = 3 << 20;
    let (bytes, access) = (STACK_AND_HEAP + extra, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the mapping is new, and nothing else learns its address.
    let is_granted = unsafe {
        let start = libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE | libc::MAP_ANON, -1, 0);
        start != libc::MAP_FAILED && libc::munmap(start, bytes) == 0
    };
    let shortage = || io::Error::new(io::ErrorKind::OutOfMemory, "out of memory or address space; raise `ulimit -v`");
    if is_granted { Ok(()) } else { Err(shortage()) }
}

/// Runs `start` with all signals blocked. Threads that it spawns inherit the mask, so there is no moment at which they
/// could take a signal.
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

/// The process id of the launcher, which is the same for the ranks that one `mpiexec` has started on this host. It is
/// read from the PMI socket if there is one, since a wrapper script passes that on, and is otherwise the parent's.
pub(crate) fn launcher_id() -> u32 {
    let descriptor = std::env::var("PMI_FD").ok().and_then(|text| text.parse().ok()).filter(|&number| number >= 0);
    descriptor.and_then(super::kernel::process_behind).unwrap_or_else(std::os::unix::process::parent_id)
}

/// The address on which `mpiexec` listens, from the arguments of its proxy on this host. No two jobs have the same.
pub(crate) fn launcher_address() -> Option<String> {
    super::kernel::arguments_of(launcher_id())?.into_iter().skip_while(|word| word != "--control-port").nth(1)
}

/// The `NAME=value` entries that this process was started with, then its parent's and so on, as far as they can be read.
pub(crate) fn inherited_environments() -> Vec<Vec<String>> {
    super::kernel::inherited_environments()
}

pub(crate) use std::env::vars_os as environment;
