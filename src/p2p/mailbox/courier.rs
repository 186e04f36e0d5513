//! Moves a mailbox's transfers along, frame by frame.

use std::collections::VecDeque;

use super::frame::{Frame, kind};
use super::peer::{CREDIT_UNIT, Incoming, Outgoing, Peer, credit_for};
use super::returned::Returned;
use super::state::{Mailbox, Standing, reading};
use super::{Access, Part, Wire};
use crate::comm::validate::MAX_BATCH;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::types::buffer::Contents;
use crate::types::error::{Error, Result, error};
use crate::types::transfer::Transfer;

fn malformed(peer: usize) -> Error {
    error!(Backend by peer, "rank {peer} sent a malformed message")
}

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
        // A receive from any rank can do without this one.
        read => Ok(read.unwrap_or(0)),
    }
}

/// Returns whether the wire took anything.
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

/// Every part that it gives to `access` or the wire is inside an unfinished transfer.
pub(crate) struct Courier<'a, 'g, 't, W, A> {
    pub mailbox: &'a mut Mailbox<W>,
    pub access: &'a mut A,
    pub waiter: &'a mut Waiter<'g>,
    /// The same list every time, but for the entries that have finished.
    pub transfers: &'a mut [Transfer<'t>],
}

impl<W: Wire, A: Access> Courier<'_, '_, '_, W, A> {
    /// # Safety
    /// The transfer must have been validated, and be in memory that `access` reaches. Its buffer must be left alone
    /// until it is done or cancelled, or the wire is abandoned. After an error the mailbox must not be used again.
    #[inline(always)]
    pub unsafe fn post(&mut self, index: usize) -> Result<()> {
        let mailbox = &mut *self.mailbox;
        if mailbox.standings.len() <= index {
            mailbox.standings.resize(self.transfers.len(), Standing::default());
        }
        (mailbox.serial, mailbox.unfinished) = (mailbox.serial + 1, mailbox.unfinished + 1);
        mailbox.standings[index] = Standing { answer_due: None, serial: mailbox.serial };
        if !mailbox.returned.is_empty() && self.meet_returned(index)? {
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
        let (this, waiting) = (&self.transfers[index], &mut self.mailbox.posted_on_self);
        let is_partner = |other: &mut usize| {
            self.transfers[*other].is_send != this.is_send && self.transfers[*other].key == this.key
        };
        let Some(partner) = waiting.extract_if(.., is_partner).next() else {
            waiting.push(index);
            return Ok(());
        };
        let (send, recv) = if this.is_send { (index, partner) } else { (partner, index) };
        self.check_fit(recv, rank, &Frame::describing(kind::EAGER, &self.transfers[send]))?;
        // SAFETY: two unfinished transfers, which are equally long. Those of a batch overlap only as a whole, and a posted
        // receive has its buffer to itself.
        unsafe { self.access.copy(self.transfers[recv].region.into(), self.transfers[send].region.into()) }?;
        self.mailbox.finish(send);
        self.finish_recv(recv, rank);
        Ok(())
    }

    fn post_send(&mut self, index: usize, peer: usize) -> Result<()> {
        let transfer = &self.transfers[index];
        let body = Part::from(transfer.region);
        let (lends, cost) = (self.mailbox.wire.lends(peer, body), credit_for(body.span.len));
        let mut ticket = 0;
        if lends {
            self.access.settle()?;
            // SAFETY: the transfer does not finish before the message is taken.
            ticket = unsafe { self.mailbox.wire.lend(self.waiter.context(), peer, body) }?;
        }
        let state = &mut self.mailbox.peers[peer];
        if !lends && body.span.len <= W::EAGER_LIMIT && cost <= state.credit {
            state.credit -= cost;
            let mut outgoing = state.address(index, Frame::describing(kind::EAGER, transfer), body);
            if outgoing.frame.is_short_message() && state.outgoing.is_empty() {
                // Queueing it first would be a good part of its cost.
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
            let mut offer = Frame::describing(kind::OFFER, transfer);
            (offer.send, offer.ticket) = (index as u32, ticket);
            state.queue(index, offer, Part::EMPTY);
            state.expecting += 1;
        }
        self.push(peer).map(drop)
    }

    fn post_recv(&mut self, index: usize) -> Result<()> {
        let (Transfer { peer, key, region, .. }, ranks) = (&self.transfers[index], self.mailbox.peers.len());
        let (peer, key, region) = (*peer, *key, *region);
        let early_from = |from: usize| Some((from, self.mailbox.peers[from].early.find(key)?));
        let first = self.mailbox.next_any;
        let early = peer.map_or_else(|| (first..ranks).chain(0..first).find_map(early_from), early_from);
        match (early, peer) {
            (Some((from, (position, frame))), _) => {
                self.mailbox.next_any = if peer.is_none() { (from + 1) % ranks } else { self.mailbox.next_any };
                self.check_fit(index, from, &frame)?;
                let mut to = Part::from(region);
                self.mailbox.peers[from].early.take(position, |part| {
                    // SAFETY: part of a receive.
                    unsafe { self.access.write_all(&mut to, part) }
                })?;
                self.deliver(index, from, frame)?;
            }
            (None, Some(peer)) => {
                let state = self.mailbox.activate(peer);
                state.posted.push_back(index);
                state.expecting += 1;
            }
            (None, None) => self.mailbox.posted_any.push_back(index),
        }
        Ok(())
    }

    /// Takes the earliest receive that a message from `peer` matches.
    fn claim_recv(&mut self, peer: usize, frame: &Frame) -> Result<Option<usize>> {
        let Mailbox { peers, posted_any, standings, .. } = &mut *self.mailbox;
        let is_earlier = |one: usize, other: usize| standings[one].serial < standings[other].serial;
        let earliest = |queue: &VecDeque<usize>| {
            queue.iter().copied().enumerate().find(|&(_, index)| self.transfers[index].key == frame.key())
        };
        let index = match (earliest(&peers[peer].posted), earliest(posted_any)) {
            (Some((position, index)), any) if any.is_none_or(|(_, other)| is_earlier(index, other)) => {
                let posted = &mut peers[peer].posted;
                if position == 0 {
                    posted.pop_front()
                } else {
                    posted.remove(position)
                };
                peers[peer].expecting -= 1;
                index
            }
            (_, Some((position, index))) => {
                posted_any.remove(position);
                index
            }
            _ => return Ok(None),
        };
        self.check_fit(index, peer, frame)?;
        Ok(Some(index))
    }

    #[inline(always)]
    fn check_fit(&self, index: usize, peer: usize, frame: &Frame) -> Result<()> {
        let ours = &self.transfers[index].region;
        let fits = (frame.bytes, frame.declared()) == (ours.bytes() as u64, ours.declared);
        if fits { Ok(()) } else { Err(self.misfit(index, peer, *frame)) }
    }

    #[cold]
    fn misfit(&self, index: usize, peer: usize, frame: Frame) -> Error {
        let (declared, tag, rank) = (frame.declared(), frame.key(), self.waiter.context().rank());
        let Some(dtype) = declared.dtype() else { return malformed(peer) };
        let sent = Contents { declared, elements: frame.bytes / dtype.size() as u64 };
        let ours = self.transfers[index].region.contents();
        error!(Mismatch by peer, "ranks disagree: rank {peer} sent ({sent}, tag {tag}), but rank {rank} expected ({ours})")
    }

    /// Acts on a match: an eager message is already in the buffer, and an offer has to be taken up.
    fn deliver(&mut self, index: usize, peer: usize, mut frame: Frame) -> Result<()> {
        if frame.kind == kind::EAGER {
            self.finish_eager(index, peer, &frame);
            return Ok(());
        }
        frame.recv = index as u32;
        let into = Part::from(self.transfers[index].region);
        let is_fetched = frame.ticket != 0 && {
            self.access.settle()?;
            // SAFETY: a receive, as long as the message.
            unsafe { self.mailbox.wire.fetch(self.waiter, peer, frame.ticket, into) }?
        };
        if is_fetched {
            self.transfers[index].source = Some(peer);
            frame.kind = kind::TAKEN;
        } else {
            frame.kind = kind::ASK;
            self.mailbox.peers[peer].expecting += 1;
        }
        self.mailbox.activate(peer).queue(index, frame, Part::EMPTY);
        self.push(peer).map(drop)
    }

    #[inline(always)]
    fn finish_eager(&mut self, index: usize, from: usize, frame: &Frame) {
        self.mailbox.peers[from].owed += credit_for(frame.body_len());
        self.finish_recv(index, from);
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
            // Only now, or an answer that came too early would finish a transfer whose frame is still queued.
            match (outgoing.index, outgoing.frame.kind) {
                (index, kind::OFFER | kind::ASK) => self.mailbox.standings[index].answer_due = Some(peer),
                (index, _) => self.mailbox.finish(index),
            }
            self.mailbox.peers[peer].outgoing.pop_front();
        }
        Ok(progressed)
    }

    /// Takes a short message in one step, if all of it is there and the oldest receive is for it.
    #[inline(always)]
    fn pull_short(&mut self, peer: usize) -> Result<bool> {
        let Mailbox { wire, peers, posted_any, .. } = &*self.mailbox;
        if peers[peer].incoming.head_read == 0
            && posted_any.is_empty()
            && let Some(&index) = peers[peer].posted.front()
            && let Some((frame, body)) = Frame::short_message(wire.peek(peer))
            && self.transfers[index].key == frame.key()
        {
            self.check_fit(index, peer, &frame)?;
            // SAFETY: a receive, as long as the message.
            unsafe { self.access.write_all(&mut self.transfers[index].region.into(), body) }?;
            self.mailbox.wire.skip(peer, Frame::SHORT + frame.body_len());
            let state = &mut self.mailbox.peers[peer];
            state.posted.pop_front();
            state.expecting -= 1;
            state.take_credit(&frame, self.mailbox.allowance);
            self.finish_eager(index, peer, &frame);
            return Ok(true);
        }
        Ok(false)
    }

    /// Reads on in the frame that is arriving, at most to its end. Returns whether there was anything.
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
                    // SAFETY: the rest of a receive.
                    Some(to) => unsafe { self.access.fill(to.after(incoming.body_read), fill) }?,
                    None => fill(&mut state.spill[incoming.body_read..])?,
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
        let allowance = self.mailbox.allowance;
        let state = &mut self.mailbox.peers[peer];
        state.take_credit(frame, allowance);
        match frame.kind {
            kind::EAGER => {
                let room = (allowance * CREDIT_UNIT).saturating_sub(state.early.bytes());
                if frame.bytes > room as u64 {
                    return Err(malformed(peer));
                }
                let recv = self.claim_recv(peer, frame)?;
                match recv {
                    Some(_) => self.mailbox.activate(peer).expecting += 1,
                    None => self.mailbox.peers[peer].spill.resize(frame.body_len(), 0),
                }
                Ok(recv)
            }
            kind::DATA => {
                let index = self.take_answer(peer, frame.recv, false)?;
                self.check_fit(index, peer, frame).map(|()| Some(index))
            }
            kind::OFFER | kind::ASK | kind::TAKEN => Ok(None),
            _ => Err(malformed(peer)),
        }
    }

    /// Checks a position that came off the wire: it must be a transfer that is waiting for just this peer.
    fn take_answer(&mut self, peer: usize, index: u32, is_send: bool) -> Result<usize> {
        let index = index as usize;
        let due = self.mailbox.standings.get_mut(index).and_then(|standing| standing.answer_due.take());
        if due == Some(peer) && self.transfers[index].is_send == is_send { Ok(index) } else { Err(malformed(peer)) }
    }

    /// Acts on a frame that has arrived in full.
    fn close_frame(&mut self, peer: usize, frame: Frame, recv: Option<usize>) -> Result<()> {
        if recv.is_some() || matches!(frame.kind, kind::ASK | kind::TAKEN) {
            let expecting = &mut self.mailbox.peers[peer].expecting;
            *expecting = expecting.saturating_sub(1);
        }
        match (frame.kind, recv) {
            (kind::DATA, Some(index)) => self.finish_recv(index, peer),
            (_, Some(index)) => self.deliver(index, peer, frame)?,
            (kind::TAKEN, _) => {
                let index = self.take_answer(peer, frame.send, true)?;
                self.mailbox.finish(index);
            }
            (kind::ASK, _) => {
                let index = self.take_answer(peer, frame.send, true)?;
                let mut data = Frame::describing(kind::DATA, &self.transfers[index]);
                data.recv = frame.recv;
                self.mailbox.peers[peer].queue(index, data, self.transfers[index].region.into());
                self.push(peer)?;
            }
            // An offer; or a message that began to arrive with no receive for it, though there may be one by now.
            _ => match self.claim_recv(peer, &frame)? {
                Some(index) => {
                    let body = &self.mailbox.peers[peer].spill[..frame.body_len()];
                    // SAFETY: a receive, as long as the message.
                    unsafe { self.access.write_all(&mut self.transfers[index].region.into(), body) }?;
                    self.deliver(index, peer, frame)?;
                }
                None => {
                    let Peer { early, spill, .. } = &mut self.mailbox.peers[peer];
                    if early.messages() >= self.mailbox.allowance + MAX_BATCH {
                        return Err(malformed(peer));
                    }
                    early.push(frame, &spill[..frame.body_len()]);
                }
            },
        }
        Ok(())
    }
}

/// Messages that are put back after the program has dropped their receive.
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
    fn meet_returned(&mut self, index: usize) -> Result<bool> {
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
