use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::os::poll::PollSet;
use crate::os::socket::{self, Stream};

const MAGIC: [u8; 4] = *b"accl";
const HEADER: usize = 8;

/// A non-blocking connection that carries frames: the magic, a 32-bit length and a postcard-encoded value.
pub(crate) struct Channel {
    stream: Stream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Channel {
    /// The largest frame from a rank of the job. It fits the last step of an exchange in the largest job.
    pub const MEMBER_LIMIT: usize = 80 << 20;
    /// The largest frame from a stranger.
    pub const STRANGER_LIMIT: usize = 4096;

    pub fn new(stream: Stream) -> Self {
        Self { stream, incoming: Vec::new(), outgoing: Vec::new() }
    }

    pub fn dial(address: SocketAddr) -> io::Result<Self> {
        socket::dial(address).map(Self::new)
    }

    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Nothing past the last frame has been read, so the stream can go on in another protocol.
    pub fn into_stream(self) -> Stream {
        self.stream
    }

    /// Queues a frame and writes what the socket will take. A broken connection shows when reading, where it
    /// comes after whatever the peer said last.
    pub fn send(&mut self, value: &impl Serialize) {
        let body = super::encode(value);
        self.outgoing.extend(MAGIC.into_iter().chain((body.len() as u32).to_le_bytes()).chain(body));
        let _ = self.flush();
    }

    /// Returns whether everything queued has been written.
    pub fn flush(&mut self) -> io::Result<bool> {
        while !self.outgoing.is_empty() {
            match socket::send(&self.stream, &[IoSlice::new(&self.outgoing)]) {
                Ok(written) => drop(self.outgoing.drain(..written)),
                Err(error) if is_transient(&error) => return Ok(false),
                Err(error) => {
                    self.outgoing.clear();
                    return Err(error);
                }
            }
        }
        Ok(true)
    }

    /// The next frame, if all of it has arrived. Junk is `InvalidData`, and a closed connection `UnexpectedEof`.
    pub fn receive<T: DeserializeOwned>(&mut self, limit: usize) -> io::Result<Option<T>> {
        let _ = self.flush();
        loop {
            let have = self.incoming.len();
            if !MAGIC.starts_with(&self.incoming[..have.min(MAGIC.len())]) {
                return Err(ErrorKind::InvalidData.into());
            }
            let length = self.incoming.get(MAGIC.len()..).and_then(|rest| rest.first_chunk());
            let length = length.map(|&bytes| u32::from_le_bytes(bytes) as usize);
            if length.is_some_and(|length| length > limit) {
                return Err(ErrorKind::InvalidData.into());
            }
            let need = HEADER + length.unwrap_or(0);
            if have == need {
                let value = super::decode(&std::mem::take(&mut self.incoming)[HEADER..]);
                return value.map(Some).ok_or(ErrorKind::InvalidData.into());
            }
            let mut piece = [0; 4096];
            let wanted = (need - have).min(piece.len());
            match (&*self.stream).read(&mut piece[..wanted]) {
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
        poll.add(&self.stream, true, !self.outgoing.is_empty())
    }

    /// Discards unread input, since closing on top of it would reset the connection and drop our own last words.
    pub fn close(self) {
        socket::discard_input(&self.stream);
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
