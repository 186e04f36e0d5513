use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Connection;
use super::guard::{Gate, Guard, Word, denial};
use crate::platform::os::poll::PollSet;
use crate::platform::os::socket::{self, Stream, Watch};

const MAGIC: [u8; 4] = *b"accl";
/// Of the frames that prove the secret.
const GATE_MAGIC: [u8; 4] = *b"accs";
const HEADER: usize = 8;
/// How a TLS alert and a TLS greeting start.
const TLS_STARTS: [[u8; 2]; 2] = [[0x15, 3], [0x16, 3]];

/// A non-blocking connection that carries frames: the magic, a 32-bit length and a postcard-encoded value. With a
/// secret, none goes either way until both sides have proved it.
pub(crate) struct FramedStream {
    connection: Connection,
    gate: Gate,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    held_back: Vec<u8>,
    /// Why a write failed, unless the other side hung up after its last words. A later read would not tell.
    write_error: Option<io::Error>,
    has_spoken: bool,
}

fn frame(magic: [u8; 4], value: &impl Serialize) -> impl Iterator<Item = u8> {
    let body = super::encode(value);
    magic.into_iter().chain((body.len() as u32).to_le_bytes()).chain(body)
}

impl FramedStream {
    /// The largest frame from a rank of the job. It fits the last step of an exchange in the largest job.
    pub const MEMBER_LIMIT: usize = 80 << 20;
    /// The largest frame from a stranger.
    pub const STRANGER_LIMIT: usize = 4096;

    /// `callee` is given by the side that dials.
    pub fn new(socket: Stream, guard: &Guard, callee: Option<IpAddr>) -> io::Result<Self> {
        let ((connection, gate), (incoming, held_back, write_error)) =
            (guard.wrap(socket, callee)?, Default::default());
        let outgoing = gate.first_word().iter().flat_map(|word| frame(GATE_MAGIC, word)).collect();
        Ok(Self { connection, gate, incoming, outgoing, held_back, write_error, has_spoken: false })
    }

    pub fn dial(address: SocketAddr, guard: &Guard) -> io::Result<Self> {
        Self::new(socket::dial(address, None)?, guard, Some(address.ip()))
    }

    /// A host that never answers is then given up as soon as one that stops to.
    pub fn dial_watched(address: SocketAddr, guard: &Guard, watch: Watch) -> io::Result<Self> {
        Self::new(socket::dial(address, Some(watch))?, guard, Some(address.ip()))
    }

    pub fn stream(&self) -> &TcpStream {
        self.connection.socket()
    }

    /// Nothing past the last frame has been read, so the connection can go on in another protocol.
    pub fn into_connection(self) -> Connection {
        self.connection
    }

    /// Whether the other side has begun a proof or a TLS handshake.
    pub fn has_spoken(&self) -> bool {
        #[cfg(feature = "tls")]
        if self.connection.tls.as_ref().is_some_and(|tls| tls.has_begun()) {
            return true;
        }
        self.has_spoken
    }

    pub fn has_unsent(&self) -> bool {
        !(self.outgoing.is_empty() && self.held_back.is_empty())
    }

    /// Queues a frame and writes what the socket will take. A broken connection shows when reading, where it
    /// comes after whatever the peer said last.
    pub fn send(&mut self, value: &impl Serialize) {
        if self.gate.is_open() { &mut self.outgoing } else { &mut self.held_back }.extend(frame(MAGIC, value));
        let _ = self.flush();
    }

    /// Returns whether everything that may go has been written.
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
            let limit = if self.gate.is_open() { limit } else { Self::STRANGER_LIMIT };
            let Some(bytes) = self.read_frame(limit)? else { return Ok(None) };
            let (is_word, body) = (bytes.starts_with(&GATE_MAGIC), &bytes[HEADER..]);
            if !is_word && self.gate.is_open() {
                return super::decode(body).map(Some).ok_or(ErrorKind::InvalidData.into());
            }
            let word = super::decode(body).filter(|_| is_word).ok_or_else(denial);
            let answer = word.and_then(|word| self.gate.hear(word)).map_err(|_| self.refuse())?;
            self.has_spoken = true;
            self.outgoing.extend(answer.iter().flat_map(|word| frame(GATE_MAGIC, word)));
            if self.gate.is_open() {
                self.outgoing.append(&mut self.held_back);
            }
        }
    }

    /// Says so first, since the other side may be a rank with a wrong setting.
    fn refuse(&mut self) -> io::Error {
        self.outgoing.extend(frame(GATE_MAGIC, &Word::Refusal));
        let _ = self.flush();
        socket::discard_input(self.stream());
        denial()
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
                [MAGIC, GATE_MAGIC].iter().any(|magic| magic.starts_with(&self.incoming[..have.min(MAGIC.len())]));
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
