//! The frames that two mailboxes exchange over a wire.

use bytemuck::{Pod, Zeroable};

use crate::types::logical_type::TypeCode;
use crate::types::transfer::Transfer;

/// The values of [`Frame::kind`].
pub(super) mod kind {
    /// A whole message, with its bytes.
    pub const EAGER: u8 = 1;
    /// Request to send: announces a message that stays with its sender until it is matched.
    pub const RTS: u8 = 2;
    /// Clear to send: a receive has matched the RTS, and wants its bytes.
    pub const CTS: u8 = 3;
    /// The bytes of a message, in reply to a CTS.
    pub const DATA: u8 = 4;
    /// The receiver has matched the RTS and fetched the bytes itself, so the send is finished.
    pub const FIN: u8 = 5;
}

/// The header of everything that goes over a wire.
///
/// The frame of a short eager message ends after `bytes`, so that a few bytes of body fit the same cache line. Any
/// other frame is a whole line, for the reason given at [`Header`](crate::coll::Header).
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frame {
    pub kind: u8,
    /// The element type in the low bits, and above it the bits of the matching key that do not fit in `tag`.
    dtype: u8,
    /// The eager credits that are given back to the frame's receiver.
    pub credits: u16,
    tag: u32,
    pub bytes: u64,
    /// The message's index at its sender and at its receiver.
    pub send: u32,
    pub recv: u32,
    /// In an RTS, the handle with which the receiver can fetch the message, or 0 if it cannot.
    pub handle: u64,
    padding: [u64; 4],
}

impl Frame {
    pub const SHORT: usize = std::mem::offset_of!(Self, send);

    /// The short eager message that `bytes` starts with, and its body, if all of it is there.
    #[inline]
    pub fn short_message(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (mut frame, (head, rest)) = (Self::default(), bytes.split_at_checked(Self::SHORT)?);
        bytemuck::bytes_of_mut(&mut frame)[..Self::SHORT].copy_from_slice(head);
        rest.get(..frame.body_len()).filter(|_| frame.is_short_message()).map(|body| (frame, body))
    }

    #[inline]
    pub fn is_short_message(&self) -> bool {
        self.kind == kind::EAGER && self.len() == Self::SHORT
    }

    #[inline]
    pub fn describing(kind: u8, transfer: &Transfer<'_>) -> Self {
        let dtype = transfer.region.declared.0 | ((transfer.key >> 32) as u8) << TypeCode::BITS;
        Self { kind, dtype, tag: transfer.key as u32, bytes: transfer.region.bytes() as u64, ..Self::default() }
    }

    /// The frame's length on the wire. Until `bytes` has arrived, the result may be too small, but never too large.
    #[inline]
    pub fn len(&self) -> usize {
        if self.kind <= kind::EAGER && self.bytes <= 2048 { Self::SHORT } else { size_of::<Self>() }
    }

    #[inline]
    pub fn body_len(&self) -> usize {
        if matches!(self.kind, kind::EAGER | kind::DATA) { self.bytes as usize } else { 0 }
    }

    #[inline]
    pub fn key(&self) -> u64 {
        u64::from(self.dtype >> TypeCode::BITS) << 32 | u64::from(self.tag)
    }

    #[inline]
    pub fn declared(&self) -> TypeCode {
        TypeCode(self.dtype % (1 << TypeCode::BITS))
    }
}
