//! The thread that drives a channel.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::commands::{Desk, Order, Posting};
use super::errors::{cancelled, reason_for_giving_up};
use super::withdrawal::{Receipt, Source, Unread, Withdrawals};
use crate::comm::channel::Channel;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::platform::sync;
use crate::types::error::{Error, Result, error};
use crate::types::transfer::Transfer;

/// A waiter asks after one rank only. The others that transfers need are asked in turn, to hear of any that has left.
const ASK_EVERY: Duration = Duration::from_millis(100);

struct Pending {
    ticket: u64,
    name: &'static str,
    peer: Option<usize>,
    key: u64,
    start: Instant,
    timeout: Duration,
    /// Its number in the flight recorder.
    record: u64,
    finish: Box<dyn FnOnce(Result<Receipt>) + Send>,
}

impl Pending {
    fn deadline(&self) -> Instant {
        sync::deadline(self.start, self.timeout)
    }
}

pub(super) struct Postman<'a> {
    /// First, so that even a panic frees no buffer that it still has. `None` after a failure.
    channel: Option<Box<dyn Channel>>,
    context: &'a Context,
    desk: &'a Desk,
    waiter: Waiter<'a>,
    /// By the channel's id.
    pending: Vec<Option<Pending>>,
    vacant: Vec<usize>,
    ids_by_ticket: HashMap<u64, usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// How many transfers need each peer, or any.
    needed: BTreeMap<Option<usize>, usize>,
    /// The ticket of the transfer that the group and the waiter speak of.
    watched: Option<u64>,
    asked: (Instant, usize),
    withdrawals: Withdrawals,
}

impl<'a> Postman<'a> {
    pub fn new(mut channel: Box<dyn Channel>, context: &'a Context, desk: &'a Desk) -> Self {
        desk.waker.get_or_init(|| channel.waker());
        let (pending, vacant, ids_by_ticket, deadlines, needed, watched, withdrawals) = Default::default();
        let (channel, waiter, asked) = (Some(channel), context.waiter(), (Instant::now(), 0));
        Self {
            channel,
            context,
            desk,
            waiter,
            pending,
            vacant,
            ids_by_ticket,
            deadlines,
            needed,
            watched,
            asked,
            withdrawals,
        }
    }

    pub fn run(mut self) {
        while panic::catch_unwind(panic::AssertUnwindSafe(|| self.serve())).is_err() {
            self.fail(error!(Backend, "the channel panicked"));
        }
    }

    fn serve(&mut self) {
        let mut done = Vec::new();
        while let Some(order) = self.desk.orders.pop() {
            self.obey(order);
            while !self.deadlines.is_empty() {
                if self.desk.has_news.load(Ordering::Relaxed) && self.desk.has_news.swap(false, Ordering::SeqCst) {
                    std::iter::from_fn(|| self.desk.orders.try_pop()).for_each(|order| self.obey(order));
                }
                let step = self.step(&mut done);
                done.drain(..).for_each(|(id, peer)| self.finish(id, Ok(peer)));
                step.unwrap_or_else(|error| self.fail(error));
                self.settle_withdrawals();
            }
            self.waiter.progressed();
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Post(ticket, posting) => self.post(ticket, posting),
            Order::Cancel(ticket) => {
                self.ids_by_ticket.get(&ticket).copied().into_iter().for_each(|id| self.cancel(id))
            }
            Order::Withdraw(ticket, unread) => self.withdraw(ticket, unread),
            Order::SetTimeout(ticket, timeout) => self.set_timeout(ticket, timeout),
            Order::GiveUp => {
                (0..self.pending.len()).for_each(|id| self.cancel(id));
                if !self.deadlines.is_empty() {
                    self.fail(reason_for_giving_up(self.context.control()));
                }
            }
        }
    }

