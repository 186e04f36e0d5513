//! Sends and receives serialised messages over a connection, once it is authenticated.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Connection;
use super::auth::{AuthMessage, Authenticator, Handshake, auth_error};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, ConnectedSocket, Keepalive};

const MAGIC: [u8; 4] = *b"accl";
/// Starts the frames of the handshake, in place of `MAGIC`.
const AUTH_MAGIC: [u8; 4] = *b"accs";
const HEADER: usize = 8;
/// The first bytes of a TLS alert and of a TLS hello, which show that only the other side uses TLS.
const TLS_STARTS: [[u8; 2]; 2] = [[0x15, 3], [0x16, 3]];

/// A non-blocking connection that carries frames: the magic, a 32-bit length and a postcard-encoded value. If there is
/// a secret, no frame but the handshake's is sent or accepted until both sides have proved it.
pub(crate) struct FramedStream {
    connection: Connection,
    handshake: Handshake,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    /// The frames that wait for the handshake to finish.
    deferred: Vec<u8>,
    /// Why a write has failed, kept because a later read would not report it. A hang-up is not kept, so that the other
    /// side's last frames can still be read.
    write_error: Option<io::Error>,
    has_begun_handshake: bool,
}

fn frame(magic: [u8; 4], value: &impl Serialize) -> impl Iterator<Item = u8> {
    let body = super::encode(value);
    magic.into_iter().chain((body.len() as u32).to_le_bytes()).chain(body)
}

impl FramedStream {
    /// The largest frame from a rank of the job. It fits the last step of an exchange in the largest job.
    pub const MEMBER_LIMIT: usize = 80 << 20;
    /// The largest frame from a peer that has not yet shown that it is a rank of the job.
    pub const UNTRUSTED_LIMIT: usize = 4096;

    /// Wraps a new socket. The caller passes the `callee`'s address, and the callee `None`.
    pub fn new(socket: ConnectedSocket, auth: &Authenticator, callee: Option<IpAddr>) -> io::Result<Self> {
        let ((connection, handshake), (incoming, deferred, write_error)) =
            (auth.wrap(socket, callee)?, Default::default());
        let outgoing = handshake.first_message().iter().flat_map(|message| frame(AUTH_MAGIC, message)).collect();
        Ok(Self { connection, handshake, incoming, outgoing, deferred, write_error, has_begun_handshake: false })
    }

    pub fn dial(address: SocketAddr, auth: &Authenticator) -> io::Result<Self> {
        Self::new(socket::dial(address, None)?, auth, Some(address.ip()))
    }

    /// Dials with keepalive set from the start, so that a host that never answers is given up as soon as one that stops
    /// answering would be.
    pub fn dial_with_keepalive(address: SocketAddr, auth: &Authenticator, keepalive: Keepalive) -> io::Result<Self> {
        Self::new(socket::dial(address, Some(keepalive))?, auth, Some(address.ip()))
    }

    pub fn stream(&self) -> &TcpStream {
        self.connection.socket()
    }

    /// Gives up the framing. Nothing past the last frame has been read, so the connection can go on in another
    /// protocol.
    pub fn into_connection(self) -> Connection {
        self.connection
    }

    /// Whether the other side has begun a proof or a TLS handshake.
    pub fn has_begun_handshake(&self) -> bool {
        #[cfg(feature = "tls")]
        if self.connection.tls.as_ref().is_some_and(|tls| tls.has_begun()) {
            return true;
        }
        self.has_begun_handshake
    }

    pub fn has_unsent(&self) -> bool {
        !(self.outgoing.is_empty() && self.deferred.is_empty())
    }

    /// Queues a frame and writes what the socket will take. A broken connection shows when reading, where it
    /// comes after whatever the peer said last.
    pub fn send(&mut self, value: &impl Serialize) {
        if self.handshake.is_done() { &mut self.outgoing } else { &mut self.deferred }.extend(frame(MAGIC, value));
        let _ = self.flush();
    }

