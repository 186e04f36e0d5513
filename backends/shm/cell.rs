//! The layout of a FIFO's cells.
//!
//! A frame's head and a short body are *inline*: they follow the cell's header, so that one transfer between cores
//! brings the stamp and a small message. A long body starts on a cache line of its own, away from the line that the
//! reader is polling, and is copied in whole lines.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering};

/// The most bytes of a message's body that go in one cell.
pub(super) const CELL_BYTES: usize = 64 << 10;
/// The room for inline bytes before a long body.
pub(super) const HEAD_BYTES: usize = 112;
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
    data: UnsafeCell<[u8; HEAD_BYTES + CELL_BYTES]>,
}

const _: () = assert!(std::mem::offset_of!(Cell, data) + HEAD_BYTES == align_of::<Cell>());

impl Cell {
    #[inline]
    pub fn inline(&self) -> *mut u8 {
        self.data.get().cast()
    }

    /// The room for a long body, which is [`CELL_BYTES`] long.
    #[inline]
    pub fn body(&self) -> *mut u8 {
        self.inline().wrapping_add(HEAD_BYTES)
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
