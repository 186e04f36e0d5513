//! Breaks this process's own TCP connections under the library, as a network would.

use std::fs;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd};

use socket2::{SockFilter, SockRef, Socket};

use super::LinkFault;

pub struct Link {
    socket: Socket,
    ends: (SocketAddr, SocketAddr),
}

/// Returns every TCP connection that this process has open.
pub fn all() -> Vec<Link> {
    let numbers =
        fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let link = |number| {
        // SAFETY: the descriptor is only duplicated, which fails if it has been closed meanwhile.
        let socket = SockRef::from(&unsafe { BorrowedFd::borrow_raw(number) }).try_clone().ok()?;
        let ends = (socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?);
        Some(Link { socket, ends })
    };
    numbers.collect::<Vec<_>>().into_iter().filter_map(link).collect()
}

impl Link {
    pub fn apply(&self, fault: LinkFault) {
        match fault {
            LinkFault::Close => drop(self.socket.shutdown(std::net::Shutdown::Both)),
            // The one instruction is "return 0", which keeps no byte of any packet.
            LinkFault::DropPackets => self.socket.attach_filter(&[SockFilter::new(0x06, 0, 0, 0)]).unwrap(),
            LinkFault::Reset => {
                let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
                // Connecting to an unspecified address resets the connection.
                // SAFETY: the pointer and the length are those of `nowhere`.
                unsafe { libc::connect(self.socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
            }
        }
    }

    /// Returns the bytes that have arrived and have not been read.
    #[cfg(feature = "tls")]
    pub fn peek(&self) -> Vec<u8> {
        let mut bytes = vec![0; 4096];
        let count = std::net::TcpStream::from(self.socket.try_clone().unwrap()).peek(&mut bytes).unwrap_or(0);
        bytes[..count].to_vec()
    }

    /// Returns the index, in `processes`, of the process that has the connection's other end.
    pub fn far_end(&self, processes: &[u32]) -> Option<usize> {
        let (table, ports) = (fs::read_to_string("/proc/self/net/tcp").ok()?, [self.ends.1.port(), self.ends.0.port()]);
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let mut rows =
            rows.filter(|row| [0, 1].iter().all(|&end| row[1 + end].ends_with(&format!(":{:04X}", ports[end]))));
        let name = format!("socket:[{}]", rows.find(|row| row[9] != "0")?[9]);
        processes.iter().position(|process| {
            let entries = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
            entries.filter_map(|entry| fs::read_link(entry.path()).ok()).any(|target| target.as_os_str() == &*name)
        })
    }
}
