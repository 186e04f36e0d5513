//! The frames that two mailboxes exchange over a wire.

use bytemuck::{Pod, Zeroable};

use crate::group::context::Context;
use crate::types::buffer::Contents;
use crate::types::error::{Error, Result, error};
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

pub(super) fn malformed(peer: usize) -> Error {
    error!(Backend by peer, "rank {peer} sent a malformed message")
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
    pub const LONGEST_SHORT_BODY: usize = 2048;
    pub const UNPADDED: usize = std::mem::offset_of!(Self, padding);

    pub fn unpadded(&self) -> [u8; Self::UNPADDED] {
        bytemuck::pod_read_unaligned(&bytemuck::bytes_of(self)[..Self::UNPADDED])
    }

    /// The frame that starts with `head`, and has zeros after that.
    #[inline]
    pub fn padded(head: &[u8]) -> Self {
        let mut frame = Self::default();
        bytemuck::bytes_of_mut(&mut frame)[..head.len()].copy_from_slice(head);
        frame
    }

    /// The short eager message that `bytes` starts with, and its body, if all of it is there.
    #[inline]
    pub fn short_message(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = bytes.split_at_checked(Self::SHORT)?;
        let frame = Self::padded(head);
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
        if self.kind <= kind::EAGER && self.bytes <= Self::LONGEST_SHORT_BODY as u64 {
            Self::SHORT
        } else {
            size_of::<Self>()
        }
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

    /// Fails unless this message from `peer` has the length and the type that `recv` expects. A receive that allows a
    /// shorter message is cut to its length.
    #[inline(always)]
    pub fn check_fit(&self, recv: &mut Transfer<'_>, peer: usize, context: &Context) -> Result<()> {
        let fits = (self.bytes, self.declared()) == (recv.region.bytes() as u64, recv.region.declared);
        if fits { Ok(()) } else { self.fit_or_mismatch(recv, peer, context) }
    }

    #[cold]
    fn fit_or_mismatch(self, recv: &mut Transfer<'_>, peer: usize, context: &Context) -> Result<()> {
        let (declared, tag, rank) = (self.declared(), self.key(), context.rank());
        let size = declared.dtype().ok_or_else(|| malformed(peer))?.size() as u64;
        let (sent, ours) = (Contents { declared, elements: self.bytes / size }, recv.region.contents());
        recv.fit_to(sent.elements as usize);
        if recv.region.contents() == sent && self.bytes.is_multiple_of(size) {
            return Ok(());
        }
        let expected = if recv.capacity.is_some() { "expected at most" } else { "expected" };
        Err(
            error!(Mismatch by peer, "ranks disagree: rank {peer} sent ({sent}, tag {tag}), but rank {rank} {expected} ({ours})"),
        )
    }
}