    /// Writes queued frames. Returns whether all are written, not counting those that wait for the handshake.
    pub fn flush(&mut self) -> io::Result<bool> {
        while !self.outgoing.is_empty() {
            match self.connection.write(&[IoSlice::new(&self.outgoing)]) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) if is_transient(&error) => return Ok(false),
                Err(error) => {
                    self.outgoing.clear();
                    let kind = error.kind();
                    let is_hang_up = matches!(kind, ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
                    self.write_error = self.write_error.take().or((!is_hang_up).then_some(error));
                    return Err(kind.into());
                }
            }
        }
        Ok(true)
    }

    /// The next frame, if all of it has arrived. Junk is `InvalidData`, a closed connection `UnexpectedEof`, and a
    /// failed proof `PermissionDenied`.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        loop {
            let _ = self.flush();
            self.write_error.take().map_or(Ok(()), Err)?;
            let limit = if self.handshake.is_done() { limit } else { Self::UNTRUSTED_LIMIT };
            let Some(bytes) = self.read_frame(limit)? else { return Ok(None) };
            let (is_auth, body) = (bytes.starts_with(&AUTH_MAGIC), &bytes[HEADER..]);
            if !is_auth && self.handshake.is_done() {
                return super::decode(body).map(Some).ok_or(ErrorKind::InvalidData.into());
            }
            let message = super::decode(body).filter(|_| is_auth).ok_or_else(auth_error);
            let answer = message.and_then(|message| self.handshake.handle(message)).map_err(|_| self.refuse())?;
            self.has_begun_handshake = true;
            self.outgoing.extend(answer.iter().flat_map(|message| frame(AUTH_MAGIC, message)));
            if self.handshake.is_done() {
                self.outgoing.append(&mut self.deferred);
            }
        }
    }

    /// Tells the other side that it is refused, since it may be a rank with a wrong setting, and returns the error.
    fn refuse(&mut self) -> io::Error {
        self.outgoing.extend(frame(AUTH_MAGIC, &AuthMessage::Refusal));
        let _ = self.flush();
        socket::discard_input(self.stream());
        auth_error()
    }

    fn read_frame(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        loop {
            let have = self.incoming.len();
            if TLS_STARTS.iter().any(|start| self.incoming.starts_with(start)) {
                return Err(self.refuse());
            }
            let length = self.incoming.get(MAGIC.len()..).and_then(|rest| rest.first_chunk());
            let length = length.map(|&bytes| u32::from_le_bytes(bytes) as usize);
            let is_framed =
                [MAGIC, AUTH_MAGIC].iter().any(|magic| magic.starts_with(&self.incoming[..have.min(MAGIC.len())]));
            if !is_framed || length.is_some_and(|length| length > limit) {
                return Err(ErrorKind::InvalidData.into());
            }
            let need = HEADER + length.unwrap_or(0);
            if have == need {
                return Ok(Some(std::mem::take(&mut self.incoming)));
            }
            let mut piece = [0; 4096];
            let wanted = (need - have).min(piece.len());
            match self.connection.read(&mut [IoSliceMut::new(&mut piece[..wanted])]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.incoming.extend_from_slice(&piece[..count]),
                Err(error) if is_transient(&error) => return Ok(None),
                Err(error) => return Err(error),
            }
        }
    }

    /// As [`receive`](Self::receive), but sleeps for the frame until `deadline`.
    pub fn receive_by<T: DeserializeOwned>(&mut self, limit: usize, deadline: Instant) -> io::Result<Option<T>> {
        let mut poll = PollSet::default();
        loop {
            let value = self.receive(limit)?;
            let left = deadline.saturating_duration_since(Instant::now());
            if value.is_some() || left.is_zero() {
                return Ok(value);
            }
            poll.clear();
            self.watch(&mut poll);
            poll.wait(Some(left));
        }
    }

    pub fn watch(&self, poll: &mut PollSet) -> usize {
        self.connection.watch(poll, true, !self.outgoing.is_empty() || self.write_error.is_some())
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
