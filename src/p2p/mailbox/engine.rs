//! The progress engine, which matches a mailbox's transfers and moves them along, frame by frame.

use super::frame::{Frame, kind, malformed};
use super::peer::{CREDIT_UNIT, Incoming, Outgoing, credits_for};
use super::queue::{Entry, MatchQueue};
use super::requeued::Requeued;
use super::state::{Mailbox, TransferState, reading};
use super::{Access, Part, Wire};
use crate::comm::validate::MAX_BATCH;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::types::error::Result;
use crate::types::transfer::Transfer;

/// Reads from `peer`. A broken link is an error only if `is_needed`, that is, if a transfer waits for that very peer.
#[inline]
fn read(
    wire: &mut impl Wire,
    context: &Context,
    (peer, is_needed): (usize, bool),
    into: &mut [u8],
    whole: usize,
) -> Result<usize> {
    match wire.read(peer, into, whole) {
        Err(cause) if is_needed => Err(context.blame_link(peer, cause)),
        // A receive from any rank can still be matched by another peer.
        read => Ok(read.unwrap_or(0)),
    }
}

/// Writes as much of `outgoing` as the wire takes. Returns whether that was anything.
#[inline(always)]
fn write(
    wire: &mut impl Wire,
    access: &mut impl Access,
    context: &Context,
    peer: usize,
    outgoing: &mut Outgoing,
) -> Result<bool> {
    let head = &bytemuck::bytes_of(&outgoing.frame)[..outgoing.frame.len()];
    let in_head = outgoing.written.min(head.len());
    // SAFETY: the body is that of a send, which does not finish before its frame is written.
    let body = unsafe { access.readable(outgoing.body, outgoing.written - in_head) }?;
    let written = wire.write(context, peer, &head[in_head..], body, outgoing.body.span.len)?;
    outgoing.written += written;
    Ok(written > 0)
}

/// A mailbox, borrowed together with all that is needed to make progress on its transfers.
///
/// Every [`Part`] that the engine gives to `access` or to the wire lies inside an unfinished transfer.
pub(crate) struct ProgressEngine<'a, 'g, 't, W, A> {
    pub mailbox: &'a mut Mailbox<W>,
    pub access: &'a mut A,
    pub waiter: &'a mut Waiter<'g>,
    /// Every engine on one mailbox must get the same list. Only entries that have finished may be replaced.
    pub transfers: &'a mut [Transfer<'t>],
}

