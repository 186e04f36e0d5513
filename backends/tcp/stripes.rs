//! Spreads one direction of a stream of bytes over several connections.
//!
//! The stream is cut into *stripes*. After each, on the same connection, comes a *marker* that gives the connection
//! and the length of the next. So the writer decides alone, and the reader needs no buffer to restore the order.

use std::io::{self, IoSlice, IoSliceMut};

use crate::group::control::LINKS_PER_LANE;

/// The first stripe is on the first connection, and has this length.
const FIRST_STRIPE: u32 = 256 << 10;
/// A marker is padded to a cache line, for the same reason as a [`Header`](crate::coll::Header).
const MARKER: usize = 64;

/// A run of bytes on one connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stripe {
    pub connection: u8,
    pub len: u32,
}

/// Where the writer or the reader of a stream has got to.
pub(super) struct Position {
    /// What is left of the current stripe.
    stripe: Stripe,
    /// The marker that follows the stripe, of which `marker_done` bytes have been written or read.
    marker: [u8; MARKER],
    marker_done: u8,
    /// Whether the writer has filled in `marker`. TLS requires that a write which would block is repeated as it was.
    is_chosen: bool,
}

impl Default for Position {
    fn default() -> Self {
        let stripe = Stripe { connection: 0, len: FIRST_STRIPE };
        Self { stripe, marker: [0; _], marker_done: 0, is_chosen: false }
    }
}

impl Position {
    /// The connection that has the stream's next byte.
    #[inline]
    pub fn connection(&self) -> usize {
        self.stripe.connection.into()
    }

    /// Whether the writer has to [`choose`](Self::choose) a stripe before it can go on.
    #[inline]
    pub fn needs_stripe(&self) -> bool {
        self.stripe.len == 0 && !self.is_chosen
    }

    pub fn choose(&mut self, next: Stripe) {
        self.marker[..4].copy_from_slice(&next.len.to_le_bytes());
        (self.marker[4], self.is_chosen) = (next.connection, true);
    }

