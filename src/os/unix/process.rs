//! The process that the library is a guest in.

use std::mem::MaybeUninit;
use std::thread::{Builder, JoinHandle};
use std::{fs, io, ptr};

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn_quiet<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    with_signals_blocked(|| Builder::new().name(name.into()).spawn(body))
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

/// Equal for processes that share a kernel and a network namespace, and so a loopback and local sockets.
pub(crate) fn host_fingerprint() -> String {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into_owned());
    let network = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    format!("{} {}", kernel.trim(), network.display())
}

/// Who is at the other end of a local socket.
pub(super) fn peer_of(socket: std::os::fd::RawFd) -> io::Result<libc::ucred> {
    let (mut peer, mut length) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: it writes at most `length` bytes, and fails for a descriptor that is no open socket.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length) }
    {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The same for the ranks that one `mpiexec` has started on this host. It made the socket that they talk to it over,
/// which a wrapper script passes on.
pub(crate) fn launcher_id() -> u32 {
    let maker = |descriptor: i32| peer_of(descriptor).ok().map(|peer| peer.pid as u32).filter(|&process| process != 0);
    let descriptor = std::env::var("PMI_FD").ok().and_then(|text| text.parse().ok()).filter(|&number| number >= 0);
    descriptor.and_then(maker).unwrap_or_else(std::os::unix::process::parent_id)
}