impl<W: Wire, A: Access> ProgressEngine<'_, '_, '_, W, A> {
    /// Starts the transfer at `index`.
    ///
    /// # Safety
    /// The transfer must have been validated, and be in memory that `access` reaches. Its buffer must be left alone
    /// until it is done or cancelled, or the wire is abandoned. After an error the mailbox must not be used again.
    #[inline(always)]
    pub unsafe fn post(&mut self, index: usize) -> Result<()> {
        let mailbox = &mut *self.mailbox;
        mailbox.reserve(self.transfers.len());
        (mailbox.serial, mailbox.unfinished) = (mailbox.serial + 1, mailbox.unfinished + 1);
        mailbox.states[index] = TransferState { reply_from: None, serial: mailbox.serial };
        if !mailbox.requeued.is_empty() && self.match_requeued(index)? {
            return Ok(());
        }
        match self.transfers[index] {
            Transfer { peer: Some(peer), .. } if peer == self.waiter.context().rank() => self.post_on_self(index, peer),
            Transfer { peer: Some(peer), is_send: true, .. } => self.post_send(index, peer),
            _ => self.post_recv(index),
        }
    }

    /// Writes and reads what the wire allows. Returns whether that was anything.
    #[inline(always)]
    pub fn advance(&mut self) -> Result<bool> {
        let mut progressed = false;
        for position in 0..self.mailbox.active.len() {
            let peer = self.mailbox.active[position];
            progressed |= !self.mailbox.peers[peer].outgoing.is_empty() && self.push(peer)?;
        }
        let Mailbox { wire, peers, active, posted_any, senders, .. } = &mut *self.mailbox;
        senders.clear();
        wire.senders(self.waiter.context(), reading(peers, active, posted_any), senders)?;
        for position in 0..senders.len() {
            let peer = self.mailbox.senders[position];
            progressed |= !self.mailbox.is_idle() && (self.pull_short(peer)? || self.pull(peer)?);
        }
        Ok(progressed)
    }

    fn post_on_self(&mut self, index: usize, rank: usize) -> Result<()> {
        let (this, Mailbox { sends_to_self: sends, recvs_from_self: recvs, entries, .. }) =
            (&self.transfers[index], &mut *self.mailbox);
        let (alike, partners) = if this.is_send { (sends, recvs) } else { (recvs, sends) };
        let Some(partner) = partners.take(entries, this.key) else {
            alike.push(entries, index, this.key);
            return Ok(());
        };
        let (send, recv) = if this.is_send { (index, partner) } else { (partner, index) };
        self.check_fit(recv, rank, &Frame::describing(kind::EAGER, &self.transfers[send]))?;
        // SAFETY: both transfers are unfinished, and were checked to be equally long. Two transfers of a batch overlap
        // only as a whole, and a posted receive has its buffer to itself.
        unsafe { self.access.copy(self.transfers[recv].region.into(), self.transfers[send].region.into()) }?;
        self.mailbox.finish(send);
        self.finish_recv(recv, rank);
        Ok(())
    }

    fn post_send(&mut self, index: usize, peer: usize) -> Result<()> {
        let transfer = &self.transfers[index];
        let body = Part::from(transfer.region);
        let (is_zero_copy, cost) = (self.mailbox.wire.is_zero_copy(peer, body), credits_for(body.span.len));
        let mut handle = 0;
        if is_zero_copy {
            self.access.synchronize()?;
            // SAFETY: the send does not finish before the receiver has the message.
            handle = unsafe { self.mailbox.wire.expose(self.waiter.context(), peer, body) }?;
        }
        let state = &mut self.mailbox.peers[peer];
        if !is_zero_copy && body.span.len <= W::EAGER_LIMIT && cost <= state.credits {
            state.credits -= cost;
            let mut outgoing = state.prepare(index, Frame::describing(kind::EAGER, transfer), body);
            if outgoing.frame.is_short_message() && state.outgoing.is_empty() {
                // The frame is written at once, since queueing it would be a good part of a short message's cost.
                write(&mut self.mailbox.wire, self.access, self.waiter.context(), peer, &mut outgoing)?;
                match outgoing.is_written() {
                    true => self.mailbox.finish(index),
                    false => self.mailbox.activate(peer).outgoing.push_back(outgoing),
                }
                return Ok(());
            }
            self.mailbox.activate(peer).outgoing.push_back(outgoing);
        } else {
            let state = self.mailbox.activate(peer);
            let mut rts = Frame::describing(kind::RTS, transfer);
            (rts.send, rts.handle) = (index as u32, handle);
            state.queue(index, rts, Part::EMPTY);
            state.expecting += 1;
        }
        self.push(peer).map(drop)
    }

    fn post_recv(&mut self, index: usize) -> Result<()> {
        let (recv, mailbox) = (&mut self.transfers[index], &mut *self.mailbox);
        if let Some((from, frame, body)) = mailbox.unexpected.take(recv.peer, recv.key) {
            frame.check_fit(recv, from, self.waiter.context())?;
            // SAFETY: the receive is unfinished, and was checked to be as long as the message.
            unsafe { self.access.write_all(&mut recv.region.into(), body) }?;
            return self.deliver(index, from, frame);
        }
        let queue = match recv.peer {
            Some(peer) => {
                mailbox.activate(peer).expecting += 1;
                &mut mailbox.peers[peer].posted
            }
            None => &mut mailbox.posted_any,
        };
        queue.push(&mut mailbox.entries, index, recv.key);
        Ok(())
    }

    /// Takes the earliest receive that a message from `peer` matches.
    fn claim_recv(&mut self, peer: usize, frame: &Frame) -> Result<Option<usize>> {
        let recv = self.mailbox.take_recv(peer, frame.key());
        recv.map_or(Ok(()), |index| self.check_fit(index, peer, frame)).map(|()| recv)
    }

    #[inline(always)]
    fn check_fit(&mut self, index: usize, peer: usize, frame: &Frame) -> Result<()> {
        frame.check_fit(&mut self.transfers[index], peer, self.waiter.context())
    }

    /// Acts on a match. An eager message is in the buffer already. For an RTS, this either fetches the bytes and
    /// answers with a FIN, or answers with a CTS.
    fn deliver(&mut self, index: usize, peer: usize, mut frame: Frame) -> Result<()> {
        if frame.kind == kind::EAGER {
            self.mailbox.peers[peer].credits_to_return += credits_for(frame.body_len());
            self.finish_recv(index, peer);
            return Ok(());
        }
        frame.recv = index as u32;
        let into = Part::from(self.transfers[index].region);
        let is_fetched = frame.handle != 0 && {
            self.access.synchronize()?;
            // SAFETY: the receive is unfinished, and was checked to be as long as the message.
            unsafe { self.mailbox.wire.fetch(self.waiter, peer, frame.handle, into) }?
        };
        if is_fetched {
            self.transfers[index].source = Some(peer);
            frame.kind = kind::FIN;
        } else {
            frame.kind = kind::CTS;
            self.mailbox.peers[peer].expecting += 1;
        }
        self.mailbox.activate(peer).queue(index, frame, Part::EMPTY);
        self.push(peer).map(drop)
    }

    #[inline]
    fn finish_recv(&mut self, index: usize, from: usize) {
        self.transfers[index].source = Some(from);
        self.mailbox.finish(index);
    }

    /// Writes as much as the wire takes. Returns whether that was anything.
    fn push(&mut self, peer: usize) -> Result<bool> {
        let mut progressed = false;
        while let Some(outgoing) = self.mailbox.peers[peer].outgoing.front_mut() {
            progressed |= write(&mut self.mailbox.wire, self.access, self.waiter.context(), peer, outgoing)?;
            if !outgoing.is_written() {
                break;
            }
            // A reply is accepted only from here on. An earlier one could finish a transfer whose frame is still
            // queued.
            match (outgoing.index, outgoing.frame.kind) {
                (index, kind::RTS | kind::CTS) => self.mailbox.states[index].reply_from = Some(peer),
                (index, _) => self.mailbox.finish(index),
            }
            self.mailbox.peers[peer].outgoing.pop_front();
        }
        Ok(progressed)
    }

    /// Waits briefly for the message of the receive at `index`, and takes it without posting the receive. This is done
    /// only for a short message that nothing else can match or be held up by. Returns whether the receive is done.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn receive_unposted(&mut self, index: usize) -> Result<bool> {
        let (Transfer { peer, key, region, .. }, mailbox) = (&self.transfers[index], &*self.mailbox);
        let (Some(peer), wanted) = (*peer, *key) else { return Ok(false) };
        let has_arrived = mailbox.is_idle()
            && region.bytes() <= Frame::LONGEST_SHORT_BODY
            && peer != self.waiter.context().rank()
            && mailbox.requeued.is_empty()
            && mailbox.unexpected.messages_from(peer) == 0
            && mailbox.wire.spin_for_bytes(self.waiter);
        Ok(has_arrived && self.take_short(peer, |_, _, key| (key == wanted).then_some(index))?.is_some())
    }

    /// Takes a short message in one step, if all of it is there and a receive names its sender.
    #[inline(always)]
    fn pull_short(&mut self, peer: usize) -> Result<bool> {
        if self.mailbox.posted_any.is_empty()
            && let Some(index) = self.take_short(peer, MatchQueue::take)?
        {
            self.mailbox.peers[peer].expecting -= 1;
            self.mailbox.finish(index);
            return Ok(true);
        }
        Ok(false)
    }

    /// If all of a short message from `peer` is there, fills the receive that `recv_for` gives for its key, and returns
    /// that. `recv_for` also gets the peer's posted receives.
    #[inline(always)]
    fn take_short(
        &mut self,
        peer: usize,
        recv_for: impl FnOnce(&mut MatchQueue, &mut [Entry], u64) -> Option<usize>,
    ) -> Result<Option<usize>> {
        let Mailbox { wire, peers, entries, max_credits, .. } = &mut *self.mailbox;
        let state = &mut peers[peer];
        if state.incoming.head_read == 0
            && let Some((frame, body)) = Frame::short_message(wire.peek(peer))
            && let Some(index) = recv_for(&mut state.posted, entries, frame.key())
        {
            let recv = &mut self.transfers[index];
            frame.check_fit(recv, peer, self.waiter.context())?;
            // SAFETY: the receive is unfinished, and was checked to be as long as the message.
            unsafe { self.access.write_all(&mut recv.region.into(), body) }?;
            wire.skip(peer, Frame::SHORT + frame.body_len());
            state.regain_credits(&frame, *max_credits);
            state.credits_to_return += credits_for(frame.body_len());
            recv.source = Some(peer);
            return Ok(Some(index));
        }
        Ok(None)
    }

    /// Reads more of the frame that is arriving, at most to its end. Returns whether there was anything to read.
    fn pull(&mut self, peer: usize) -> Result<bool> {
        let mut incoming = self.mailbox.peers[peer].incoming;
        let before = (incoming.head_read, incoming.body_read);
        let (wire, context, is_needed) =
            (&mut self.mailbox.wire, self.waiter.context(), self.mailbox.peers[peer].expecting > 0);
        let had_head = incoming.head_read == incoming.frame.len();
        while incoming.head_read < incoming.frame.len() {
            let wanted = incoming.head_read..incoming.frame.len();
            match read(wire, context, (peer, is_needed), &mut bytemuck::bytes_of_mut(&mut incoming.frame)[wanted], 0)? {
                0 => break,
                count => incoming.head_read += count,
            }
        }
        if incoming.head_read == incoming.frame.len() {
            if !had_head {
                incoming.recv = self.open_frame(peer, &incoming.frame)?;
            }
            if incoming.body_read < incoming.frame.body_len() {
                let (state, whole) = (&mut self.mailbox.peers[peer], incoming.frame.body_len());
                let from = (peer, state.expecting > 0);
                let mut fill = |room: &mut [u8]| read(&mut self.mailbox.wire, context, from, room, whole);
                incoming.body_read += match incoming.recv.map(|index| Part::from(self.transfers[index].region)) {
                    // SAFETY: this is the unfilled rest of an unfinished receive.
                    Some(to) => unsafe { self.access.fill(to.after(incoming.body_read), fill) }?,
                    None => fill(&mut state.unexpected_body[incoming.body_read..])?,
                };
            }
            if incoming.body_read == incoming.frame.body_len() {
                self.mailbox.peers[peer].incoming = Incoming::default();
                return self.close_frame(peer, incoming.frame, incoming.recv).map(|()| true);
            }
        }
        self.mailbox.peers[peer].incoming = incoming;
        Ok(before != (incoming.head_read, incoming.body_read))
    }

    /// Checks a frame whose head has arrived, and finds the receive that its body goes to.
    fn open_frame(&mut self, peer: usize, frame: &Frame) -> Result<Option<usize>> {
        let max_credits = self.mailbox.max_credits;
        self.mailbox.peers[peer].regain_credits(frame, max_credits);
        match frame.kind {
            kind::EAGER => {
                let room = (max_credits * CREDIT_UNIT).saturating_sub(self.mailbox.unexpected.bytes_from(peer));
                if frame.bytes > room as u64 {
                    return Err(malformed(peer));
                }
                let recv = self.claim_recv(peer, frame)?;
                match recv {
                    Some(_) => self.mailbox.activate(peer).expecting += 1,
                    None => self.mailbox.peers[peer].unexpected_body.resize(frame.body_len(), 0),
                }
                Ok(recv)
            }
            kind::DATA => {
                let index = self.accept_reply(peer, frame.recv, false)?;
                self.check_fit(index, peer, frame).map(|()| Some(index))
            }
            kind::RTS | kind::CTS | kind::FIN => Ok(None),
            _ => Err(malformed(peer)),
        }
    }

    /// Checks a transfer's index that came off the wire. That transfer must be waiting for a reply from this very peer.
    fn accept_reply(&mut self, peer: usize, index: u32, is_send: bool) -> Result<usize> {
        let index = index as usize;
        let due = self.mailbox.states.get_mut(index).and_then(|state| state.reply_from.take());
        if due == Some(peer) && self.transfers[index].is_send == is_send { Ok(index) } else { Err(malformed(peer)) }
    }

    /// Acts on a frame that has arrived in full.
    fn close_frame(&mut self, peer: usize, frame: Frame, recv: Option<usize>) -> Result<()> {
        if recv.is_some() || matches!(frame.kind, kind::CTS | kind::FIN) {
            let expecting = &mut self.mailbox.peers[peer].expecting;
            *expecting = expecting.saturating_sub(1);
        }
        match (frame.kind, recv) {
            (kind::DATA, Some(index)) => self.finish_recv(index, peer),
            (_, Some(index)) => self.deliver(index, peer, frame)?,
            (kind::FIN, _) => {
                let index = self.accept_reply(peer, frame.send, true)?;
                self.mailbox.finish(index);
            }
            (kind::CTS, _) => {
                let index = self.accept_reply(peer, frame.send, true)?;
                let mut data = Frame::describing(kind::DATA, &self.transfers[index]);
                data.recv = frame.recv;
                self.mailbox.peers[peer].queue(index, data, self.transfers[index].region.into());
                self.push(peer)?;
            }
            // This is an RTS, or an eager message that had no receive when it began to arrive, and may have one now.
            _ => match self.claim_recv(peer, &frame)? {
                Some(index) => {
                    let body = &self.mailbox.peers[peer].unexpected_body[..frame.body_len()];
                    // SAFETY: the receive is unfinished, and was checked to be as long as the message.
                    unsafe { self.access.write_all(&mut self.transfers[index].region.into(), body) }?;
                    self.deliver(index, peer, frame)?;
                }
                None => {
                    let Mailbox { unexpected, peers, max_credits, .. } = &mut *self.mailbox;
                    if unexpected.messages_from(peer) >= *max_credits + MAX_BATCH {
                        return Err(malformed(peer));
                    }
                    unexpected.push(peer, &frame, &peers[peer].unexpected_body[..frame.body_len()]);
                }
            },
        }
        Ok(())
    }
}

