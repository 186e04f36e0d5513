//! The frames that two mailboxes exchange over a wire.

use bytemuck::{Pod, Zeroable};

use crate::types::logical_type::TypeCode;
use crate::types::transfer::Transfer;

pub(super) mod kind {
    /// A whole message, with its bytes.
    pub const EAGER: u8 = 1;
    /// Announces a message that stays with its sender until it is matched.
    pub const OFFER: u8 = 2;
    /// The receiver wants the bytes of an offer.
    pub const ASK: u8 = 3;
    /// The bytes that were asked for.
    pub const DATA: u8 = 4;
    /// The receiver has fetched the bytes of an offer itself.
    pub const TAKEN: u8 = 5;
}

/// The frame of a short eager message ends after `bytes`, so that both fit one cache line. Any other is a whole line,
/// for the reason given at [`Header`](crate::coll::Header).
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Frame {
    pub kind: u8,
    /// The type, and above it the top of the key.
    dtype: u8,
    /// Eager allowance given back to the frame's receiver.
    pub credit: u16,
    tag: u32,
    pub bytes: u64,
    /// The message's index at its sender and at its receiver.
    pub send: u32,
    pub recv: u32,
    /// The ticket with which an offer can be fetched, or 0.
    pub ticket: u64,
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

    /// The length on the wire. Until `bytes` has arrived, it is no more than the true one.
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
