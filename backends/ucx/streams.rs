//! The mailbox's wire on `ucx`. Its streams are short messages through buffers of our own. A long message goes by zero
//! copy: UCX moves it between the two programs' buffers, under a tag of its own, and its sender then confirms it.

use std::io;
use std::ops::Range;
use std::task::Waker;
use std::time::Duration;

use super::requester::{LockedRequester, POLL_COST, RENDEZVOUS_FROM, Request, Requester};
use super::tag::MessageKind;
use crate::comm::blocks::Span;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::p2p::mailbox::{Part, Peers, Wire};
use crate::types::error::Result;

/// The most bytes in one message of a stream. All senders share one receive, so one that stops half way through a chunk
/// holds up the rest. This size fits one packet on every transport but UD, whose packets are one MTU.
const CHUNK: usize = 8000;

/// A zero-copy message that is being sent. Once `is_confirmed` is set, `request` is that of its confirmation.
struct ZeroCopySend {
    peer: usize,
    handle: u64,
    request: Request,
    is_confirmed: bool,
}

pub(crate) struct Streams {
    // This field is dropped first, so that UCX stops using the buffers before they are freed.
    requester: Requester,
    allows_zero_copy: bool,
    /// For each peer, the chunk that UCX may still be sending.
    outgoing: Vec<(Vec<u8>, Request)>,
    /// The peers whose last chunk may not have been sent yet.
    unsent: Vec<usize>,
    inbox: Vec<u8>,
    /// The receive into `inbox`, from any rank.
    posted: Request,
    /// The sender of what is in the inbox, and the part not yet read.
    front: Option<(usize, Range<usize>)>,
    zero_copy_sends: Vec<ZeroCopySend>,
    last_handle: u64,
}

impl Streams {
    pub(super) fn new(requester: Requester, ranks: usize, allows_zero_copy: bool) -> Self {
        Self {
            requester,
            allows_zero_copy,
            outgoing: (0..ranks).map(|_| (Vec::with_capacity(CHUNK), None)).collect(),
            unsent: Vec::with_capacity(ranks),
            inbox: vec![0; CHUNK],
            posted: None,
            front: None,
            zero_copy_sends: Vec::with_capacity(4),
            last_handle: 0,
        }
    }
}

/// Confirms the zero-copy messages that have been received, and forgets those whose confirmation has been sent.
#[inline]
fn confirm_finished(
    zero_copy_sends: &mut Vec<ZeroCopySend>,
    locked: &mut LockedRequester<'_>,
    context: &Context,
) -> Result<()> {
    for send in zero_copy_sends.iter_mut() {
        if locked.is_done(context, send.peer, &mut send.request)? && !std::mem::replace(&mut send.is_confirmed, true) {
            send.request = locked.send_empty(context, (send.peer, MessageKind::ZeroCopyConfirmation, send.handle))?;
        }
    }
    zero_copy_sends.retain(|send| !send.is_confirmed || send.request.is_some());
    Ok(())
}

impl Wire for Streams {
    const EAGER_LIMIT: usize = RENDEZVOUS_FROM;
    const POLL_COST: u32 = POLL_COST;

    fn write(&mut self, context: &Context, peer: usize, head: &[u8], body: &[u8], _: usize) -> Result<usize> {
        let ((chunk, request), mut locked) = (&mut self.outgoing[peer], self.requester.lock()?);
        if !locked.is_done(context, peer, request)? {
            locked.progress();
            return Ok(0);
        }
        chunk.clear();
        chunk.extend_from_slice(head);
        chunk.extend_from_slice(&body[..body.len().min(CHUNK - head.len())]);
        let span = Span { ptr: chunk.as_mut_ptr(), len: chunk.len() };
        // SAFETY: the chunk outlives the requester, and is left alone until its request is done.
        *request = unsafe { locked.send(context, (peer, MessageKind::Stream, 0), (span, true), false) }?;
        if request.is_some() && !self.unsent.contains(&peer) {
            self.unsent.push(peer);
        }
        Ok(span.len)
    }

