//! What the executor needs from a network: the exchange of one round's messages.

use std::time::Duration;

use crate::comm::blocks::Span;
use crate::group::context::{Context, Waiter};
use crate::group::control::Awaited;
use crate::types::error::Result;
use crate::types::signature::Signature;

/// A header goes before every piece, so that a mismatch is an error and not a wrong result. It holds the call's
/// signature, and the number of elements in the whole block that the piece is a segment of.
///
/// It is padded to a cache line. The kernel copies with `rep movsb`, which on AMD's Zen 3 is ten times slower when the
/// target is 1 to 31 bytes past the source within a page. A header of 32 bytes would cause that for every large buffer
/// from `malloc`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Header(pub [u64; 8]);

impl Header {
    #[inline]
    pub fn new(Signature([a, b, c]): Signature, elements: usize) -> Self {
        Self([a, b, c, elements as u64, 0, 0, 0, 0])
    }

    /// Compares the header that came from `peer` with this one, which was expected.
    #[inline]
    pub fn check(&self, received: &Self, peer: usize, context: &Context) -> Result<()> {
        let [a, b, c, sent, ..] = received.0;
        if self.0[..3] != [a, b, c] {
            return Err(context.blame_header(peer, Signature([a, b, c])));
        }
        if self.0[3] != sent {
            return Err(context.blame_length(peer, sent, self.0[3] as usize));
        }
        Ok(())
    }
}

/// One message of a round.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub peer: usize,
    pub header: Header,
    pub span: Span,
}

/// Moves the messages of a schedule between ranks, one round at a time.
pub(crate) trait Transport {
    /// The most bytes in one piece, until the tuner finds a better number. Larger blocks are cut into segments, and the
    /// schedule runs once for each. It is a power of two.
    const SEGMENT: usize;
    /// The longest segment that the tuner may try. It is a power of two.
    const LONGEST_SEGMENT: usize = Self::SEGMENT;

    /// Progresses all of the pieces together until each is done, and checks every header that it receives. Pieces
    /// for one peer are next to each other, and keep their order.
    ///
    /// # Safety
    /// The spans must be valid, and those of `recvs` must overlap no other. None is touched once this has succeeded, or
    /// the backend has been abandoned.
    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, sends: &[Piece], recvs: &[Piece]) -> Result<()>;
}

/// A transport's round as non-blocking steps, so that two transports can make progress together.
///
/// The unsafe methods require what [`Transport::exchange`] does, and must be given the same pieces until the round is
/// done or abandoned.
pub(crate) trait Stepwise {
    /// The cost of one `advance`, in the units of [`Waiter::pause`].
    const POLL_COST: u32;

    unsafe fn start(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<()>;

    /// Moves what can be moved without waiting, and returns whether there was any progress.
    unsafe fn advance(&mut self, context: &Context, sends: &[Piece], recvs: &[Piece]) -> Result<bool>;

    /// What the round was waiting for at the last `advance`, or `None` if the round is done.
    fn awaited(&self) -> Option<Awaited>;

    fn sleep(&mut self, limit: Duration) -> Result<()>;

    fn abandon(&mut self) {}
}
