//! Messages that a receive had taken when the program gave it up. They go to the next receive that matches.

use super::wire::{Frame, kind};
use super::{Access, Courier, Part, Wire};
use crate::platform::memory;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

pub(super) struct Returned {
    from: usize,
    frame: Frame,
    /// The serial of the first receive that took it. Those of one peer and tag follow the order of sending.
    serial: u64,
    body: Vec<u8>,
}

impl<W: Wire, A: Access> Courier<'_, '_, '_, W, A> {
    /// `message` is a send whose peer is the rank that it came from.
    ///
    /// # Safety
    /// Its buffer must be in memory that `access` reaches. After an error the mailbox must not be used again.
    pub unsafe fn put_back(&mut self, message: &Transfer<'_>, serial: u64) -> Result<()> {
        let rank = self.waiter.context().rank();
        let from = message.peer.unwrap_or(rank);
        // SAFETY: the caller's promise.
        let message = unsafe { Returned::copy_of(self.access, message, from, serial) }?;
        let waiting = if from == rank {
            let is_for_it = |&mut index: &mut usize| message.matches(&self.transfers[index], rank);
            self.mailbox.posted_on_self.extract_if(.., is_for_it).next()
        } else {
            self.claim_recv(from, &message.frame)?
        };
        match waiting {
            Some(index) => self.hand_over(message, index),
            None => {
                let position = self.mailbox.returned.partition_point(|other| other.serial < serial);
                self.mailbox.returned.insert(position, message);
                Ok(())
            }
        }
    }

    /// Finishes a new transfer that a returned message bears on. Returns whether it did.
    #[cold]
    pub(super) fn meet_returned(&mut self, index: usize) -> Result<bool> {
        let (rank, this, mailbox) = (self.waiter.context().rank(), &self.transfers[index], &mut *self.mailbox);
        if let Some(position) = mailbox.returned.iter().position(|message| message.matches(this, rank)) {
            let message = mailbox.returned.remove(position);
            return self.hand_over(message, index).map(|()| true);
        }
        // A batch has one receive for each send to self. If a returned message takes that, the send must not wait.
        let is_behind = this.is_send
            && this.peer == Some(rank)
            && mailbox.returned.iter().any(|message| (message.from, message.frame.key()) == (rank, this.key))
            && mailbox.posted_on_self.iter().all(|&other| self.transfers[other].key != this.key);
        if is_behind {
            // SAFETY: an unfinished transfer.
            mailbox.returned.push(unsafe { Returned::copy_of(self.access, this, rank, mailbox.serial) }?);
            mailbox.finish(index);
        }
        Ok(is_behind)
    }

    fn hand_over(&mut self, message: Returned, index: usize) -> Result<()> {
        self.check_fit(index, message.from, &message.frame)?;
        // SAFETY: a receive, as long as the message.
        unsafe { self.access.write_all(&mut self.transfers[index].region.into(), &message.body) }?;
        // So that the message keeps its place if it is put back again.
        self.mailbox.standings[index].serial = message.serial;
        self.finish_recv(index, message.from);
        Ok(())
    }
}

impl Returned {
    /// # Safety
    /// The buffer of `send` must be in memory that `access` reaches.
    unsafe fn copy_of(access: &mut impl Access, send: &Transfer<'_>, from: usize, serial: u64) -> Result<Self> {
        let whole = Part::from(send.region);
        let mut body = memory::with_capacity(whole.span.len, "the message of a dropped receive")?;
        while body.len() < whole.span.len {
            // SAFETY: the caller's promise.
            body.extend_from_slice(unsafe { access.readable(whole, body.len()) }?);
        }
        Ok(Self { from, frame: Frame::describing(kind::EAGER, send), serial, body })
    }

    /// `rank` is this one, which a receive from any rank does not take from.
    fn matches(&self, transfer: &Transfer<'_>, rank: usize) -> bool {
        !transfer.is_send
            && transfer.key == self.frame.key()
            && transfer.peer.map_or(self.from != rank, |peer| peer == self.from)
    }
}
