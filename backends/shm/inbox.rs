//! The protocol of transfers: each rank has a bounded queue of cells, which any rank writes and only its owner reads.

use super::atomic::{AtomicU64, Ordering};

/// The shared words of one inbox, which all start at 0.
pub trait InboxWords {
    const CELLS: u64;

    /// Tickets handed out to writers.
    fn claimed(&self) -> &AtomicU64;

    /// Tickets whose cells the owner is done with.
    fn released(&self) -> &AtomicU64;

    /// One more than the ticket that this cell was last filled for.
    fn stamp(&self, cell: usize) -> &AtomicU64;
}

/// The right to use one cell.
#[derive(Clone, Copy, Default)]
pub struct Ticket(u64);

impl Ticket {
    #[inline]
    pub fn cell<W: InboxWords>(self) -> usize {
        (self.0 % W::CELLS) as usize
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
    fn has_room_for<W: InboxWords>(&mut self, words: &W, ticket: u64) -> bool {
        if ticket >= self.released + W::CELLS {
            self.released = words.released().load(Ordering::Acquire);
        }
        ticket < self.released + W::CELLS
    }

    pub fn has_room<W: InboxWords>(&mut self, words: &W) -> bool {
        self.has_room_for(words, words.claimed().load(Ordering::Relaxed))
    }

    /// Takes the next cell, unless the inbox is full. It has to be filled and posted without waiting for anything.
    #[inline]
    pub fn claim<W: InboxWords>(&mut self, words: &W) -> Option<Ticket> {
        let next = |ticket| self.has_room_for(words, ticket).then_some(ticket + 1);
        words.claimed().fetch_update(Ordering::Relaxed, Ordering::Relaxed, next).ok().map(Ticket)
    }

    #[inline]
    pub fn post<W: InboxWords>(words: &W, ticket: Ticket) {
        words.stamp(ticket.cell::<W>()).store(ticket.0 + 1, Ordering::Release);
    }
}

/// The owner's position.
#[derive(Default)]
pub struct Reader {
    next: Ticket,
}

impl Reader {
    /// The oldest cell, once it has been posted. It may be read until [`release`](Self::release).
    #[inline]
    pub fn front<W: InboxWords>(&self, words: &W) -> Option<Ticket> {
        (words.stamp(self.next.cell::<W>()).load(Ordering::Acquire) == self.next.0 + 1).then_some(self.next)
    }

    /// The oldest cell, as soon as a writer has taken it.
    pub fn claimed_front<W: InboxWords>(&self, words: &W) -> Option<Ticket> {
        (words.claimed().load(Ordering::Relaxed) != self.next.0).then_some(self.next)
    }

    #[inline]
    pub fn release<W: InboxWords>(&mut self, words: &W) {
        self.next.0 += 1;
        words.released().store(self.next.0, Ordering::Release);
    }
}