    fn post(&mut self, ticket: u64, Posting { transfer, timeout, finish }: Posting) {
        let (context, peer) = (self.context, transfer.peer);
        let pending = Pending {
            ticket,
            name: if transfer.is_send { "a posted send" } else { "a posted recv" },
            peer,
            key: transfer.key,
            start: Instant::now(),
            timeout: timeout.unwrap_or(context.timeout()),
            record: context.control().recorder.begin_posted(&transfer),
            finish,
        };
        let id = self.vacant.pop().unwrap_or(self.pending.len());
        self.pending.resize_with(self.pending.len().max(id + 1), || None);
        self.ids_by_ticket.insert(ticket, id);
        self.deadlines.insert((pending.deadline(), id));
        *self.needed.entry(peer).or_default() += 1;
        self.pending[id] = Some(pending);
        self.start(id, transfer);
    }

    /// Gives a pending transfer to the channel, unless it has to wait for a message to be put back.
    fn start(&mut self, id: usize, transfer: Transfer<'static>) {
        let (context, peer) = (self.context, transfer.peer);
        let Some(transfer) = self.withdrawals.hold(id, transfer) else { return };
        self.watch(id);
        if let Err(failure) = context.check_usable() {
            // The channel may still have the buffers of others.
            self.channel = None;
            return self.finish_all(&failure);
        }
        let may_post = if transfer.is_send { context.check_can_send(peer.into_iter()) } else { Ok(()) };
        let channel =
            may_post.and_then(|()| self.channel.as_mut().ok_or_else(|| error!(Backend, "the channel has failed")));
        // SAFETY: the promise made to the poster, which also admits no more transfers than there are ids.
        match channel.and_then(|channel| unsafe { channel.post(&mut self.waiter, id, transfer) }) {
            Err(refusal) if refusal.is_refusal() => self.finish(id, Err(refusal)),
            posted => posted.unwrap_or_else(|error| self.fail(error)),
        }
    }

    fn set_timeout(&mut self, ticket: u64, timeout: Duration) {
        let Some(&id) = self.ids_by_ticket.get(&ticket) else { return };
        if let Some(pending) = &mut self.pending[id] {
            self.deadlines.remove(&(pending.deadline(), id));
            (pending.start, pending.timeout, self.watched) = (Instant::now(), timeout, None);
            self.deadlines.insert((pending.deadline(), id));
        }
    }

    /// Makes waits end at this transfer's deadline, and errors speak of it.
    fn watch(&mut self, id: usize) {
        if let Some(pending) = self.pending[id].as_ref().filter(|pending| self.watched != Some(pending.ticket)) {
            self.watched = Some(pending.ticket);
            self.context.begin(pending.name, None, Some(pending.timeout));
            self.context.start_clock_at(pending.start);
            self.waiter.renew();
        }
    }

    fn step(&mut self, done: &mut Vec<(usize, usize)>) -> Result<()> {
        let Some(&(deadline, id)) = self.deadlines.first() else { return Ok(()) };
        self.watch(id);
        if self.needed.len() > 1 && self.asked.0.elapsed() >= ASK_EVERY {
            self.ask_next()?;
        }
        let (peer, Some(channel)) = (self.pending[id].as_ref().and_then(|first| first.peer), &mut self.channel) else {
            return Err(error!(Backend, "the channel has failed"));
        };
        if channel.poll(&mut self.waiter, &mut |id, peer| done.push((id, peer)))? {
            self.waiter.progressed();
            // Others' progress keeps the waiter from ever looking.
            let is_overdue = Instant::now() >= deadline && done.iter().all(|finished| finished.0 != id);
            return match self.context.own_failure() {
                None if is_overdue => {
                    Err(self.context.blame_timeout(peer.map_or(Awaited::Any, Awaited::Rank), self.waiter.progress))
                }
                failure => failure.map_or(Ok(()), Err),
            };
        }
        let (control, mut peers) = (self.context.control(), self.needed.keys().copied());
        let is_absent =
            |peer: &Option<usize>| control.health.obstacle(peer.map_or(Awaited::Any, Awaited::Rank), None).is_some();
        let absent = control.health.is_troubled().then(|| peers.find(is_absent)).flatten();
        channel.wait(&mut self.waiter, absent.unwrap_or(peer))
    }

