//! Messages whose receive the program dropped after they had matched it. They go to the next receive that matches.

use super::frame::{Frame, kind};
use super::{Access, Part};
use crate::platform::memory;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct Requeued {
    pub from: usize,
    pub frame: Frame,
    /// The serial of the first receive that took the message. For one peer and tag, serials follow the order of
    /// sending.
    pub serial: u64,
    pub body: Vec<u8>,
}

impl Requeued {
    /// # Safety
    /// The buffer of `send` must be in memory that `access` reaches.
    pub unsafe fn copy_of(access: &mut impl Access, send: &Transfer<'_>, from: usize, serial: u64) -> Result<Self> {
        let whole = Part::from(send.region);
        let mut body = memory::with_capacity(whole.span.len, "the message of a dropped receive")?;
        while body.len() < whole.span.len {
            // SAFETY: the caller's promise.
            body.extend_from_slice(unsafe { access.readable(whole, body.len()) }?);
        }
        Ok(Self { from, frame: Frame::describing(kind::EAGER, send), serial, body })
    }

    /// Whether `transfer` receives this message. `rank` is our own, whose messages no receive from any rank takes.
    pub fn matches(&self, transfer: &Transfer<'_>, rank: usize) -> bool {
        !transfer.is_send
            && transfer.key == self.frame.key()
            && transfer.peer.map_or(self.from != rank, |peer| peer == self.from)
    }
}
