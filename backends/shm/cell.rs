//! The layout of a FIFO's cells.
//!
//! A frame's head and a short body are *inline*: they follow the cell's header, so that one transfer between cores
//! brings the stamp and a small message. A long body starts on a cache line of its own, away from the line that the
//! reader is polling, and is copied in whole lines. It may also be in a swap buffer, whose id then comes before the
//! inline bytes.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

/// The most bytes of a message's body that go in one cell.
pub(super) const CELL_BYTES: usize = 64 << 10;
/// The bytes between a cell's header and its long body.
const GAP_BYTES: usize = 112;
/// The room for inline bytes in a cell that has a long body.
pub(super) const HEAD_BYTES: usize = GAP_BYTES - size_of::<u32>();
/// The lowest bits of a cell's `lengths` are the number of its inline bytes, and the rest that of its long body.
const INLINE_BITS: u32 = 15;

/// One element of a FIFO, which holds part of one sender's byte stream.
#[repr(C, align(128))]
pub(super) struct Cell {
    pub stamp: AtomicU64,
    pub sender: AtomicU16,
    /// The `SendMode` of the sender's batch.
    pub mode: AtomicU16,
    lengths: AtomicU32,
    data: UnsafeCell<[u8; GAP_BYTES + CELL_BYTES]>,
}

const _: () = assert!(std::mem::offset_of!(Cell, data) + GAP_BYTES == align_of::<Cell>());

impl Cell {
    /// The address of the inline bytes, in a cell whose long body has this length.
    #[inline]
    pub fn inline(&self, body: usize) -> *mut u8 {
        self.data.get().cast::<u8>().wrapping_add(if body == 0 { 0 } else { GAP_BYTES - HEAD_BYTES })
    }

    /// In a cell that has a long body, the place for the id of the swap buffer that holds it, if one does.
    #[inline]
    pub fn buffer_id(&self) -> *mut u32 {
        self.data.get().cast()
    }

    /// The room for a long body, which is [`CELL_BYTES`] long.
    #[inline]
    pub fn body(&self) -> *mut u8 {
        self.inline(0).wrapping_add(GAP_BYTES)
    }

    /// The number of inline bytes, and the length of the long body that follows them in the stream. Another process
    /// wrote them, but each fits its room whatever the bits are.
    #[inline]
    pub fn lengths(&self) -> (usize, usize) {
        let lengths = self.lengths.load(Ordering::Relaxed) as usize;
        (lengths % (1 << INLINE_BITS), (lengths >> INLINE_BITS).min(CELL_BYTES))
    }

    #[inline]
    pub fn set_lengths(&self, inline: usize, body: usize) {
        self.lengths.store((inline | body << INLINE_BITS) as u32, Ordering::Relaxed);
    }
}