    fn senders(&mut self, context: &Context, _: impl Peers, found: &mut Vec<usize>) -> Result<()> {
        let mut locked = self.requester.lock()?;
        if self.front.is_none() {
            if self.posted.is_none() {
                let inbox = Span { ptr: self.inbox.as_mut_ptr(), len: CHUNK };
                // SAFETY: the inbox outlives the requester, and is not read while it is posted.
                self.posted = unsafe { locked.recv((None, MessageKind::Stream, 0), (inbox, true)) }?;
            }
            let mut arrival = locked.test_recv(&mut self.posted)?;
            if arrival.is_none() && locked.progress() {
                arrival = locked.test_recv(&mut self.posted)?;
            }
            self.front = arrival.map(|(sender, len)| (sender, 0..len.min(CHUNK)));
        }
        found.extend(self.front.as_ref().map(|(sender, _)| *sender));
        confirm_finished(&mut self.zero_copy_sends, &mut locked, context)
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
        // An error can be ignored here, since the next poll finds the same failure.
        let _ = self.requester.lock().and_then(|mut locked| locked.sleep(limit));
    }

    fn waker(&mut self) -> Waker {
        self.requester.waker()
    }

    #[inline]
    fn keep_locked(&mut self, keep: bool) {
        self.requester.keep_locked(keep);
    }

    fn finish(&mut self, context: &Context) -> Result<()> {
        if self.unsent.is_empty() && self.zero_copy_sends.is_empty() {
            return Ok(());
        }
        let (mut locked, mut waiter) = (self.requester.lock()?, context.waiter());
        while let Some(peer) = self.unsent.pop() {
            while !locked.is_done(context, peer, &mut self.outgoing[peer].1)? {
                locked.pause(&mut waiter, peer)?;
            }
        }
        loop {
            confirm_finished(&mut self.zero_copy_sends, &mut locked, context)?;
            let Some(send) = self.zero_copy_sends.first() else { break };
            locked.pause(&mut waiter, send.peer)?;
        }
        waiter.progressed();
        Ok(())
    }

    fn has_sent(&mut self, context: &Context, peer: usize) -> Result<bool> {
        let request = &mut self.outgoing[peer].1;
        if request.is_none() {
            return Ok(true);
        }
        let mut locked = self.requester.lock()?;
        locked.progress();
        locked.is_done(context, peer, request)
    }

    fn abandon(&mut self) {
        self.requester.shut_down();
    }

    fn is_zero_copy(&self, _: usize, body: Part) -> bool {
        self.allows_zero_copy && body.span.len >= RENDEZVOUS_FROM
    }

    unsafe fn expose(&mut self, context: &Context, peer: usize, body: Part) -> Result<u64> {
        self.last_handle += 1;
        let handle = self.last_handle;
        // SAFETY: the caller's promise.
        let request = unsafe {
            self.requester.lock()?.send(
                context,
                (peer, MessageKind::ZeroCopy, handle),
                (body.span, body.is_host),
                false,
            )
        }?;
        self.zero_copy_sends.push(ZeroCopySend { peer, handle, request, is_confirmed: false });
        Ok(handle)
    }

    unsafe fn fetch(&mut self, waiter: &mut Waiter<'_>, peer: usize, handle: u64, into: Part) -> Result<bool> {
        let mut locked = self.requester.lock()?;
        for (kind, destination) in [
            (MessageKind::ZeroCopy, (into.span, into.is_host)),
            (MessageKind::ZeroCopyConfirmation, (Span::EMPTY, true)),
        ] {
            // SAFETY: the caller's promise.
            let mut request = unsafe { locked.recv((Some(peer), kind, handle), destination) }?;
            while !locked.is_done(waiter.context(), peer, &mut request)? {
                locked.pause(waiter, peer)?;
                // The peer may be fetching from us at the same time, and waiting for our confirmation.
                confirm_finished(&mut self.zero_copy_sends, &mut locked, waiter.context())?;
            }
        }
        waiter.progressed();
        Ok(true)
    }
}
