//! The layout of the 64-bit tags by which UCX matches our messages.

use crate::bootstrap::config::MAX_RANKS;

/// What a message is for. Its tag is made of this, its group's id, its sender's rank and a number.
#[derive(Clone, Copy)]
pub(super) enum MessageKind {
    Head,
    Body,
    Confirmation,
    Stream,
    ZeroCopy,
    ZeroCopyConfirmation,
    Handshake,
    Probe,
}

pub(super) const RANK_SHIFT: u32 = 32;
pub(super) const GROUP_SHIFT: u32 = 45;
const _: () = assert!(MAX_RANKS <= 1 << (GROUP_SHIFT - RANK_SHIFT));

/// `group_id` is the id that the group has on the receiver's worker.
#[inline]
pub(super) const fn tag(kind: MessageKind, group_id: u16, sender: usize, number: u64) -> u64 {
    (kind as u64) << 61 | (group_id as u64) << GROUP_SHIFT | (sender as u64) << RANK_SHIFT | number as u32 as u64
}
