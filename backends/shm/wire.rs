//! The mailbox's wire. Every peer's bytes come through this rank's one FIFO, in cells that name their sender.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::abandon;
use super::cell::{CELL_BYTES, Cell, HEAD_BYTES};
use super::fifo::{CellTicket, FifoWords, RANK_BITS, Reader, Writer};
use super::map::{Fifo, Map};
use super::method::{Method, SMALL_BELOW};
use super::send_tuner::{SendMode, SendTuner};
use super::state::ShmState;
use super::swap_buffers::{BufferId, SwapArea, SwapBuffers};
use crate::bootstrap::config::MAX_RANKS;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Part, Peers, Wire};
use crate::platform::kernels::{self, Reduction, Stores};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::Result;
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
    tuner: SendTuner,
    rank: usize,
    writers: Vec<Writer>,
    reader: Reader,
    swap_buffers: SwapBuffers<{ Fifo::CELLS as usize }>,
    /// Bytes of the front cell that have been read.
    consumed: usize,
    /// How many more long cells the current batch has written than it has read cells, up to a whole FIFO.
    ahead: usize,
    waker: Arc<FifoWaker>,
}

impl ShmWire {
    pub(super) fn new(state: ShmState, rank: usize, ranks: usize) -> Self {
        let waker = Arc::new(FifoWaker { map: state.map.clone(), rank, is_set: AtomicBool::new(false) });
        let writers = vec![Writer::default(); ranks];
        Self {
            state,
            tuner: SendTuner::new(),
            rank,
            writers,
            reader: Reader::default(),
            swap_buffers: SwapBuffers::new(rank, ranks),
            consumed: 0,
            ahead: 0,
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

    /// The oldest cell, if it is from `peer`, and the rest of its inline bytes or else of its long body.
    #[inline]
    fn unread(&self, peer: usize) -> Option<(&Cell, &[u8])> {
        let (_, cell) = self.front().filter(|(sender, _)| *sender == peer)?;
        let (inline, body) = cell.lengths();
        let (start, len, consumed) = match self.consumed.checked_sub(inline) {
            None => (cell.inline(body), inline, self.consumed),
            Some(consumed) => (swap_buffer_of(cell).map_or(cell.body(), |id| self.locate(id)), body, consumed),
        };
        // SAFETY: the range fits its room, which no rank writes until the cell is released, and that takes `&mut self`.
        let filled = unsafe { std::slice::from_raw_parts(start, len) };
        Some((cell, filled.get(consumed..).unwrap_or_default()))
    }

    #[inline]
    fn locate(&self, buffer: BufferId) -> *mut u8 {
        SwapArea::locate(buffer, |rank| &self.state.map.of(rank.min(self.writers.len() - 1)).fifo.swap)
    }

    /// Writes `head` and the whole of `body`, which is short, inline in one cell.
    #[inline(always)]
    fn write_short(&mut self, peer: usize, head: &[u8], body: &[u8]) -> usize {
        let fifo = &self.state.map.of(peer).fifo;
        let Some(ticket) = self.writers[peer].claim(fifo, self.rank) else { return 0 };
        let (cell, len) = (&fifo.cells[ticket.cell::<Fifo>()], head.len() + body.len());
        // SAFETY: the ticket makes the cell ours, and the two parts fit it. The head shares a line with the stamp that
        // the reader is polling, so it goes last.
        unsafe {
            kernels::copy(cell.inline(0).add(head.len()), body.as_ptr(), body.len(), Stores::Cached);
            kernels::copy(cell.inline(0), head.as_ptr(), head.len(), Stores::Cached);
        }
        self.post(fifo, ticket, len, 0);
        len
    }

    /// Writes `head` and the start of `body`, which is the rest of a message of `whole` bytes, to one cell.
    fn write_long(&mut self, peer: usize, head: &[u8], body: &[u8], whole: usize) -> usize {
        let (fifo, mode) = (&self.state.map.of(peer).fifo, self.tuner.mode);
        // Ranks that exchange long messages take turns to write and to read. If each first filled the other's FIFO, the
        // chunks would have left the cache before they were read.
        if self.ahead >= mode.max_ahead() && self.front().is_some() {
            return 0;
        }
        let Some(ticket) = self.writers[peer].claim(fifo, self.rank) else { return 0 };
        self.ahead = fifo.cells.len().min(self.ahead + 1);
        let cell = &fifo.cells[ticket.cell::<Fifo>()];
        let len = body.len().min(mode.chunk_bytes(whole));
        let buffer = (mode.method() == Method::Swap).then(|| {
            self.swap_buffers.for_send(peer, &fifo.swap, ticket.cell::<Fifo>(), self.writers[peer].released())
        });
        let (to, stores) = match buffer {
            Some((id, true)) => (self.locate(id), Stores::Cached),
            Some((id, false)) => (self.locate(id), Stores::for_peer()),
            None => (cell.body(), mode.method().stores(whole)),
        };
        // SAFETY: the ticket makes the cell ours, the swap buffer was ours, and each part fits its room.
        unsafe {
            kernels::copy(to, body.as_ptr(), len, stores);
            cell.buffer_id().write(buffer.map_or(0, |(id, _)| id));
            kernels::copy(cell.inline(len), head.as_ptr(), head.len(), Stores::Cached);
        }
        self.post(fifo, ticket, head.len(), len);
        head.len() + len
    }

    /// Fills in a claimed cell's header, and hands the cell to its reader.
    #[inline(always)]
    fn post(&self, fifo: &Fifo, ticket: CellTicket, inline: usize, body: usize) {
        let cell = &fifo.cells[ticket.cell::<Fifo>()];
        cell.sender.store(self.rank as u16, Ordering::Relaxed);
        cell.mode.store(self.tuner.mode.0, Ordering::Relaxed);
        cell.set_lengths(inline, body);
        Writer::post(fifo, ticket);
        fifo.filled.0.notify();
        // The next message is likely to be as long as this one. The reader is polling the very next cell, so this
        // prefetches the one after.
        let later = &fifo.cells[(ticket.cell::<Fifo>() + 2) % fifo.cells.len()];
        kernels::prefetch_for_write(std::ptr::from_ref(later).cast(), later.inline(body).wrapping_add(inline));
    }
}

#[inline]
fn mode_of(cell: &Cell) -> SendMode {
    SendMode(cell.mode.load(Ordering::Relaxed))
}

/// The swap buffer that has the long body of a posted cell, if one has.
#[inline]
fn swap_buffer_of(cell: &Cell) -> Option<BufferId> {
    // SAFETY: the id is inside the cell and aligned, and no rank writes a posted cell.
    (cell.lengths().1 > 0 && mode_of(cell).method() == Method::Swap).then(|| unsafe { cell.buffer_id().read() })
}

/// Copies a long body that was sent by `method`, with more of its cache lines under way than a plain copy has.
fn copy_prefetching(into: &mut [u8], from: &[u8], method: Method, stores: Stores) {
    /// A swap buffer is prefetched one tile ahead of the copy.
    const TILE: usize = 4 << 10;
    let (to, len) = (into.as_mut_ptr(), into.len().min(from.len()));
    if method != Method::Swap {
        // SAFETY: both slices are this long, and one is exclusive. A fold of one source is a copy that prefetches.
        return unsafe { Reduction::new(DType::U8, ReduceOp::BitOr).fold(to, &[from.as_ptr()], len, 1, stores) };
    }
    // We will be the next to write a swap buffer. A plain read may leave the sender with a copy of each line, which
    // that write would have to take away in a second trip between the cores.
    let prefetch = |tile: &[u8]| kernels::prefetch_for_write(tile.as_ptr_range().start, tile.as_ptr_range().end);
    let mut ahead = from[..len].chunks(TILE);
    prefetch(ahead.next().unwrap_or_default());
    for (into, from) in into.chunks_mut(TILE).zip(from[..len].chunks(TILE)) {
        prefetch(ahead.next().unwrap_or_default());
        // SAFETY: `into` is exclusive, and at least as long as `from`.
        unsafe { kernels::copy(into.as_mut_ptr(), from.as_ptr(), from.len(), stores) };
    }
}

impl Wire for ShmWire {
    const EAGER_LIMIT: usize = 4 * CELL_BYTES;
    const POLL_COST: u32 = 1;

    #[inline(always)]
    fn write(&mut self, _: &Context, peer: usize, head: &[u8], body: &[u8], whole: usize) -> Result<usize> {
        // No frame has so long a head, but the copies below rely on that.
        if head.len() > HEAD_BYTES {
            return Ok(self.write_short(peer, &head[..HEAD_BYTES], &[]));
        }
        Ok(match body.len() {
            ..SMALL_BELOW => self.write_short(peer, head, body),
            _ => self.write_long(peer, head, body, whole),
        })
    }

    #[inline]
    fn senders(&mut self, _: &Context, _: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        found.extend(self.front().map(|(sender, _)| sender));
        Ok(())
    }

    #[inline]
    fn read(&mut self, peer: usize, into: &mut [u8], whole: usize) -> io::Result<usize> {
        let Some((cell, unread)) = self.unread(peer) else { return Ok(0) };
        let count = unread.len().min(into.len());
        let (into, from, mode) = (&mut into[..count], &unread[..count], mode_of(cell));
        let stores = mode.result_stores(whole);
        if count >= SMALL_BELOW && mode.prefetches() {
            copy_prefetching(into, from, mode.method(), stores);
        } else {
            // SAFETY: two slices of this length, one of them exclusive.
            unsafe { kernels::copy(into.as_mut_ptr(), from.as_ptr(), count, stores) };
        }
        self.skip(peer, count);
        Ok(count)
    }

    #[inline]
    fn peek(&self, peer: usize) -> &[u8] {
        self.unread(peer).map_or(&[], |(_, unread)| unread)
    }

    #[inline]
    fn spin_for_bytes(&self, waiter: &mut Waiter<'_>) -> bool {
        let fifo = self.own();
        while self.reader.front(fifo).is_none() {
            if !waiter.spin(Self::POLL_COST) {
                return false;
            }
        }
        true
    }

    #[inline]
    fn skip(&mut self, peer: usize, count: usize) {
        let fifo = &self.state.map.of(self.rank).fifo;
        let cell = &fifo.cells[self.reader.next().cell::<Fifo>()];
        let (inline, body) = cell.lengths();
        self.consumed += count;
        if self.consumed >= inline + body {
            if peer < self.rank {
                self.tuner.follow(mode_of(cell));
            }
            if let Some(buffer) = swap_buffer_of(cell) {
                self.swap_buffers.keep(&fifo.swap, self.reader.next().cell::<Fifo>(), buffer);
            }
            (self.consumed, self.ahead) = (0, self.ahead.saturating_sub(1));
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
        self.ahead = 0;
        self.tuner.begin(&mut self.state, transfers);
    }

    #[inline]
    fn finish(&mut self, _: &Context) -> Result<()> {
        self.tuner.finish(&mut self.state.tuner)
    }

    fn abandon(&mut self) {
        abandon::mark(&self.state.map, self.rank);
    }

    #[inline]
    fn is_zero_copy(&self, _: usize, body: Part) -> bool {
        body.is_host && self.tuner.mode.method().is_single_copy(body.span.len)
    }

    unsafe fn fetch(&mut self, waiter: &mut Waiter<'_>, peer: usize, address: u64, into: Part) -> Result<bool> {
        let Some(cma) = self.state.cma.as_ref().filter(|_| into.is_host) else { return Ok(false) };
        // SAFETY: the caller promises that `into` is writable, and it is host memory.
        let into = unsafe { &mut *into.span.raw_bytes() };
        cma.read(&self.state.map, waiter.context(), peer, address, into)
    }
}
