//! The mailbox's wire. Its streams are short messages through buffers of our own. A long message is lent: UCX moves
//! it between the two programs' buffers, under a tag of its own, and its sender then confirms it.

use std::io;
use std::ops::Range;
use std::task::Waker;
use std::time::Duration;

use super::net::{Held, Net, POLL_COST, RENDEZVOUS_FROM, Request};
use super::tag::Kind;
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Part, Peers, Wire};
use crate::types::error::Result;

/// All senders share one receive, and one that stops half way through a chunk holds up the rest. This fits one packet on
/// every transport but UD, whose packets are one MTU.
const CHUNK: usize = 8000;

struct Loan {
    peer: usize,
    ticket: u64,
    request: Request,
    is_confirmed: bool,
}

pub(crate) struct Streams {
    // First, so that UCX lets go of the buffers before they are freed.
    net: Net,
    may_lend: bool,
    /// For each peer, the chunk that UCX may still be sending.
    outgoing: Vec<(Vec<u8>, Request)>,
    unsent: Vec<usize>,
    inbox: Vec<u8>,
    posted: Request,
    /// The sender of what is in the inbox, and the part not yet read.
    front: Option<(usize, Range<usize>)>,
    loans: Vec<Loan>,
    tickets: u64,
}

impl Streams {
    pub(super) fn new(net: Net, ranks: usize, may_lend: bool) -> Self {
        Self {
            net,
            may_lend,
            outgoing: (0..ranks).map(|_| (Vec::with_capacity(CHUNK), None)).collect(),
            unsent: Vec::with_capacity(ranks),
            inbox: vec![0; CHUNK],
            posted: None,
            front: None,
            loans: Vec::with_capacity(4),
            tickets: 0,
        }
    }
}

/// Confirms the loans that have been taken, and forgets those whose confirmation has gone.
#[inline]
fn settle(loans: &mut Vec<Loan>, net: &mut Held<'_>, context: &Context) -> Result<()> {
    for loan in loans.iter_mut() {
        if net.is_done(context, loan.peer, &mut loan.request)? && !std::mem::replace(&mut loan.is_confirmed, true) {
            loan.request = net.signal(context, (loan.peer, Kind::LentConfirmation, loan.ticket))?;
        }
    }
    loans.retain(|loan| !loan.is_confirmed || loan.request.is_some());
    Ok(())
}

impl Wire for Streams {
    const EAGER_LIMIT: usize = RENDEZVOUS_FROM;
    const POLL_COST: u32 = POLL_COST;

    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], _: usize) -> Result<usize> {
        let ((chunk, request), mut net) = (&mut self.outgoing[peer], self.net.hold()?);
        if !net.is_done(context, peer, request)? {
            net.progress();
            return Ok(0);
        }
        chunk.clear();
        chunk.extend_from_slice(head);
        chunk.extend_from_slice(&body[..body.len().min(CHUNK - head.len())]);
        let span = Span { ptr: chunk.as_mut_ptr(), len: chunk.len() };
        // SAFETY: the chunk outlives the net, and is left alone until its request is done.
        *request = unsafe { net.send(context, (peer, Kind::Stream, 0), (span, true), false) }?;
        if request.is_some() && !self.unsent.contains(&peer) {
            self.unsent.push(peer);
        }
        Ok(span.len)
    }

    fn senders(&mut self, context: &Context, _: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        let mut net = self.net.hold()?;
        if self.front.is_none() {
            if self.posted.is_none() {
                let inbox = Span { ptr: self.inbox.as_mut_ptr(), len: CHUNK };
                // SAFETY: the inbox outlives the net, and is not read while it is posted.
                self.posted = unsafe { net.recv((None, Kind::Stream, 0), (inbox, true)) }?;
            }
            let mut arrival = net.arrival(&mut self.posted)?;
            if arrival.is_none() && net.progress() {
                arrival = net.arrival(&mut self.posted)?;
            }
            self.front = arrival.map(|(sender, len)| (sender, 0..len.min(CHUNK)));
        }
        found.extend(self.front.as_ref().map(|(sender, _)| *sender));
        settle(&mut self.loans, &mut net, context)
    }

    fn read(&mut self, peer: usize, into: &mut [u8], _: usize) -> io::Result<usize> {
        let Some((_, unread)) = self.front.as_mut().filter(|(sender, _)| *sender == peer) else { return Ok(0) };
        let count = unread.len().min(into.len());
        into[..count].copy_from_slice(&self.inbox[unread.start..][..count]);
        unread.start += count;
        self.front.take_if(|(_, unread)| Range::is_empty(unread));
        Ok(count)
    }

    fn awaited(&self, peer: Option<usize>) -> Awaited {
        peer.map_or(Awaited::Any, Awaited::Rank)
    }

    fn sleep(&mut self, _: impl Peers, _: impl Peers, limit: Duration) {
        // The next poll finds the same failure.
        let _ = self.net.hold().and_then(|mut net| net.sleep(limit));
    }

    fn waker(&mut self) -> Waker {
        self.net.waker()
    }

    #[inline]
    fn monopolise(&mut self, may: bool) {
        self.net.keep_grip(may);
    }

    fn finish(&mut self, context: &Context) -> Result<()> {
        if self.unsent.is_empty() && self.loans.is_empty() {
            return Ok(());
        }
        let (mut net, mut waiter) = (self.net.hold()?, context.waiter());
        while let Some(peer) = self.unsent.pop() {
            while !net.is_done(context, peer, &mut self.outgoing[peer].1)? {
                net.pause(&mut waiter, peer)?;
            }
        }
        loop {
            settle(&mut self.loans, &mut net, context)?;
            let Some(loan) = self.loans.first() else { break };
            net.pause(&mut waiter, loan.peer)?;
        }
        waiter.progressed();
        Ok(())
    }

    fn has_sent(&mut self, context: &Context, peer: usize) -> Result<bool> {
        let request = &mut self.outgoing[peer].1;
        if request.is_none() {
            return Ok(true);
        }
        let mut net = self.net.hold()?;
        net.progress();
        net.is_done(context, peer, request)
    }

    fn abandon(&mut self) {
        self.net.shut_down();
    }

    fn lends(&self, _: usize, body: Part) -> bool {
        self.may_lend && body.span.len >= RENDEZVOUS_FROM
    }

    unsafe fn lend(&mut self, context: &Context, peer: usize, body: Part) -> Result<u64> {
        self.tickets += 1;
        let ticket = self.tickets;
        // SAFETY: the caller's promise.
        let request =
            unsafe { self.net.hold()?.send(context, (peer, Kind::Lent, ticket), (body.span, body.is_host), false) }?;
        self.loans.push(Loan { peer, ticket, request, is_confirmed: false });
        Ok(ticket)
    }

    unsafe fn fetch(&mut self, waiter: &mut Waiter<'_>, peer: usize, ticket: u64, into: Part) -> Result<bool> {
        let mut net = self.net.hold()?;
        for (kind, landing) in [(Kind::Lent, (into.span, into.is_host)), (Kind::LentConfirmation, (Span::EMPTY, true))]
        {
            // SAFETY: the caller's promise.
            let mut request = unsafe { net.recv((Some(peer), kind, ticket), landing) }?;
            while !net.is_done(waiter.context(), peer, &mut request)? {
                net.pause(waiter, peer)?;
                // The peer may be in here too, waiting for us to confirm.
                settle(&mut self.loans, &mut net, waiter.context())?;
            }
        }
        waiter.progressed();
        Ok(true)
    }
}
