//! What the executor needs from a network: the exchange of the messages of a window of rounds.

use std::ops::Range;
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

/// Messages that progress together. Those for one peer are next to each other.
#[derive(Default)]
pub(crate) struct Round {
    pub sends: Vec<Piece>,
    pub recvs: Vec<Piece>,
}

impl Round {
    #[inline]
    pub fn clear(&mut self) {
        self.sends.clear();
        self.recvs.clear();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty() && self.recvs.is_empty()
    }
}

/// The rounds that are under way, one in each slot. They are ever newer from the slot `oldest` on, round the list.
#[derive(Clone)]
pub(crate) struct Window<'a> {
    pub rounds: &'a [Round],
    /// The slots whose rounds the transport has not seen before.
    pub new: Range<usize>,
    pub oldest: usize,
}

/// Moves the messages of a schedule between ranks.
pub(crate) trait Transport {
    /// The most bytes in one piece, until the tuner finds a better number. Larger blocks are cut into segments, and the
    /// schedule runs once for each. It is a power of two.
    const SEGMENT: usize;
    /// The longest segment that the tuner may try. It is a power of two.
    const LONGEST_SEGMENT: usize = Self::SEGMENT;
    /// The window is to hold what the link carries in this many round trips. That should be several times what one
    /// piece needs to arrive, since a measured rate may be low. It is 0 if only the oldest round makes progress.
    const ROUND_TRIPS: u32;

    /// Starts the new rounds, and progresses all until the oldest is done. Between two ranks, pieces keep their order
    /// within a round and from round to round. It checks every header that it receives. A transport may leave a piece
    /// alone until its round is the oldest.
    ///
    /// # Safety
    /// The spans must be valid, and those that receive must overlap no other. Each round that is not empty must come as
    /// new once, and then stay as it is until it has been the oldest. Its spans are not touched once that call has
    /// succeeded, or the backend has been abandoned.
    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, window: Window<'_>) -> Result<()>;
}

/// [`Transport::exchange`] as non-blocking steps, so that two transports can make progress together.
///
/// The unsafe methods require what `exchange` does, and must be given the same window until its oldest round is done.
pub(crate) trait Stepwise: Transport {
    /// The cost of one `advance`, in the units of [`Waiter::pause`].
    const POLL_COST: u32;

    unsafe fn start(&mut self, context: &Context, window: &Window<'_>) -> Result<()>;

    /// Moves what can be moved without waiting, and returns whether there was any progress.
    unsafe fn advance(&mut self, context: &Context, window: &Window<'_>) -> Result<bool>;

    /// What the oldest round was waiting for at the last `advance`, or `None` if it is done.
    fn awaited(&self) -> Option<Awaited>;

    fn sleep(&mut self, limit: Duration) -> Result<()>;

    fn abandon(&mut self) {}
}
