//! The protocol of transfers: each rank has a bounded queue of cells, which any rank writes and only its owner reads.

use super::atomic::{AtomicU64, Ordering};

/// The shared words of one inbox, which all start at 0.
pub trait InboxWords {
    const CELLS: u64;

    /// Tickets handed out to writers, marked with the rank that took the last.
    fn claimed(&self) -> &AtomicU64;

    /// Tickets whose cells the owner is done with.
    fn released(&self) -> &AtomicU64;

    /// One more than the ticket that this cell was last filled for, marked with the rank that took the one before.
    fn stamp(&self, cell: usize) -> &AtomicU64;
}

/// A word's lowest bits hold a rank. A writer is thus named by the very step in which it claims a cell, and can be
/// blamed if it stops right after that.
pub const RANK_BITS: u32 = 16;

/// The right to use one cell.
#[derive(Clone, Copy, Default)]
pub struct Ticket(u64);

impl Ticket {
    #[inline]
    fn number(self) -> u64 {
        self.0 >> RANK_BITS
    }

    /// Who took the ticket before this one.
    fn predecessor(self) -> usize {
        (self.0 % (1 << RANK_BITS)) as usize
    }

    #[inline]
    fn next(self) -> Self {
        Self(self.0 + (1 << RANK_BITS))
    }

    #[inline]
    pub fn cell<W: InboxWords>(self) -> usize {
        (self.number() % W::CELLS) as usize
    }

    /// The stamp of this ticket's cell, once it has been posted.
    #[inline]
    fn stamp<W: InboxWords>(self, words: &W) -> Option<Self> {
        let stamp = Self(words.stamp(self.cell::<W>()).load(Ordering::Acquire));
        (stamp.number() == self.number() + 1).then_some(stamp)
    }
}

/// A writer's view of one inbox.
#[derive(Clone, Copy, Default)]
pub struct Writer {
    /// The last value seen, so that the owner's line is read only once a lap.
    released: u64,
}

impl Writer {
    #[inline]
    fn has_room_for<W: InboxWords>(&mut self, words: &W, ticket: Ticket) -> bool {
        if ticket.number() >= self.released + W::CELLS {
            self.released = words.released().load(Ordering::Acquire);
        }
        ticket.number() < self.released + W::CELLS
    }

    pub fn has_room<W: InboxWords>(&mut self, words: &W) -> bool {
        self.has_room_for(words, Ticket(words.claimed().load(Ordering::Relaxed)))
    }

    /// Takes the next cell, unless the inbox is full. It has to be filled and posted without waiting for anything.
    #[inline]
    pub fn claim<W: InboxWords>(&mut self, words: &W, rank: usize) -> Option<Ticket> {
        let marked = |word| (Ticket(word).number() + 1) << RANK_BITS | rank as u64;
        let next = |word| self.has_room_for(words, Ticket(word)).then(|| marked(word));
        words.claimed().fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok().map(Ticket)
    }

    #[inline]
    pub fn post<W: InboxWords>(words: &W, ticket: Ticket) {
        words.stamp(ticket.cell::<W>()).store(ticket.next().0, Ordering::Release);
    }
}

/// The owner's position.
#[derive(Default)]
pub struct Reader {
    next: Ticket,
}

impl Reader {
    /// The oldest cell, posted or not.
    #[inline]
    pub fn next(&self) -> Ticket {
        self.next
    }

    /// The oldest cell, once it has been posted. It may be read until [`release`](Self::release).
    #[inline]
    pub fn front<W: InboxWords>(&self, words: &W) -> Option<Ticket> {
        self.next.stamp(words).map(|_| self.next)
    }

    /// While there is no [`front`](Self::front): a rank that has claimed a cell and not posted it, if any.
    pub fn laggard<W: InboxWords>(&self, words: &W) -> Option<usize> {
        let unclaimed = Ticket(words.claimed().load(Ordering::Relaxed));
        let tickets = std::iter::successors(Some(self.next.next()), |ticket| Some(ticket.next()));
        let mut behind = tickets.take(W::CELLS as usize).take_while(|ticket| ticket.number() < unclaimed.number());
        let is_claimed = unclaimed.number() > self.next.number();
        is_claimed.then(|| behind.find_map(|ticket| ticket.stamp(words)).unwrap_or(unclaimed).predecessor())
    }

    #[inline]
    pub fn release<W: InboxWords>(&mut self, words: &W) {
        self.next = self.next.next();
        words.released().store(self.next.number(), Ordering::Release);
    }
}
