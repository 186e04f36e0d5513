//! The socket options and error codes of Linux and macOS.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

pub(crate) const BACKLOG: i32 = i32::MAX;
/// On macOS, `socket2` sets `SO_NOSIGPIPE` instead.
#[cfg(target_os = "macos")]
pub(crate) const SEND_FLAGS: i32 = 0;
#[cfg(target_os = "linux")]
pub(crate) const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;

pub(crate) fn create(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // Lets a job listen on a port that the last one left in TIME_WAIT, or that a launcher has reserved.
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true).map(|()| socket)
}

pub(crate) fn start_connecting(stream: &TcpStream, address: SocketAddr) -> io::Result<()> {
    match SockRef::from(stream).connect(&address.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
        outcome => outcome,
    }
}

/// Makes the kernel drop the connection once data has gone unacknowledged for `limit`.
#[cfg(target_os = "linux")]
pub(crate) fn limit_resending(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    SockRef::from(stream).set_tcp_user_timeout(Some(limit))
}

#[cfg(target_os = "macos")]
pub(crate) fn limit_resending(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    const TCP_RXT_CONNDROPTIME: i32 = 0x80;
    let (socket, seconds) = (stream.as_raw_fd(), limit.as_secs() as i32);
    // SAFETY: the call reads four bytes, which is the size of `seconds`.
    match unsafe { libc::setsockopt(socket, libc::IPPROTO_TCP, TCP_RXT_CONNDROPTIME, (&raw const seconds).cast(), 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether an error means that this process, rather than the network or the peer, is short of something.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// Does nothing, since the kernel retransmits for many minutes by default. Setting `TCP_USER_TIMEOUT` would also end a
/// connection whose receiver is only busy.
pub(crate) fn keep_resending(_: &TcpStream, _: Duration) -> io::Result<()> {
    Ok(())
}

/// Whether a read has failed with `cause` because the other side's socket was closed, and not because something on the
/// way has reset the connection.
pub(crate) fn was_closed_by_owner(stream: &TcpStream, cause: &io::Error) -> bool {
    // If a write has seen the reset first, then a read finds only the end. After a FIN there is still a peer.
    cause.kind() == io::ErrorKind::UnexpectedEof && stream.peer_addr().is_ok()
}

/// Whether the other side's kernel has all that was written, or the connection is over. `None` if the system cannot tell.
pub(crate) fn is_delivered(stream: &TcpStream, is_shut_down: bool) -> Option<bool> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the call writes one `int`, to `bytes`.
    #[cfg(target_os = "linux")]
    let outcome = unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    // SAFETY: the call writes at most four bytes, which is the size of `bytes`.
    #[cfg(target_os = "macos")]
    let outcome = unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_NWRITE, (&raw mut bytes).cast(), &mut 4)
    };
    // Linux counts the FIN as a byte.
    let allowance = i32::from(is_shut_down && cfg!(target_os = "linux"));
    (outcome == 0).then(|| bytes <= allowance || stream.peer_addr().is_err())
}
