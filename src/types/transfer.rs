//! The sends and receives that a batch is made of.

use std::marker::PhantomData;

use crate::types::buffer::{Buf, BufMut, Region};

/// One send or receive in a [`batch`](crate::Communicator::batch).
///
/// A receive matches the earliest message from its peer that has the same tag. Their types must be equal, and so must
/// their lengths, except with [`or_shorter`](Self::or_shorter).
#[derive(Debug)]
pub struct Transfer<'a> {
    pub(crate) region: Region,
    pub(crate) is_send: bool,
    pub(crate) peer: Option<usize>,
    pub(crate) key: u64,
    pub(crate) source: Option<usize>,
    /// The length of the whole buffer, if the message may be shorter. `region` is then cut to the message when that comes.
    pub(crate) capacity: Option<usize>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Transfer<'a> {
    /// The key of messages that carry part of a collective. It lies above every tag.
    pub(crate) const COLLECTIVE_KEY: u64 = 1 << 32;

    #[inline]
    fn new(region: Region, is_send: bool, peer: Option<usize>) -> Self {
        Self { region, is_send, peer, key: 0, source: None, capacity: None, borrow: PhantomData }
    }

    /// Copies the transfer without its lifetime, for handing it to another thread.
    ///
    /// # Safety
    /// The copy must be out of use before the borrow of the buffer ends.
    pub(crate) unsafe fn detached(&self) -> Transfer<'static> {
        Transfer { key: self.key, capacity: self.capacity, ..Transfer::new(self.region, self.is_send, self.peer) }
    }

    /// Makes a transfer that carries `len` bytes of a collective.
    ///
    /// # Safety
    /// The bytes must be host memory that stays valid for as long as the transfer is in use.
    #[inline]
    pub(crate) unsafe fn of_piece(ptr: *mut u8, len: usize, is_send: bool, peer: usize) -> Self {
        Self { key: Self::COLLECTIVE_KEY, ..Self::new(Region { ptr, len, ..Region::NONE }, is_send, Some(peer)) }
    }

    /// Sends `buf` to rank `peer`.
    #[inline]
    pub fn send(buf: Buf<'a>, peer: usize) -> Self {
        Self::new(buf.region, true, Some(peer))
    }

    /// Fills `buf` from rank `peer`.
    #[inline]
    pub fn recv(buf: BufMut<'a>, peer: usize) -> Self {
        Self::new(buf.region, false, Some(peer))
    }

    /// Fills `buf` from whichever other rank sends first. [`source`](Self::source) tells which.
    #[inline]
    pub fn recv_any(buf: BufMut<'a>) -> Self {
        Self::new(buf.region, false, None)
    }

    /// Sets the tag, which is 0 by default.
    #[inline]
    #[must_use]
    pub fn tag(self, tag: u32) -> Self {
        Self { key: tag.into(), ..self }
    }

    /// Lets a receive take a message that is shorter than its buffer, whose rest is left as it is.
    /// [`count`](Self::count) then tells the length. NCCL and RCCL cannot do that for device memory.
    #[must_use]
    pub fn or_shorter(self) -> Self {
        Self { capacity: self.capacity.or((!self.is_send).then_some(self.region.len)), ..self }
    }

    /// The number of elements in the buffer, or in the message once a receive is complete.
    pub fn count(&self) -> usize {
        self.region.len
    }

    /// The rank that a completed receive came from.
    pub fn source(&self) -> Option<usize> {
        self.source
    }
}

/// These methods are for backends.
impl Transfer<'_> {
    /// The other rank, or `None` for [`recv_any`](Self::recv_any).
    pub fn peer(&self) -> Option<usize> {
        self.peer
    }

    /// The value that a send and a receive must share to match. It is the tag, or above `u32::MAX` for the library's
    /// own messages.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The buffer of a send.
    pub fn outgoing(&self) -> Option<Buf<'_>> {
        // SAFETY: the region came from a `Buf` that outlives `self`.
        self.is_send.then(|| unsafe { Buf::from_region(self.region) })
    }

    /// The buffer of a receive.
    pub fn incoming(&mut self) -> Option<BufMut<'_>> {
        // SAFETY: the region came from a `BufMut` that outlives `self`, which is borrowed exclusively.
        (!self.is_send).then(|| unsafe { BufMut::from_region(self.region) })
    }

    /// Cuts a receive to a message of `count` elements, if it allows a [shorter](Self::or_shorter) one. Call it before
    /// comparing the lengths.
    pub fn fit_to(&mut self, count: usize) {
        if self.capacity.is_some() {
            self.region.len = self.region.len.min(count);
        }
    }

    /// Records which rank a receive came from.
    pub fn set_source(&mut self, rank: usize) {
        self.source = Some(rank);
    }
}
