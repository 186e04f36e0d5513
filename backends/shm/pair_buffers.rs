//! Pair buffers are memory that two ranks take turns to write. A rank that has read one has its lines in its own cache,
//! so writing it for the other rank moves nothing between cores. A cache line then crosses between cores once for each
//! use, where a slot's crosses twice.
//!
//! Only its own two ranks touch a pair buffer, and a rank reads one only after the writer's slot has shown the same
//! signature. Ranks that disagree on a call therefore corrupt nothing that is read.

/// The number of buffers that each pair of ranks has.
pub const PAIR_BUFFERS: usize = 4;
/// The most chunks that a rank may send ahead of the one that it is receiving. One more would need the buffer that
/// holds the chunk being received.
pub const MAX_AHEAD: u64 = PAIR_BUFFERS as u64 / 2 - 1;

/// One rank's record of the pair buffers that are in use. All ranks number the chunks alike, including those that they
/// neither send nor receive.
pub struct PairBuffers {
    rank: usize,
    chunks: u64,
    /// For each peer and buffer, the number of rounds that the peer must have finished before we write the buffer. It
    /// is 0 if we were the last to read the buffer.
    in_use_until: Vec<[u64; PAIR_BUFFERS]>,
}

/// The buffer that carries a chunk. The two directions are offset by half of the buffers, so each rank writes the
/// buffer that it read two chunks ago.
#[inline]
fn buffer_index(writer: usize, reader: usize, chunk: u64) -> usize {
    (chunk as usize % PAIR_BUFFERS + if writer > reader { PAIR_BUFFERS / 2 } else { 0 }) % PAIR_BUFFERS
}

impl PairBuffers {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, chunks: 0, in_use_until: vec![[0; PAIR_BUFFERS]; ranks] }
    }

    /// Numbers the chunks of a call, and returns the first number. That is rounded up, so that the reply to a call of
    /// one chunk uses the buffer which that chunk came in.
    #[inline]
    pub fn begin(&mut self, chunks: u64) -> u64 {
        let first = self.chunks.next_multiple_of(PAIR_BUFFERS as u64 / 2);
        self.chunks = first + chunks;
        first
    }

    /// Reserves the buffer for a chunk that `reader` will receive in `round`. Returns its index, and the number of
    /// rounds that `reader` must have finished before the buffer is written.
    #[inline]
    pub fn for_send(&mut self, reader: usize, chunk: u64, round: u64) -> (usize, u64) {
        let buffer = buffer_index(self.rank, reader, chunk);
        (buffer, std::mem::replace(&mut self.in_use_until[reader][buffer], round + 1))
    }

    /// The index of the buffer that holds a chunk from `writer`. Call this once the writer's slot has arrived.
    #[inline]
    pub fn for_receive(&mut self, writer: usize, chunk: u64) -> usize {
        let buffer = buffer_index(writer, self.rank, chunk);
        self.in_use_until[writer][buffer] = 0;
        buffer
    }
}
