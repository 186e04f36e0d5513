//! The mailbox's wire. Every peer's bytes come through the one inbox, in cells that name their sender.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Host;
use super::inbox::{Reader, Ticket, Writer};
use super::map::{CELL_BYTES, Cell, Inbox};
use super::method::{Method, SMALL_BELOW};
use crate::blocks::Span;
use crate::control::Awaited;
use crate::engine::mailbox::Wire;
use crate::error::Result;
use crate::group::{Group, Waiter};
use crate::kernels::{self, Stores};

/// What a rank keeps between batches.
pub(super) struct Cursor {
    rank: usize,
    writers: Vec<Writer>,
    reader: Reader,
    /// Bytes of the front cell that have been read.
    consumed: usize,
}

impl Cursor {
    pub fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, writers: vec![Writer::default(); ranks], reader: Reader::default(), consumed: 0 }
    }
}

pub(super) struct Inboxes<'a> {
    pub host: &'a Host,
    pub cursor: &'a mut Cursor,
    pub method: Method,
}

impl<'a> Inboxes<'a> {
    #[inline]
    fn own(&self) -> &'a Inbox {
        &self.host.map.of(self.cursor.rank).inbox
    }

    #[inline]
    fn cell(&self, ticket: Ticket) -> (usize, &'a Cell) {
        let cell = &self.own().cells[ticket.cell::<Inbox>()];
        ((cell.sender.load(Ordering::Relaxed) as usize).min(self.cursor.writers.len() - 1), cell)
    }

    /// The oldest cell and its sender.
    #[inline]
    fn front(&self) -> Option<(usize, &'a Cell)> {
        self.cursor.reader.front(self.own()).map(|ticket| self.cell(ticket))
    }
}

impl Wire for Inboxes<'_> {
    const EAGER_LIMIT: usize = 4 * CELL_BYTES;
    const POLL_COST: u32 = 1;

    #[inline]
    fn write(&mut self, _: &Group, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize> {
        let inbox = &self.host.map.of(peer).inbox;
        let Some(ticket) = self.cursor.writers[peer].claim(inbox) else { return Ok(0) };
        let cell = &inbox.cells[ticket.cell::<Inbox>()];
        // At once, so that if we stall before the cell is posted, the owner knows whom it is waiting for.
        cell.sender.store(self.cursor.rank as u32, Ordering::Relaxed);
        let body = &body[..body.len().min(CELL_BYTES).min(Cell::CAPACITY - head.len())];
        let stores = self.method.stores(whole);
        // SAFETY: the ticket makes the cell ours, and the two parts fit it. The head shares a line with the stamp that
        // the reader is polling, so it goes last.
        unsafe {
            kernels::copy(cell.data().add(head.len()), body.as_ptr(), body.len(), stores);
            kernels::copy(cell.data(), head.as_ptr(), head.len(), Stores::Cached);
        }
        cell.len.store((head.len() + body.len()) as u32, Ordering::Relaxed);
        Writer::post(inbox, ticket);
        inbox.filled.0.ring();
        if whole < SMALL_BELOW {
            // The next message is likely to be like this one. The very next cell is the one being polled.
            let later = &inbox.cells[(ticket.cell::<Inbox>() + 2) % inbox.cells.len()];
            kernels::prefetch_for_write(
                std::ptr::from_ref(later).cast(),
                later.data().wrapping_add(head.len() + whole),
            );
        }
        Ok(head.len() + body.len())
    }

    #[inline]
    fn senders(&mut self, _: &Group, _: impl Iterator<Item = usize>, found: &mut Vec<usize>) -> Result<()> {
        found.extend(self.front().map(|(sender, _)| sender));
        Ok(())
    }

    #[inline]
    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize> {
        let Some((_, cell)) = self.front().filter(|(sender, _)| *sender == peer) else { return Ok(0) };
        let len = (cell.len.load(Ordering::Relaxed) as usize).min(Cell::CAPACITY);
        let count = len.saturating_sub(self.cursor.consumed).min(into.len());
        // SAFETY: the cell is ours until it is released, and the range is inside it.
        unsafe {
            kernels::copy(into.as_mut_ptr(), cell.data().add(self.cursor.consumed), count, Stores::for_result(whole))
        };
        self.cursor.consumed += count;
        if self.cursor.consumed >= len {
            self.cursor.consumed = 0;
            self.cursor.reader.release(self.own());
            self.own().emptied.0.ring();
        }
        Ok(count)
    }

    // What `peer` sent, perhaps before it left, may be queued behind a cell that another rank is still filling.
    fn awaited(&self, peer: Option<usize>) -> Awaited {
        match self.cursor.reader.claimed_front(self.own()) {
            Some(ticket) => Awaited::Link(self.cell(ticket).0),
            None => peer.map_or(Awaited::Any, Awaited::Rank),
        }
    }

    // A rank can sleep on only one bell. Whatever rings the others waits for the end of this sleep, at the worst.
    fn sleep(&mut self, _: impl Iterator<Item = usize>, mut writing: impl Iterator<Item = usize>, limit: Duration) {
        match writing.next() {
            Some(peer) => {
                let inbox = &self.host.map.of(peer).inbox;
                inbox.emptied.0.sleep(limit, || self.cursor.writers[peer].has_room(inbox) || self.front().is_some());
            }
            None => self.own().filled.0.sleep(limit, || self.front().is_some()),
        }
    }

    #[inline]
    fn lends(&self, bytes: usize, is_host: bool) -> bool {
        is_host && self.method.lends(bytes)
    }

    unsafe fn fetch(
        &mut self,
        waiter: &mut Waiter<'_>,
        peer: usize,
        address: u64,
        into: Span,
        is_host: bool,
    ) -> Result<bool> {
        let Some(lending) = self.host.lending.as_ref().filter(|_| is_host) else { return Ok(false) };
        // SAFETY: the caller's promise, for host memory.
        lending.fetch(&self.host.map, waiter.group(), peer, address, unsafe { &mut *into.raw_bytes() }).map(|()| true)
    }
}