    /// Counts bytes of the marker, and moves to the next stripe after the last. Returns whether it has moved.
    fn pass_marker(&mut self, bytes: usize) -> io::Result<bool> {
        self.marker_done += bytes as u8;
        if usize::from(self.marker_done) < MARKER {
            return Ok(false);
        }
        let [a, b, c, d, connection, ..] = self.marker;
        let stripe = Stripe { connection, len: u32::from_le_bytes([a, b, c, d]) };
        if connection >= LINKS_PER_LANE || stripe.len == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the stream is damaged"));
        }
        *self = Self { stripe, ..Self::default() };
        Ok(true)
    }

    /// Writes the start of `pieces` through `write`, which gets a connection and returns the bytes that it has taken.
    /// Returns the bytes of `pieces` written, which may be none.
    #[inline]
    pub fn write(
        &mut self,
        pieces: &[IoSlice<'_>],
        mut write: impl FnMut(usize, &[IoSlice<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.stripe.len == 0 {
            let written = write(self.connection(), &[IoSlice::new(&self.marker[self.marker_done.into()..])])?;
            if !self.pass_marker(written)? {
                return Ok(0);
            }
        }
        let written = match self.fit(pieces.iter().map(|piece| piece.len())) {
            Ok(count) => write(self.connection(), &pieces[..count]),
            Err(index) => write(self.connection(), &[IoSlice::new(&pieces[index][..self.stripe.len as usize])]),
        }?;
        self.stripe.len -= written as u32;
        Ok(written)
    }

    /// As [`write`](Self::write), for the reader.
    #[inline]
    pub fn read(
        &mut self,
        pieces: &mut [IoSliceMut<'_>],
        mut read: impl FnMut(usize, &mut [IoSliceMut<'_>]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if self.stripe.len == 0 {
            let count = read(self.connection(), &mut [IoSliceMut::new(&mut self.marker[self.marker_done.into()..])])?;
            if !self.pass_marker(count)? {
                return Ok(0);
            }
        }
        let count = match self.fit(pieces.iter().map(|piece| piece.len())) {
            Ok(count) => read(self.connection(), &mut pieces[..count]),
            Err(index) => {
                read(self.connection(), &mut [IoSliceMut::new(&mut pieces[index][..self.stripe.len as usize])])
            }
        }?;
        self.stripe.len -= count as u32;
        Ok(count)
    }

    /// How many pieces of these lengths fit in the stripe. If those hold no bytes, it gives `Err` with the index of the
    /// first that is too long.
    #[inline]
    fn fit(&self, lengths: impl ExactSizeIterator<Item = usize>) -> Result<usize, usize> {
        let (count, mut total) = (lengths.len(), 0);
        for (index, len) in lengths.enumerate() {
            if total + len > self.stripe.len as usize {
                return if total > 0 { Ok(index) } else { Err(index) };
            }
            total += len;
        }
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::io::{Read, Write};

    use proptest::prelude::*;

    use super::*;

    /// Passes a stream through connections that take and give as few bytes at a time as `limits` says.
    fn check_stream(stripes: &[(u8, u32)], limits: &[usize], cut: usize) {
        let sent: Vec<_> = (0..5000).map(|index| (index % 251) as u8).collect();
        let mut connections = vec![VecDeque::new(); LINKS_PER_LANE.into()];
        let mut stripes = stripes.iter().copied().cycle();
        // Each side goes through the limits by itself, so that each regularly gets one that is not zero.
        let mut write_limits = limits.iter().copied().chain([MARKER]).cycle();
        let mut read_limits = write_limits.clone();
        let short = || Position { stripe: Stripe { connection: 0, len: 100 }, ..Position::default() };
        let (mut writer, mut reader, mut received) = (short(), short(), vec![0; sent.len()]);
        let (mut written, mut read) = (0, 0);
        // At worst, each side needs one pass through the limits for each byte, and one for the marker after it.
        let mut rounds = 0..4 * sent.len() * (limits.len() + 1);
        while read < sent.len() {
            assert!(rounds.next().is_some(), "stuck with {written} bytes written and {read} read");
            if written < sent.len() {
                if writer.needs_stripe() {
                    let (connection, len) = stripes.next().unwrap();
                    writer.choose(Stripe { connection, len });
                }
                let (head, body) = sent[written..].split_at(cut.min(sent.len() - written));
                let take = |connection: usize, pieces: &[IoSlice<'_>]| {
                    let mut taken = vec![0; write_limits.next().unwrap()];
                    let count = (&mut taken[..]).write_vectored(pieces)?;
                    connections[connection].extend(&taken[..count]);
                    Ok(count)
                };
                written += writer.write(&[IoSlice::new(head), IoSlice::new(body)], take).unwrap();
            }
            let (head, body) = received[read..].split_at_mut(cut.min(sent.len() - read));
            let give = |connection: usize, pieces: &mut [IoSliceMut<'_>]| {
                let arrived = connections[connection].make_contiguous();
                let count = (&arrived[..arrived.len().min(read_limits.next().unwrap())]).read_vectored(pieces)?;
                Ok(connections[connection].drain(..count).len())
            };
            read += reader.read(&mut [IoSliceMut::new(head), IoSliceMut::new(body)], give).unwrap();
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn a_stream_goes_on_when_every_other_call_moves_nothing() {
        check_stream(&[(1, 1)], &[0], 0);
    }

    proptest! {
        #[test]
        fn the_reader_gets_the_bytes_in_order(
            stripes in prop::collection::vec((0..LINKS_PER_LANE, 1..300u32), 1..20),
            limits in prop::collection::vec(0..200usize, 1..20),
            cut in 0..100usize,
        ) {
            check_stream(&stripes, &limits, cut);
        }
    }

    #[test]
    fn a_marker_that_names_no_connection_is_an_error() {
        let mut reader = Position { stripe: Stripe { connection: 0, len: 0 }, ..Position::default() };
        let outcome = reader.read(&mut [IoSliceMut::new(&mut [0])], |_, pieces| io::repeat(255).read_vectored(pieces));
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
