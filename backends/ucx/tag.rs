//! The layout of the 64-bit tags by which UCX matches our messages.

use crate::bootstrap::config::MAX_RANKS;

/// What a message is for. With its group, its sender's rank and a number, that makes its tag.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Head,
    Body,
    Confirmation,
    Stream,
    Lent,
    LentConfirmation,
    Greeting,
    Probe,
}

pub(super) const RANK_SHIFT: u32 = 32;
pub(super) const GROUP_SHIFT: u32 = 45;
const _: () = assert!(MAX_RANKS <= 1 << (GROUP_SHIFT - RANK_SHIFT));

/// `group` is the number that the receiver knows it by.
#[inline]
pub(super) const fn tag(kind: Kind, context: u16, sender: usize, number: u64) -> u64 {
    (kind as u64) << 61 | (context as u64) << GROUP_SHIFT | (sender as u64) << RANK_SHIFT | number as u32 as u64
}
