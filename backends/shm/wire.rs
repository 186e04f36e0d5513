//! The mailbox's wire. Every peer's bytes come through this rank's one FIFO, in cells that name their sender.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::{Wake, Waker};
use std::time::Duration;

use strum::VariantArray;

use super::abandon;
use super::cell::{CELL_BYTES, Cell};
use super::fifo::{RANK_BITS, Reader, Writer};
use super::map::{Fifo, Map};
use super::method::{Method, SMALL_BELOW};
use super::state::ShmState;
use crate::bootstrap::config::MAX_RANKS;
use crate::coll::tune::TunedCall;
use crate::comm::tuning::{Case, Kind};
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Part, Peers, Wire};
use crate::platform::kernels::{self, Stores};
use crate::types::error::Result;
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

const _: () = assert!(MAX_RANKS <= 1 << RANK_BITS);

/// Lets another thread wake the owner of a FIFO, as a message would.
struct FifoWaker {
    map: Map,
    rank: usize,
    is_set: AtomicBool,
}

impl Wake for FifoWaker {
    fn wake(self: Arc<Self>) {
        self.is_set.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.map.of(self.rank).fifo.filled.0.notify();
    }
}

/// Byte streams to and from the ranks on this host. Sending writes to the peer's FIFO, and receiving reads our own.
pub(crate) struct ShmWire {
    state: ShmState,
    /// How the current batch is sent.
    method: Method,
    /// The size class of the current batch, or 0 if it is too small to tune.
    class: u8,
    /// The tuner's record of the current batch. It is `None` if the batch is too small to tune, or follows another
    /// rank's method.
    turn: Option<TunedCall>,
    /// For each size class, the method that a lower rank used in the last batch. If two ranks that exchange messages
    /// use different methods, one has most of the copying to do. So the lower rank tunes, and the higher follows it.
    methods_to_follow: [Option<Method>; Case::CLASSES],
    rank: usize,
    writers: Vec<Writer>,
    reader: Reader,
    /// Bytes of the front cell that have been read.
    consumed: usize,
    waker: Arc<FifoWaker>,
}

impl ShmWire {
    pub(super) fn new(state: ShmState, rank: usize, ranks: usize) -> Self {
        let waker = Arc::new(FifoWaker { map: state.map.clone(), rank, is_set: AtomicBool::new(false) });
        let writers = vec![Writer::default(); ranks];
        let (reader, methods_to_follow) = (Reader::default(), [None; _]);
        Self {
            state,
            method: Method::Copy,
            class: 0,
            turn: None,
            methods_to_follow,
            rank,
            writers,
            reader,
            consumed: 0,
            waker,
        }
    }

    #[inline]
    fn own(&self) -> &Fifo {
        &self.state.map.of(self.rank).fifo
    }

    /// The oldest cell and its sender.
    #[inline]
    fn front(&self) -> Option<(usize, &Cell)> {
        let cell = &self.own().cells[self.reader.front(self.own())?.cell::<Fifo>()];
        Some(((cell.sender.load(Ordering::Relaxed) as usize).min(self.writers.len() - 1), cell))
    }

    /// The unread bytes of the oldest cell, if that cell is from `peer`.
    #[inline]
    fn unread(&self, peer: usize) -> Option<&[u8]> {
        let (_, cell) = self.front().filter(|(sender, _)| *sender == peer)?;
        // SAFETY: the range is inside the cell, which no rank writes until it is released, and that takes `&mut self`.
        let filled = unsafe { std::slice::from_raw_parts(cell.data(), cell.filled()) };
        Some(filled.get(self.consumed..).unwrap_or_default())
    }
}

impl Wire for ShmWire {
    const EAGER_LIMIT: usize = 4 * CELL_BYTES;
    const POLL_COST: u32 = 1;

