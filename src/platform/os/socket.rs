//! Non-blocking TCP sockets, which report errors on every system as they do on Linux.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use super::fork::TrackedSocket;
pub(crate) use super::system::socket::{is_delivered, is_exhaustion, was_closed_by_owner};
use super::system::{poll, socket as system};

/// The most bytes to pass to one read or write. macOS refuses 2 GiB, and Windows would buffer all of it.
#[cfg(feature = "tcp")]
pub(crate) const LONGEST_PIECE: usize = 16 << 20;

pub(crate) type ConnectedSocket = TrackedSocket<TcpStream>;
pub(crate) type ListeningSocket = TrackedSocket<TcpListener>;

pub(crate) fn listen(address: SocketAddr) -> io::Result<ListeningSocket> {
    let listening = ListeningSocket::open(|| system::create(address).map(Into::into))?;
    SockRef::from(&*listening).bind(&address.into())?;
    SockRef::from(&*listening).listen(system::BACKLOG)?;
    Ok(listening)
}

pub(crate) fn accept(listening: &ListeningSocket) -> io::Result<ConnectedSocket> {
    TrackedSocket::open(|| SockRef::from(&**listening).accept().map(|(stream, _)| stream.into()))
}

/// Starts to connect. Until that is done, reads and writes would block; if it fails, they give the reason. Keepalive is
/// set first, since Windows refuses to set it on a socket that is connecting.
pub(crate) fn dial(address: SocketAddr, keepalive: Option<Keepalive>) -> io::Result<ConnectedSocket> {
    let stream = ConnectedSocket::open(|| system::create(address).map(Into::into))?;
    stream.set_nodelay(true)?;
    let _ = keepalive.map(|how| set_keepalive(&stream, how));
    system::start_connecting(&stream, address)?;
    // With nothing listening on a local port, the kernel may pick that same port and connect the socket to itself.
    if stream.local_addr().is_ok_and(|own| own == address) {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

/// Whether the connection is established. This polls, since Windows gives a peer's address while still connecting.
pub(crate) fn is_connected(stream: &TcpStream) -> bool {
    let mut entries = [poll::entry(stream, false, true)];
    poll::wait(&mut entries, Some(Duration::ZERO));
    entries[0].revents == entries[0].events
}

/// The TCP keepalive policy, which says when the kernel drops a connection to a silent host. A stopped or busy process
/// is not silent, since its kernel still answers.
#[derive(Clone, Copy)]
pub(crate) enum Keepalive {
    /// Drops the connection after about this long.
    Control(Duration),
    /// Keeps the connection for at least this long, and never drops it because the receiver's window is full.
    Data(Duration),
}

pub(crate) fn set_keepalive(stream: &TcpStream, keepalive: Keepalive) -> io::Result<()> {
    /// The longest keepalive interval that Linux accepts.
    const LONGEST_INTERVAL: Duration = Duration::from_secs(32767);
    /// An idle data link is probed at least this often, so that no firewall forgets it.
    const DATA_IDLE: Duration = Duration::from_secs(15);
    let (idle, interval, retries) = match keepalive {
        Keepalive::Control(limit) => {
            let quarter = (limit / 4).max(Duration::from_secs(1));
            (quarter, quarter, 3)
        }
        Keepalive::Data(limit) => (DATA_IDLE, (limit / 4).max(DATA_IDLE), 9),
    };
    let probes =
        TcpKeepalive::new().with_time(idle.min(LONGEST_INTERVAL)).with_interval(interval.min(LONGEST_INTERVAL));
    SockRef::from(stream).set_tcp_keepalive(&probes.with_retries(retries))?;
    match keepalive {
        Keepalive::Control(limit) => system::limit_resending(stream, limit),
        Keepalive::Data(limit) => system::keep_resending(stream, limit.saturating_mul(2)),
    }
}

/// Sets whether closing the socket, also by the death of this process, resets the connection instead of sending a FIN.
pub(crate) fn reset_on_close(stream: &TcpStream, resets: bool) {
    let _ = SockRef::from(stream).set_linger(resets.then_some(Duration::ZERO));
}

/// Writes without raising SIGPIPE, which `write_vectored` would.
#[inline]
pub(crate) fn send(stream: &TcpStream, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
    match pieces {
        [only] => SockRef::from(stream).send_with_flags(only, system::SEND_FLAGS),
        _ => SockRef::from(stream).send_vectored_with_flags(pieces, system::SEND_FLAGS),
    }
    .map_err(|error| explain(stream, error))
}

#[inline]
pub(crate) fn receive(mut stream: &TcpStream, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
    match pieces {
        [only] => stream.read(only),
        _ => stream.read_vectored(pieces),
    }
    .map_err(|error| explain(stream, error))
}

/// Turns an error into the one that Linux would give. Other systems say "not connected" both while connecting and after
/// that has failed. A write after a refused connection may also look like a reset, and the difference matters because
/// only a refusal confirms that a rank is dead.
#[inline]
fn explain(stream: &TcpStream, error: io::Error) -> io::Error {
    if cfg!(target_os = "linux") {
        return error;
    }
    let error = match error.kind() {
        ErrorKind::NotConnected => stream.take_error().unwrap_or_else(Some).unwrap_or(ErrorKind::WouldBlock.into()),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => stream.take_error().ok().flatten().unwrap_or(error),
        _ => error,
    };
    // Windows reports a write that was answered with a reset as an abort.
    if error.kind() == ErrorKind::ConnectionAborted { ErrorKind::ConnectionReset.into() } else { error }
}

/// Chooses plain congestion control for loopback, where an algorithm that paces its packets, such as BBR, only slows
/// the data down.
#[cfg(feature = "tcp")]
pub(crate) fn tune_for_data(stream: &TcpStream) {
    if stream.peer_addr().is_ok_and(|address| address.ip().is_loopback()) {
        #[cfg(target_os = "linux")]
        let _ = SockRef::from(stream).set_tcp_congestion(b"reno");
    }
}

/// What the kernel knows about the sending side of a connection.
#[cfg(feature = "tcp")]
#[derive(Clone, Copy, Default)]
pub(crate) struct SendState {
    /// The path's round trip, without the time spent in queues.
    pub round_trip: Duration,
    /// The bytes per second that the peer has lately acknowledged.
    pub rate: u64,
    /// The bytes that congestion control and the receiver allow to be under way.
    pub window: usize,
    /// About how many bytes have been written and not yet acknowledged.
    pub queued: usize,
}

#[cfg(all(feature = "tcp", target_os = "linux"))]
pub(crate) fn send_state(stream: &TcpStream) -> SendState {
    use std::os::fd::AsRawFd;
    // SAFETY: the structure holds only integers.
    let (mut info, mut length) = (unsafe { std::mem::zeroed::<libc::tcp_info>() }, size_of::<libc::tcp_info>() as _);
    // SAFETY: the call writes at most `length` bytes. What it fails to fill in stays zero.
    unsafe {
        libc::getsockopt(stream.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length)
    };
    let bytes = |packets: u32| packets as usize * info.tcpi_snd_mss as usize;
    SendState {
        round_trip: Duration::from_micros(info.tcpi_min_rtt.min(info.tcpi_rtt).into()),
        rate: info.tcpi_delivery_rate,
        window: bytes(info.tcpi_snd_cwnd).min(info.tcpi_snd_wnd as usize),
        queued: bytes(info.tcpi_unacked) + info.tcpi_notsent_bytes as usize,
    }
}

/// Only Linux tells the state, so elsewhere every path seems short.
#[cfg(all(feature = "tcp", not(target_os = "linux")))]
pub(crate) fn send_state(_: &TcpStream) -> SendState {
    SendState::default()
}

/// Lets the receive buffer hold `bytes` at once, as far as the system's limit allows, and still grow by itself.
/// `SO_RCVBUF` would stop that growth, and has a far lower limit. But Linux enlarges the buffer to hold a socket's
/// low-water mark, and does not shrink it when the mark is lowered again.
#[cfg(all(feature = "tcp", target_os = "linux"))]
pub(crate) fn widen_receive_buffer(stream: &TcpStream, bytes: usize) {
    use std::os::fd::AsRawFd;
    for mark in [bytes as libc::c_int, 1] {
        // SAFETY: the call reads four bytes, which is the size of `mark`.
        unsafe {
            libc::setsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const mark).cast(), 4)
        };
    }
}

#[cfg(all(feature = "tcp", not(target_os = "linux")))]
pub(crate) fn widen_receive_buffer(_: &TcpStream, _: usize) {}

/// Reads and drops what has arrived, up to a bound, so that closing sends a FIN and not a reset. Returns whether more
/// may come.
pub(crate) fn discard_input(mut stream: &TcpStream) -> bool {
    let mut bin = [0; 16 << 10];
    let last = (0..1024).map(|_| stream.read(&mut bin)).find(|read| !matches!(read, Ok(1..)));
    last.is_none_or(|read| read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock))
}
