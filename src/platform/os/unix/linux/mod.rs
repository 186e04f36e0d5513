//! What Linux does differently from macOS: anonymous shared memory, futexes, and `/proc`.
//!
//! The functions here identify the process at the other end of a Unix socket.

mod ancestors;
#[cfg(feature = "shm")]
pub(crate) mod futex;
#[cfg(feature = "shm")]
pub(super) mod inheritance;
pub(crate) mod machine;
pub(crate) mod record;
#[cfg(feature = "shm")]
pub(crate) mod segment;

use std::io;
use std::os::fd::RawFd;

pub(super) use self::ancestors::{arguments_of, inherited_environments};

/// The process and user at the other end of a Unix socket.
pub(super) fn peer_of(socket: RawFd) -> io::Result<libc::ucred> {
    let (mut peer, mut length) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `length` bytes, and fails for a descriptor that is not an open socket.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length) }
    {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(super) fn process_behind(socket: RawFd) -> Option<u32> {
    peer_of(socket).ok().map(|peer| peer.pid as u32).filter(|&process| process != 0)
}