    #[inline(always)]
    fn write(&mut self, _: &Context, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize> {
        let fifo = &self.state.map.of(peer).fifo;
        let Some(ticket) = self.writers[peer].claim(fifo, self.rank) else { return Ok(0) };
        let cell = &fifo.cells[ticket.cell::<Fifo>()];
        let body = &body[..body.len().min(CELL_BYTES).min(Cell::CAPACITY - head.len())];
        let stores = self.method.stores(whole);
        // SAFETY: the ticket makes the cell ours, and the two parts fit it. The head shares a line with the stamp that
        // the reader is polling, so it goes last.
        unsafe {
            kernels::copy(cell.data().add(head.len()), body.as_ptr(), body.len(), stores);
            kernels::copy(cell.data(), head.as_ptr(), head.len(), Stores::Cached);
        }
        cell.sender.store(self.rank as u16, Ordering::Relaxed);
        cell.tuning[0].store(self.class, Ordering::Relaxed);
        cell.tuning[1].store(self.method as u8, Ordering::Relaxed);
        cell.len.store((head.len() + body.len()) as u32, Ordering::Relaxed);
        Writer::post(fifo, ticket);
        fifo.filled.0.notify();
        if whole < SMALL_BELOW {
            // The next message is likely to be as long as this one. The reader is polling the very next cell, so this
            // prefetches the one after.
            let later = &fifo.cells[(ticket.cell::<Fifo>() + 2) % fifo.cells.len()];
            kernels::prefetch_for_write(
                std::ptr::from_ref(later).cast(),
                later.data().wrapping_add(head.len() + whole),
            );
        }
        Ok(head.len() + body.len())
    }

    #[inline]
    fn senders(&mut self, _: &Context, _: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        found.extend(self.front().map(|(sender, _)| sender));
        Ok(())
    }

    #[inline]
    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize> {
        let Some(unread) = self.unread(peer) else { return Ok(0) };
        let count = unread.len().min(into.len());
        // SAFETY: two slices that are at least as long, one of them exclusive.
        unsafe { kernels::copy(into.as_mut_ptr(), unread.as_ptr(), count, Stores::for_result(whole)) };
        self.skip(peer, count);
        Ok(count)
    }

    #[inline]
    fn peek(&self, peer: usize) -> &[u8] {
        self.unread(peer).unwrap_or_default()
    }

    #[inline]
    fn skip(&mut self, peer: usize, count: usize) {
        let fifo = &self.state.map.of(self.rank).fifo;
        let cell = &fifo.cells[self.reader.next().cell::<Fifo>()];
        let [class, method] = cell.tuning.each_ref().map(|byte| byte.load(Ordering::Relaxed));
        if peer < self.rank && class == self.class && class != 0 {
            self.methods_to_follow[usize::from(class)] = Method::VARIANTS.get(usize::from(method)).copied();
        }
        self.consumed += count;
        if self.consumed >= cell.filled() {
            self.consumed = 0;
            self.reader.release(fifo);
            fifo.emptied.0.notify();
        }
    }

    // What `peer` sent, perhaps before it left, may be queued behind a cell that another rank is still filling.
    fn awaited(&self, peer: Option<usize>) -> Awaited {
        let unposted_writer = self.reader.unposted_writer(self.own()).map(|rank| rank.min(self.writers.len() - 1));
        match self.front().map(|(sender, _)| sender).or(unposted_writer) {
            Some(sender) => Awaited::Link(sender),
            None => peer.map_or(Awaited::Any, Awaited::Rank),
        }
    }

    // A rank can sleep on only one event count. At worst, an event on another is noticed when this sleep ends.
    fn sleep(&mut self, _: impl Peers, mut writing: impl Peers, limit: Duration) {
        let has_news = || self.front().is_some() || self.waker.is_set.swap(false, Ordering::SeqCst);
        match writing.next() {
            Some(peer) => {
                let (fifo, mut writer) = (&self.state.map.of(peer).fifo, self.writers[peer]);
                fifo.emptied.0.sleep(limit, || writer.has_room(fifo) || has_news());
            }
            None => self.own().filled.0.sleep(limit, has_news),
        }
    }

    fn waker(&mut self) -> Waker {
        Arc::clone(&self.waker).into()
    }

    #[inline]
    fn begin(&mut self, transfers: &[Transfer<'_>]) {
        let longest = transfers.iter().filter(|transfer| transfer.is_send).map(|send| send.region.bytes()).max();
        let Some(bytes) = longest.filter(|&bytes| bytes >= SMALL_BELOW) else {
            (self.class, self.turn, self.method) = (0, None, Method::Copy);
            return;
        };
        if self.state.cma.is_some() && self.state.map.refused_reads().has_any() {
            self.state.disable_single_copy();
        }
        let ShmState { methods, tuner, .. } = &mut self.state;
        let case = Case::new(Operation::Batch, Kind::Plain, bytes);
        let followed = self.methods_to_follow[usize::from(case.class)].take();
        (self.class, self.turn) =
            (case.class, followed.is_none().then(|| tuner.begin(case, bytes, || methods.space(case))));
        self.method = followed.or(self.turn.map(|turn| Method::of(turn.choice))).unwrap_or(Method::Copy);
    }

    #[inline]
    fn finish(&mut self, _: &Context) -> Result<()> {
        // Each message says how it is sent, so a sender can choose alone.
        self.turn.map_or(Ok(()), |turn| self.state.tuner.end(turn, |_| Ok(0)))
    }

    fn abandon(&mut self) {
        abandon::mark(&self.state.map, self.rank);
    }

    #[inline]
    fn is_zero_copy(&self, _: usize, body: Part) -> bool {
        body.is_host && self.method.is_single_copy(body.span.len)
    }

    unsafe fn fetch(&mut self, waiter: &mut Waiter<'_>, peer: usize, address: u64, into: Part) -> Result<bool> {
        let Some(cma) = self.state.cma.as_ref().filter(|_| into.is_host) else { return Ok(false) };
        // SAFETY: the caller promises that `into` is writable, and it is host memory.
        let into = unsafe { &mut *into.span.raw_bytes() };
        cma.read(&self.state.map, waiter.context(), peer, address, into)
    }
}
