//! The mailbox's wire. Its streams are short messages through buffers of our own. A long message is lent: UCX moves
//! it between the two programs' buffers, under a tag of its own, and its sender then confirms it.

use std::io;
use std::ops::Range;
use std::time::Duration;

use super::net::{Kind, Net, POLL_COST, RENDEZVOUS_FROM, Request};
use crate::blocks::Span;
use crate::control::Awaited;
use crate::engine::mailbox::Wire;
use crate::error::Result;
use crate::group::{Group, Waiter};

/// Fits one of UCX's packets, so that no sender can stall half way through the one receive that all of them share.
const CHUNK: usize = 8000;

struct Loan {
    peer: usize,
    ticket: u64,
    request: Request,
    is_confirmed: bool,
}

pub(super) struct Streams {
    may_lend: bool,
    /// For each peer, the chunk that UCX may still be sending.
    outgoing: Vec<(Vec<u8>, Request)>,
    unsent: Vec<usize>,
    inbox: Box<[u8; CHUNK]>,
    posted: Request,
    /// The sender of what is in the inbox, and the part not yet read.
    front: Option<(usize, Range<usize>)>,
    loans: Vec<Loan>,
    tickets: u64,
}

impl Streams {
    pub fn new(ranks: usize, may_lend: bool) -> Self {
        Self {
            may_lend,
            outgoing: (0..ranks).map(|_| (Vec::with_capacity(CHUNK), None)).collect(),
            unsent: Vec::with_capacity(ranks),
            inbox: Box::new([0; CHUNK]),
            posted: None,
            front: None,
            loans: Vec::with_capacity(4),
            tickets: 0,
        }
    }

    pub fn over<'a>(&'a mut self, net: &'a mut Net) -> Channels<'a> {
        Channels { state: self, net }
    }
}

pub(super) struct Channels<'a> {
    state: &'a mut Streams,
    net: &'a mut Net,
}

impl Channels<'_> {
    /// Confirms the loans that have been taken, and forgets those whose confirmation has gone.
    fn settle_loans(&mut self, group: &Group) -> Result<()> {
        for loan in &mut self.state.loans {
            if self.net.is_done(group, loan.peer, &mut loan.request)?
                && !std::mem::replace(&mut loan.is_confirmed, true)
            {
                loan.request = self.net.signal(group, (loan.peer, Kind::LentConfirmation, loan.ticket))?;
            }
        }
        self.state.loans.retain(|loan| !loan.is_confirmed || loan.request.is_some());
        Ok(())
    }

    /// Waits until UCX is done with all that the batch sent, since nothing drives it between calls.
    pub fn finish(&mut self, group: &Group) -> Result<()> {
        let mut waiter = group.waiter();
        while let Some(peer) = self.state.unsent.pop() {
            while !self.net.is_done(group, peer, &mut self.state.outgoing[peer].1)? {
                self.net.pause(&mut waiter, peer)?;
            }
        }
        loop {
            self.settle_loans(group)?;
            let Some(loan) = self.state.loans.first() else { break };
            self.net.pause(&mut waiter, loan.peer)?;
        }
        waiter.progressed();
        Ok(())
    }

    fn look_for_a_chunk(&mut self) -> Result<()> {
        let Streams { inbox, posted, front, .. } = &mut *self.state;
        if front.is_none() {
            if posted.is_none() {
                // SAFETY: the inbox outlives the net, and is not read while it is posted.
                *posted = unsafe {
                    self.net.recv((None, Kind::Stream, 0), (Span { ptr: inbox.as_mut_ptr(), len: CHUNK }, true))
                }?;
            }
            let mut arrival = self.net.arrival(posted)?;
            if arrival.is_none() && self.net.progress() {
                arrival = self.net.arrival(posted)?;
            }
            *front = arrival.map(|(sender, len)| (sender, 0..len.min(CHUNK)));
        }
        Ok(())
    }
}

impl Wire for Channels<'_> {
    const EAGER_LIMIT: usize = RENDEZVOUS_FROM;
    const POLL_COST: u32 = POLL_COST;

    fn write(&mut self, group: &Group, peer: usize, head: &[u8], body: &[u8], _: usize) -> Result<usize> {
        let (chunk, request) = &mut self.state.outgoing[peer];
        if !self.net.is_done(group, peer, request)? {
            self.net.progress();
            return Ok(0);
        }
        chunk.clear();
        chunk.extend_from_slice(head);
        chunk.extend_from_slice(&body[..body.len().min(CHUNK - head.len())]);
        let span = Span { ptr: chunk.as_mut_ptr(), len: chunk.len() };
        // SAFETY: the chunk outlives the net, and is left alone until its request is done.
        *request = unsafe { self.net.send(group, (peer, Kind::Stream, 0), (span, true), false) }?;
        if request.is_some() && !self.state.unsent.contains(&peer) {
            self.state.unsent.push(peer);
        }
        Ok(span.len)
    }

    fn senders(&mut self, group: &Group, _: impl Iterator<Item = usize>, found: &mut Vec<usize>) -> Result<()> {
        self.look_for_a_chunk()?;
        found.extend(self.state.front.as_ref().map(|(sender, _)| *sender));
        self.settle_loans(group)
    }

    fn read(&mut self, peer: usize, into: &mut [u8], _: usize) -> io::Result<usize> {
        let Some((_, unread)) = self.state.front.as_mut().filter(|(sender, _)| *sender == peer) else { return Ok(0) };
        let count = unread.len().min(into.len());
        into[..count].copy_from_slice(&self.state.inbox[unread.start..][..count]);
        unread.start += count;
        self.state.front.take_if(|(_, unread)| Range::is_empty(unread));
        Ok(count)
    }

    fn awaited(&self, peer: Option<usize>) -> Awaited {
        peer.map_or(Awaited::Any, Awaited::Rank)
    }

    fn sleep(&mut self, _: impl Iterator<Item = usize>, _: impl Iterator<Item = usize>, limit: Duration) {
        self.net.sleep(limit);
    }

    fn lends(&self, bytes: usize, _: bool) -> bool {
        self.state.may_lend && bytes >= RENDEZVOUS_FROM
    }

    unsafe fn lend(&mut self, group: &Group, peer: usize, body: Span, is_host: bool) -> Result<u64> {
        self.state.tickets += 1;
        let ticket = self.state.tickets;
        // SAFETY: the caller's promise.
        let request = unsafe { self.net.send(group, (peer, Kind::Lent, ticket), (body, is_host), false) }?;
        self.state.loans.push(Loan { peer, ticket, request, is_confirmed: false });
        Ok(ticket)
    }

    unsafe fn fetch(
        &mut self,
        waiter: &mut Waiter<'_>,
        peer: usize,
        ticket: u64,
        into: Span,
        is_host: bool,
    ) -> Result<bool> {
        for (kind, landing) in [(Kind::Lent, (into, is_host)), (Kind::LentConfirmation, (Span::EMPTY, true))] {
            // SAFETY: the caller's promise.
            let mut request = unsafe { self.net.recv((Some(peer), kind, ticket), landing) }?;
            while !self.net.is_done(waiter.group(), peer, &mut request)? {
                self.net.pause(waiter, peer)?;
                // The peer may be in here too, waiting for us to confirm.
                self.settle_loans(waiter.group())?;
            }
        }
        waiter.progressed();
        Ok(true)
    }
}
