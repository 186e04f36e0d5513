//! The protocol of transfers: each rank has a FIFO, a bounded queue of cells that any rank writes and only its owner
//! reads.

use super::atomic::{AtomicU64, Ordering};

/// The words in shared memory that one FIFO uses. They all start at 0.
pub trait FifoWords {
    const CELLS: u64;

    /// The number of tickets that writers have claimed, marked with the rank that claimed the last.
    fn claimed(&self) -> &AtomicU64;

    /// The number of tickets whose cells the owner has finished reading.
    fn released(&self) -> &AtomicU64;

    /// One more than the ticket that this cell was last filled for, marked with the rank that claimed the ticket
    /// before.
    fn stamp(&self, cell: usize) -> &AtomicU64;
}

/// This many of the lowest bits of a ticket or stamp hold a rank. A writer is thus named by the very step in which it
/// claims a cell, and can be blamed if it stops right after that.
pub const RANK_BITS: u32 = 16;

/// A position in the FIFO's sequence of cells. The writer that claims it has the right to fill that cell.
#[derive(Clone, Copy, Default)]
pub struct CellTicket(u64);

impl CellTicket {
    #[inline]
    fn number(self) -> u64 {
        self.0 >> RANK_BITS
    }

    /// The rank that claimed the ticket before this one.
    fn predecessor(self) -> usize {
        (self.0 % (1 << RANK_BITS)) as usize
    }

    #[inline]
    fn next(self) -> Self {
        Self(self.0 + (1 << RANK_BITS))
    }

    #[inline]
    pub fn cell<W: FifoWords>(self) -> usize {
        (self.number() % W::CELLS) as usize
    }

    /// The stamp of this ticket's cell, once it has been posted.
    #[inline]
    fn stamp<W: FifoWords>(self, words: &W) -> Option<Self> {
        let stamp = Self(words.stamp(self.cell::<W>()).load(Ordering::Acquire));
        (stamp.number() == self.number() + 1).then_some(stamp)
    }
}

/// A writer's view of one FIFO.
#[derive(Clone, Copy, Default)]
pub struct Writer {
    /// The last value seen of [`FifoWords::released`], so that the owner's cache line is read only once for each pass
    /// through the cells.
    released: u64,
}

impl Writer {
    #[inline]
    fn has_room_for<W: FifoWords>(&mut self, words: &W, ticket: CellTicket) -> bool {
        if ticket.number() >= self.released + W::CELLS {
            self.released = words.released().load(Ordering::Acquire);
        }
        ticket.number() < self.released + W::CELLS
    }

    /// The number of tickets that this writer has seen released. It has also seen all that the owner wrote before that.
    #[inline]
    pub fn released(&self) -> u64 {
        self.released
    }

    pub fn has_room<W: FifoWords>(&mut self, words: &W) -> bool {
        self.has_room_for(words, CellTicket(words.claimed().load(Ordering::Relaxed)))
    }

    /// Claims the next cell, unless the FIFO is full. The caller has to fill and post it without waiting for anything.
    #[inline]
    pub fn claim<W: FifoWords>(&mut self, words: &W, rank: usize) -> Option<CellTicket> {
        let marked = |word| (CellTicket(word).number() + 1) << RANK_BITS | rank as u64;
        let next = |word| self.has_room_for(words, CellTicket(word)).then(|| marked(word));
        words.claimed().fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok().map(CellTicket)
    }

    #[inline]
    pub fn post<W: FifoWords>(words: &W, ticket: CellTicket) {
        words.stamp(ticket.cell::<W>()).store(ticket.next().0, Ordering::Release);
    }
}

/// The owner's position in its own FIFO.
#[derive(Default)]
pub struct Reader {
    next: CellTicket,
}

impl Reader {
    /// The oldest cell, posted or not.
    #[inline]
    pub fn next(&self) -> CellTicket {
        self.next
    }

    /// The oldest cell, once it has been posted. It may be read until [`release`](Self::release).
    #[inline]
    pub fn front<W: FifoWords>(&self, words: &W) -> Option<CellTicket> {
        self.next.stamp(words).map(|_| self.next)
    }

    /// A rank that has claimed a cell and not posted it, if any. The answer holds only while there is no
    /// [`front`](Self::front).
    pub fn unposted_writer<W: FifoWords>(&self, words: &W) -> Option<usize> {
        let unclaimed = CellTicket(words.claimed().load(Ordering::Relaxed));
        let tickets = std::iter::successors(Some(self.next.next()), |ticket| Some(ticket.next()));
        let mut behind = tickets.take(W::CELLS as usize).take_while(|ticket| ticket.number() < unclaimed.number());
        let is_claimed = unclaimed.number() > self.next.number();
        is_claimed.then(|| behind.find_map(|ticket| ticket.stamp(words)).unwrap_or(unclaimed).predecessor())
    }

    #[inline]
    pub fn release<W: FifoWords>(&mut self, words: &W) {
        self.next = self.next.next();
        words.released().store(self.next.number(), Ordering::Release);
    }
}
