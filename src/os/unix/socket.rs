use std::io;
use std::net::{SocketAddr, TcpStream};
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

#[cfg(target_os = "linux")]
pub(crate) fn limit_resending(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    SockRef::from(stream).set_tcp_user_timeout(Some(limit))
}

#[cfg(target_os = "macos")]
pub(crate) fn limit_resending(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    const TCP_RXT_CONNDROPTIME: i32 = 0x80;
    let (socket, seconds) = (std::os::fd::AsRawFd::as_raw_fd(stream), limit.as_secs() as i32);
    // SAFETY: it reads the one number.
    match unsafe { libc::setsockopt(socket, libc::IPPROTO_TCP, TCP_RXT_CONNDROPTIME, (&raw const seconds).cast(), 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether an error means that this process, rather than the network or the peer, is short of something.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// There is no need to: last words stay readable after a reset.
pub(crate) fn await_hang_ups<'a>(_: impl Iterator<Item = &'a TcpStream>, _: Duration) {}
