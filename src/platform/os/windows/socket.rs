//! The socket options and error codes of Windows.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::windows::io::AsRawSocket;
use std::ptr::null_mut;
use std::sync::Once;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};
use windows_sys::Win32::Networking::WinSock::{
    IOC_IN, IOC_VENDOR, IPPROTO_TCP, TCP_MAXRT, WSADATA, WSAEMFILE, WSAENOBUFS, WSAIoctl, WSAStartup, setsockopt,
};

/// `SOMAXCONN_HINT(65535)`. Plain `SOMAXCONN` is about 200, and a caller past that is refused as if we were dead.
pub(crate) const BACKLOG: i32 = -65535;
pub(crate) const SEND_FLAGS: i32 = 0;

/// Creates a non-blocking socket. It does not set `SO_REUSEADDR`, which on Windows would let two jobs listen on one
/// port, and is not needed for a port in `TIME_WAIT`.
pub(crate) fn create(address: SocketAddr) -> io::Result<Socket> {
    // This start-up is never undone. The last `WSACleanup`, as when Rust's `main` returns, would drop what closed
    // sockets have yet to send.
    static STARTED: Once = Once::new();
    // SAFETY: the call only writes to the struct that it is given.
    STARTED.call_once(|| _ = unsafe { WSAStartup(0x202, &mut WSADATA::default()) });
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true).map(|()| socket)
}

pub(crate) fn start_connecting(stream: &TcpStream, address: SocketAddr) -> io::Result<()> {
    if address.ip().is_loopback() {
        fail_fast_on_refusal(stream);
    }
    match SockRef::from(stream).connect(&address.into()) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
        outcome => outcome,
    }
}

/// Makes a refused connection fail at once. Windows otherwise retries it for two seconds, and a refusal is what
/// confirms that a rank is dead.
fn fail_fast_on_refusal(stream: &TcpStream) {
    const SIO_TCP_INITIAL_RTO: u32 = IOC_IN | IOC_VENDOR | 17;
    /// `TCP_INITIAL_RTO_PARAMETERS`, with `TCP_INITIAL_RTO_UNSPECIFIED_RTT` and `TCP_INITIAL_RTO_NO_SYN_RETRANSMISSIONS`.
    static PARAMETERS: [u16; 2] = [0xffff, 0xfe];
    let (socket, input, mut written) = (stream.as_raw_socket() as _, PARAMETERS.as_ptr().cast(), 0);
    // SAFETY: the call reads the four bytes of `PARAMETERS`, has no output buffer, and is done when it returns.
    unsafe { WSAIoctl(socket, SIO_TCP_INITIAL_RTO, input, 4, null_mut(), 0, &mut written, null_mut(), None) };
}

/// Makes the kernel drop the connection once data has gone unacknowledged for `limit`.
pub(crate) fn limit_resending(stream: &TcpStream, limit: Duration) -> io::Result<()> {
    let seconds = limit.as_secs().min(i32::MAX as u64) as u32;
    // SAFETY: the call reads four bytes, which is the size of `seconds`.
    match unsafe { setsockopt(stream.as_raw_socket() as _, IPPROTO_TCP, TCP_MAXRT, (&raw const seconds).cast(), 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Whether an error means that this process, rather than the network or the peer, is short of something.
pub(crate) fn is_exhaustion(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(WSAEMFILE | WSAENOBUFS))
}

/// Makes the kernel retransmit for at least this long. By default, Windows gives up after about 20 s.
pub(crate) fn keep_resending(stream: &TcpStream, at_least: Duration) -> io::Result<()> {
    limit_resending(stream, at_least.max(Duration::from_secs(60)))
}

/// Whether a read has failed with `cause` because the other side's socket was closed. Windows resets the connections of
/// a process that is killed, which only within one host can be told from a firewall's doing.
pub(crate) fn was_closed_by_owner(stream: &TcpStream, cause: &io::Error) -> bool {
    let is_remote = matches!((stream.local_addr(), stream.peer_addr()), (Ok(own), Ok(peer)) if own.ip() != peer.ip());
    cause.kind() == ErrorKind::UnexpectedEof || (cause.kind() == ErrorKind::ConnectionReset && !is_remote)
}

/// Always `None`, since Windows does not tell whether data was delivered. Knowing would not be enough either: a reset
/// makes Windows drop what has arrived and is still unread.
pub(crate) fn is_delivered(_: &TcpStream, _: bool) -> Option<bool> {
    None
}