/// Messages that are put back after the program has dropped their receive.
impl<W: Wire, A: Access> ProgressEngine<'_, '_, '_, W, A> {
    /// Gives the message of a dropped receive to the earliest receive that matches it, or else requeues a copy.
    /// `message` is described as a send whose peer is the rank that it came from.
    ///
    /// # Safety
    /// The buffer of `message` must be in memory that `access` reaches. After an error the mailbox must not be used
    /// again.
    pub unsafe fn put_back(&mut self, message: &Transfer<'_>, serial: u64) -> Result<()> {
        let rank = self.waiter.context().rank();
        let from = message.peer.unwrap_or(rank);
        // SAFETY: the caller's promise.
        let message = unsafe { Requeued::copy_of(self.access, message, from, serial) }?;
        let waiting = if from == rank {
            self.mailbox.recvs_from_self.take(&mut self.mailbox.entries, message.frame.key())
        } else {
            self.claim_recv(from, &message.frame)?
        };
        match waiting {
            Some(index) => self.deliver_requeued(message, index),
            None => {
                self.mailbox.requeued.insert(message, rank);
                Ok(())
            }
        }
    }

    /// Finishes a new receive that a requeued message matches, or a new send to self that has to queue up behind such a
    /// message. Returns whether the transfer was finished.
    #[cold]
    fn match_requeued(&mut self, index: usize) -> Result<bool> {
        let (rank, this, mailbox) = (self.waiter.context().rank(), &self.transfers[index], &mut *self.mailbox);
        if !this.is_send
            && let Some(message) = mailbox.requeued.take(this.peer, this.key)
        {
            return self.deliver_requeued(message, index).map(|()| true);
        }
        // A batch has one receive for each send to self. If a requeued message takes that receive, the send must not
        // wait for another.
        let is_behind = this.is_send
            && this.peer == Some(rank)
            && mailbox.requeued.contains(rank, this.key)
            && mailbox.sends_to_self.find(&mut mailbox.entries, this.key).is_none();
        if is_behind {
            // SAFETY: the send is unfinished, so `access` reaches its buffer.
            mailbox.requeued.insert(unsafe { Requeued::copy_of(self.access, this, rank, mailbox.serial) }?, rank);
            mailbox.finish(index);
        }
        Ok(is_behind)
    }

    fn deliver_requeued(&mut self, message: Requeued, index: usize) -> Result<()> {
        self.check_fit(index, message.from, &message.frame)?;
        // SAFETY: the receive is unfinished, and was checked to be as long as the message.
        unsafe { self.access.write_all(&mut self.transfers[index].region.into(), &message.body) }?;
        // The receive takes over the serial, so that the message keeps its place if it is put back again.
        self.mailbox.states[index].serial = message.serial;
        self.finish_recv(index, message.from);
        Ok(())
    }
}
