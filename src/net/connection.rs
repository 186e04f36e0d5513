use std::io::{self, IoSlice, IoSliceMut};
use std::net::TcpStream;

#[cfg(feature = "tls")]
use super::tls::Session;
use crate::os::poll::PollSet;
use crate::os::socket::{self, Stream};

/// A non-blocking stream of bytes, in TLS or not.
pub(crate) struct Connection {
    socket: Stream,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Box<Session>>,
}

impl Connection {
    pub(super) fn plain(socket: Stream) -> Self {
        Self {
            socket,
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    #[inline]
    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Bytes that count as written are with the kernel. After `WouldBlock`, the next write must start with the same ones.
    #[inline]
    pub fn write(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.write(&self.socket, pieces);
        }
        socket::send(&self.socket, pieces)
    }

    #[inline]
    pub fn read(&mut self, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.read(&self.socket, pieces);
        }
        socket::receive(&self.socket, pieces)
    }

    /// Adds the socket to `poll`, and returns its position there.
    pub fn watch(&self, poll: &mut PollSet, reads: bool, writes: bool) -> usize {
        #[cfg(feature = "tls")]
        let (reads, writes) = self.tls.as_ref().map_or((reads, writes), |tls| tls.interest(reads, writes));
        poll.add(self.socket(), reads, writes)
    }
}
