//! Everything in the command that differs between operating systems: [`RankProcesses`], which starts and kills the ranks,
//! signals, exit statuses, pinning, and reserving the master port. `unix.rs` and `windows.rs` export the same names.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;
#[cfg(target_os = "linux")]
mod topology;

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

pub use self::system::{
    RankProcesses, Signal, describe_failure, describe_signal, guard, is_stopped, memory_bytes, place_ranks,
    watch_signals,
};

/// Finds a port that rank 0 can listen on, and that nobody else is given while the socket lives.
#[cfg(target_os = "linux")]
pub fn reserve_port() -> io::Result<(Socket, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())?;
    socket.set_reuse_address(true)?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((socket, port))
}

/// Finds a port that rank 0 can listen on. Outside Linux, holding the TCP port would keep rank 0 from binding it. So this
/// picks a port below the ephemeral range, and keeps other launchers off it by holding the UDP port of the same number.
#[cfg(not(target_os = "linux"))]
pub fn reserve_port() -> io::Result<(Socket, u16)> {
    let bind = |kind, port| {
        let socket = Socket::new(Domain::IPV4, kind, None)?;
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], port)).into()).map(|()| socket)
    };
    let start = getrandom::u32().unwrap_or(0) % 10_000;
    let mut ports = (0..10_000).map(|step| (20_000 + (start + step) % 10_000) as u16);
    let claim = |port| bind(Type::DGRAM, port).and_then(|udp| bind(Type::STREAM, port).map(|_| (udp, port))).ok();
    ports.find_map(claim).ok_or(io::ErrorKind::AddrInUse.into())
}
