//! The layout of a FIFO's cells.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

/// The most bytes of a message's body that go in one cell.
pub(super) const CELL_BYTES: usize = 64 << 10;

/// One element of a FIFO, which holds part of one sender's byte stream.
#[repr(C, align(128))]
pub(super) struct Cell {
    pub stamp: AtomicU64,
    pub sender: AtomicU16,
    /// The size class of the sender's batch, or 0 if that is not tuned, and then the sender's method for it.
    pub tuning: [AtomicU8; 2],
    pub len: AtomicU32,
    data: UnsafeCell<[u8; Cell::CAPACITY]>,
}

impl Cell {
    /// A cell has room for a frame's head as well as the body.
    pub const CAPACITY: usize = 112 + CELL_BYTES;

    #[inline]
    pub fn data(&self) -> *mut u8 {
        self.data.get().cast()
    }

    /// The bytes of data in the cell. Another process wrote the length, so it is capped at the capacity.
    #[inline]
    pub fn filled(&self) -> usize {
        (self.len.load(Ordering::Relaxed) as usize).min(Self::CAPACITY)
    }
}
