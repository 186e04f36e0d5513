//! Non-blocking TCP sockets.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // Lets a job listen on a port that the last one left in TIME_WAIT, or that a launcher has reserved.
    socket.set_reuse_address(true)?;
    Ok(socket)
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = open(address)?;
    socket.bind(&address.into())?;
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

/// Starts to connect. Until that is done, reads and writes would block; if it fails, they give the reason.
pub(crate) fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = open(address)?;
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    // With nothing listening on a local port, the kernel may pick that same port and connect the socket to itself.
    if socket.local_addr()?.as_socket() == Some(address) {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(socket.into())
}

/// Has the kernel report a silent host within about 20 s. A stopped or busy process still answers, through its kernel.
pub(crate) fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(Duration::from_secs(5)).with_interval(Duration::from_secs(3)),
    )?;
    socket.set_tcp_user_timeout(Some(Duration::from_secs(20)))
}

/// Writes without raising SIGPIPE, which `write_vectored` would.
pub(crate) fn send(stream: &TcpStream, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
    match pieces {
        [only] => SockRef::from(stream).send_with_flags(only, libc::MSG_NOSIGNAL),
        _ => SockRef::from(stream).send_vectored_with_flags(pieces, libc::MSG_NOSIGNAL),
    }
}

/// Loopback has no congestion to control, and an algorithm that paces its packets, such as BBR, only slows it down.
#[cfg(feature = "tcp")]
pub(crate) fn tune_for_data(stream: &TcpStream) {
    if stream.peer_addr().is_ok_and(|address| address.ip().is_loopback()) {
        let _ = SockRef::from(stream).set_tcp_congestion(b"reno");
    }
}

/// Whether an error means that this process, rather than the network or the peer, is short of something.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS))
}

/// Reads and drops what has arrived, up to a bound, so that closing sends a FIN and not a reset.
pub(crate) fn discard_input(mut stream: &TcpStream) {
    let mut bin = [0; 16 << 10];
    for _ in 0..1024 {
        if !matches!(io::Read::read(&mut stream, &mut bin), Ok(1..)) {
            return;
        }
    }
}
