//! Non-blocking TCP sockets.

use std::io::{self, IoSlice};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::fork::Private;

pub(crate) type Stream = Private<TcpStream>;
pub(crate) type Listener = Private<TcpListener>;

fn open<S: AsFd + From<Socket>>(address: SocketAddr) -> io::Result<Private<S>> {
    let create = || Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None).map(S::from);
    let socket = Private::open(create)?;
    // Lets a job listen on a port that the last one left in TIME_WAIT, or that a launcher has reserved.
    SockRef::from(&socket).set_reuse_address(true)?;
    Ok(socket)
}

pub(crate) fn listen(address: SocketAddr) -> io::Result<Listener> {
    let listener = open(address)?;
    SockRef::from(&listener).bind(&address.into())?;
    SockRef::from(&listener).listen(i32::MAX)?;
    Ok(listener)
}

pub(crate) fn accept(listener: &Listener) -> io::Result<Stream> {
    Private::open(|| listener.accept().map(|(stream, _)| stream))
}

/// Starts to connect. Until that is done, reads and writes would block; if it fails, they give the reason.
pub(crate) fn dial(address: SocketAddr) -> io::Result<Stream> {
    let stream: Stream = open(address)?;
    stream.set_nodelay(true)?;
    match SockRef::from(&stream).connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
        _ => {}
    }
    // With nothing listening on a local port, the kernel may pick that same port and connect the socket to itself.
    if stream.local_addr()? == address {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

/// Has the kernel report a silent host within about 20 s. A stopped or busy process still answers, through its kernel.
pub(crate) fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    keep_data_alive(stream)?;
    SockRef::from(stream).set_tcp_user_timeout(Some(Duration::from_secs(20)))
}

/// As [`keep_alive`], but only while nothing is waiting to be sent: a receiver may leave its window shut for any time.
pub(crate) fn keep_data_alive(stream: &TcpStream) -> io::Result<()> {
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(5)).with_interval(Duration::from_secs(3));
    SockRef::from(stream).set_tcp_keepalive(&probes.with_retries(5))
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
