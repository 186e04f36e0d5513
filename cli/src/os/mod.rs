//! Everything that differs between operating systems.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod system;

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

pub use self::system::{Family, Signal, describe_failure, describe_signal, guard, memory_bytes, watch_signals};

/// Finds a free port. While the socket lives, Linux gives the port to nobody else, but rank 0 can still bind it. Other
/// systems would not let it, so there the port is let go.
pub fn reserve_port() -> io::Result<(Option<Socket>, u16)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into())?;
    socket.set_reuse_address(true)?;
    let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
    Ok((cfg!(target_os = "linux").then_some(socket), port))
}