    /// Fails if a transfer has waited for that rank while its host was out of reach, which others' progress would hide.
    fn ask_next(&mut self) -> Result<()> {
        let (control, named) = (self.context.control(), self.needed.keys().copied().flatten());
        let next = named.clone().find(|&peer| peer > self.asked.1).or(named.min()).unwrap_or(0);
        control.ask(control.member(next));
        self.asked = (Instant::now(), next);
        let is_held_up = |one: &Pending| one.peer == Some(next) && one.start.elapsed() >= control.node.host_timeout;
        match control.health.expired(Awaited::Rank(next)) {
            Some(peer) if self.pending.iter().flatten().any(is_held_up) => Err(self.context.blame_host(peer)),
            _ => Ok(()),
        }
    }

    fn cancel(&mut self, id: usize) {
        let is_held = self.withdrawals.is_held(id);
        if self.pending[id].is_some() && (is_held || self.channel.as_mut().is_some_and(|channel| channel.cancel(id))) {
            self.finish(id, Err(cancelled()));
        }
    }

    fn withdraw(&mut self, ticket: u64, unread: Unread) {
        let Some(&id) = self.ids_by_ticket.get(&ticket) else { return self.put_back(unread) };
        self.cancel(id);
        if let Some(Pending { peer, key, .. }) = self.pending[id] {
            self.withdrawals.add(id, Source { peer, key }, unread);
        }
    }

    fn put_back(&mut self, unread: Unread) {
        let Some(channel) = &mut self.channel else { return };
        // A copy from a device waits, and has to have a deadline of its own.
        self.watched = None;
        self.context.begin("a dropped recv", None, None);
        self.waiter.renew();
        unread(&mut |message, Receipt { peer, tag, arrival }| {
            channel.put_back(&mut self.waiter, message, peer, tag, arrival)
        })
        .unwrap_or_else(|error| self.fail(error));
    }

    /// Puts back the messages that have arrived, and starts the receives that were held for them.
    fn settle_withdrawals(&mut self) {
        let ended = self.withdrawals.take_ended();
        if ended.is_empty() {
            return;
        }
        ended.into_iter().for_each(|unread| self.put_back(unread));
        for (id, transfer) in self.withdrawals.take_held() {
            // An earlier one may have failed them all, and so have freed this one's buffer.
            if self.pending[id].is_some() {
                self.start(id, transfer);
            }
        }
    }

    fn fail(&mut self, error: Error) {
        // Without the channel nothing more can be posted, so this must poison whatever its kind.
        let error = self.context.fail(if error.is_refusal() { error!(Backend, "{error}") } else { error });
        self.channel = None;
        self.finish_all(&error);
    }

    fn finish_all(&mut self, error: &Error) {
        while let Some(&(_, id)) = self.deadlines.first() {
            self.finish(id, Err(error.clone()));
        }
    }

    fn finish(&mut self, id: usize, outcome: Result<usize>) {
        let Some(pending) = self.pending.get_mut(id).and_then(Option::take) else { return };
        self.vacant.push(id);
        self.ids_by_ticket.remove(&pending.ticket);
        self.deadlines.remove(&(pending.deadline(), id));
        if *self.needed.entry(pending.peer).and_modify(|count| *count -= 1).or_default() == 0 {
            self.needed.remove(&pending.peer);
        }
        self.context.control().recorder.end_posted(pending.record, outcome.is_ok());
        self.desk.orders.finish();
        let arrival = self.channel.as_ref().filter(|_| outcome.is_ok()).map_or(0, |channel| channel.arrival(id));
        self.withdrawals.note_end(id, arrival);
        (pending.finish)(outcome.map(|peer| Receipt { peer, tag: pending.key as u32, arrival }));
    }
}
