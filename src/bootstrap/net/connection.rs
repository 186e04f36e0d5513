//! A non-blocking TCP connection with optional TLS, and the means to close it from another thread.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

#[cfg(feature = "tls")]
use super::tls::Session;
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, ConnectedSocket};

struct Shared {
    socket: ConnectedSocket,
    /// Whether a [`Closer`] may have discarded input, which would leave a gap in what is read after it.
    is_closing: AtomicBool,
}

/// Ends a connection from another thread. The socket stays open until both this and the connection are dropped.
pub(crate) struct Closer(Arc<Shared>);

impl Closer {
    pub fn stop_writing(&self) {
        let _ = self.0.socket.shutdown(Shutdown::Write);
    }

    /// Ends reading and writing. Returns whether the socket can be dropped without losing what was written; until then,
    /// call it again. Input that arrives at a dropped socket resets the connection, which discards unsent output too.
    pub fn close(&self) -> bool {
        self.0.is_closing.store(true, Ordering::SeqCst);
        self.stop_writing();
        let may_get_more = socket::discard_input(&self.0.socket);
        socket::is_delivered(&self.0.socket, true).unwrap_or(!may_get_more)
    }
}

/// A non-blocking stream of bytes, in TLS or not.
pub(crate) struct Connection {
    shared: Arc<Shared>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Box<Session>>,
}

impl Connection {
    pub(super) fn plain(socket: ConnectedSocket) -> Self {
        Self {
            shared: Arc::new(Shared { socket, is_closing: AtomicBool::new(false) }),
            #[cfg(feature = "tls")]
            tls: None,
        }
    }

    #[inline]
    pub fn socket(&self) -> &TcpStream {
        &self.shared.socket
    }

    pub fn closer(&self) -> Closer {
        Closer(Arc::clone(&self.shared))
    }

    /// Writes what the socket will take. Bytes that are reported as written have reached the kernel. After
    /// `WouldBlock`, the next write must start with the same bytes.
    #[inline]
    pub fn write(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.write(&self.shared.socket, pieces);
        }
        socket::send(self.socket(), pieces)
    }

    #[inline]
    pub fn read(&mut self, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        #[cfg(feature = "tls")]
        if let Some(tls) = &mut self.tls {
            return tls.read(&self.shared.socket, pieces);
        }
        let read = socket::receive(self.socket(), pieces);
        // A `Closer` may have discarded input before this read. TLS detects such a gap by itself.
        if self.shared.is_closing.load(Ordering::SeqCst) { Err(io::ErrorKind::NotConnected.into()) } else { read }
    }

    /// Adds the socket to `poll`, and returns its position there.
    pub fn watch(&self, poll: &mut PollSet, reads: bool, writes: bool) -> usize {
        #[cfg(feature = "tls")]
        let (reads, writes) = self.tls.as_ref().map_or((reads, writes), |tls| tls.interest(reads, writes));
        poll.add(self.socket(), reads, writes)
    }
}
