//! The progress thread, which posts transfers to a channel, polls it, and enforces each transfer's timeout.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::panic;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::commands::{CommandQueue, Submission, TransferCommand};
use super::dropped::{Completion, DroppedRecvs, Envelope, TakeMessage};
use super::errors::{cancelled, reason_for_giving_up};
use crate::comm::channel::Channel;
use crate::group::context::Context;
use crate::group::context::Waiter;
use crate::group::control::Awaited;
use crate::platform::sync;
use crate::types::error::{Error, Result, error};
use crate::types::transfer::Transfer;

/// A waiter asks only one rank for its state. The other ranks that transfers need are asked in turn, at this interval,
/// to hear of any that has left.
const ASK_EVERY: Duration = Duration::from_millis(100);

/// A transfer that has been posted and has not finished.
struct PendingTransfer {
    serial: u64,
    name: &'static str,
    peer: Option<usize>,
    key: u64,
    start: Instant,
    timeout: Duration,
    /// The transfer's number in the flight recorder.
    record: u64,
    finish: Box<dyn FnOnce(Result<Completion>) + Send>,
}

impl PendingTransfer {
    fn deadline(&self) -> Instant {
        sync::deadline(self.start, self.timeout)
    }
}

pub(super) struct ProgressThread<'a> {
    /// `None` after a failure. This field is dropped first, so that even a panic frees no buffer that the channel still
    /// uses.
    channel: Option<Box<dyn Channel>>,
    context: &'a Context,
    commands: &'a CommandQueue,
    waiter: Waiter<'a>,
    /// The unfinished transfers, indexed by the id that the channel knows them by.
    pending: Vec<Option<PendingTransfer>>,
    /// The ids that can be used again.
    vacant: Vec<usize>,
    ids_by_serial: HashMap<u64, usize>,
    deadlines: BTreeSet<(Instant, usize)>,
    /// How many transfers need each peer. `None` counts the receives from any rank.
    needed: BTreeMap<Option<usize>, usize>,
    /// The serial of the transfer whose name and deadline the context and the waiter have at present.
    watched: Option<u64>,
    /// When a rank was last asked for its state, and which rank that was.
    asked: (Instant, usize),
    dropped: DroppedRecvs,
}

impl<'a> ProgressThread<'a> {
    pub fn new(mut channel: Box<dyn Channel>, context: &'a Context, commands: &'a CommandQueue) -> Self {
        commands.waker.get_or_init(|| channel.waker());
        let (pending, vacant, ids_by_serial, deadlines, needed, watched, dropped) = Default::default();
        let (channel, waiter, asked) = (Some(channel), context.waiter(), (Instant::now(), 0));
        Self {
            channel,
            context,
            commands,
            waiter,
            pending,
            vacant,
            ids_by_serial,
            deadlines,
            needed,
            watched,
            asked,
            dropped,
        }
    }

    pub fn run(mut self) {
        while panic::catch_unwind(panic::AssertUnwindSafe(|| self.serve())).is_err() {
            self.fail(error!(Backend, "the channel panicked"));
        }
    }

    fn serve(&mut self) {
        let mut done = Vec::new();
        while let Some(command) = self.commands.queue.pop() {
            self.execute(command);
            while !self.deadlines.is_empty() {
                if self.commands.has_new.load(Ordering::Relaxed) && self.commands.has_new.swap(false, Ordering::SeqCst)
                {
                    std::iter::from_fn(|| self.commands.queue.try_pop()).for_each(|command| self.execute(command));
                }
                let step = self.step(&mut done);
                done.drain(..).for_each(|(id, peer)| self.finish(id, Ok(peer)));
                step.unwrap_or_else(|error| self.fail(error));
                self.put_back_arrived();
            }
            self.waiter.progressed();
        }
    }

    fn execute(&mut self, command: TransferCommand) {
        match command {
            TransferCommand::Post(serial, submission) => self.post(serial, submission),
            TransferCommand::Cancel(serial) => {
                self.ids_by_serial.get(&serial).copied().into_iter().for_each(|id| self.cancel(id))
            }
            TransferCommand::DropRecv(serial, take_message) => self.drop_recv(serial, take_message),
            TransferCommand::SetTimeout(serial, timeout) => self.set_timeout(serial, timeout),
            TransferCommand::Stop => {
                (0..self.pending.len()).for_each(|id| self.cancel(id));
                if !self.deadlines.is_empty() {
                    self.fail(reason_for_giving_up(self.context.control()));
                }
            }
        }
    }

    fn post(&mut self, serial: u64, Submission { transfer, timeout, finish }: Submission) {
        let (context, peer) = (self.context, transfer.peer);
        let pending = PendingTransfer {
            serial,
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
        self.ids_by_serial.insert(serial, id);
        self.deadlines.insert((pending.deadline(), id));
        *self.needed.entry(peer).or_default() += 1;
        self.pending[id] = Some(pending);
        if let Some(transfer) = self.dropped.hold(id, transfer) {
            self.start(id, transfer);
        }
    }

    /// Gives a pending transfer to the channel.
    fn start(&mut self, id: usize, transfer: Transfer<'static>) {
        let (context, peer) = (self.context, transfer.peer);
        self.watch(id);
        if let Err(failure) = context.check_usable() {
            // The channel may still use the buffers of other transfers, so it is dropped before they are finished.
            self.channel = None;
            return self.finish_all(&failure);
        }
        let may_post = if transfer.is_send { context.check_can_send(peer.into_iter()) } else { Ok(()) };
        let channel =
            may_post.and_then(|()| self.channel.as_mut().ok_or_else(|| error!(Backend, "the channel has failed")));
        // SAFETY: the caller of `PostedTransfers::post` keeps the buffer valid until `finish`. No more transfers are
        // admitted than there are valid ids.
        match channel.and_then(|channel| unsafe { channel.post(&mut self.waiter, id, transfer) }) {
            Err(refusal) if refusal.is_refusal() => self.finish(id, Err(refusal)),
            posted => posted.unwrap_or_else(|error| self.fail(error)),
        }
    }

    fn set_timeout(&mut self, serial: u64, timeout: Duration) {
        let Some(&id) = self.ids_by_serial.get(&serial) else { return };
        if let Some(pending) = &mut self.pending[id] {
            self.deadlines.remove(&(pending.deadline(), id));
            (pending.start, pending.timeout, self.watched) = (Instant::now(), timeout, None);
            self.deadlines.insert((pending.deadline(), id));
        }
    }

    /// Makes waits end at this transfer's deadline, and errors name this transfer.
    fn watch(&mut self, id: usize) {
        if let Some(pending) = self.pending[id].as_ref().filter(|pending| self.watched != Some(pending.serial)) {
            self.watched = Some(pending.serial);
            self.context.begin(pending.name, None, Some(pending.timeout));
            self.context.start_clock_at(pending.start);
            self.waiter.renew();
        }
    }

    /// Polls the channel once, and waits if that did nothing. Adds the id and peer of each finished transfer to `done`.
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
            // While other transfers make progress the waiter never checks the deadline, so that is done here.
            let is_overdue = Instant::now() >= deadline && done.iter().all(|finished| finished.0 != id);
            return match self.context.own_failure() {
                None if is_overdue => {
                    Err(self.context.blame_timeout(peer.map_or(Awaited::Any, Awaited::Rank), self.waiter.progress))
                }
                failure => failure.map_or(Ok(()), Err),
            };
        }
        let (control, mut peers) = (self.context.control(), self.needed.keys().copied());
        self.pending[id].as_ref().inspect(|first| control.recorder.time_posted(first.record, first.start));
        let is_absent =
            |peer: &Option<usize>| control.health.obstacle(peer.map_or(Awaited::Any, Awaited::Rank), None).is_some();
        let absent = control.health.is_troubled().then(|| peers.find(is_absent)).flatten();
        channel.wait(&mut self.waiter, absent.unwrap_or(peer))
    }

    /// Asks the next of the needed ranks for its state. Fails if a transfer has waited for that rank while its host was
    /// out of reach, which the progress of other transfers would hide.
    fn ask_next(&mut self) -> Result<()> {
        let (control, named) = (self.context.control(), self.needed.keys().copied().flatten());
        let next = named.clone().find(|&peer| peer > self.asked.1).or(named.min()).unwrap_or(0);
        control.request_status(control.member(next));
        self.asked = (Instant::now(), next);
        let is_held_up =
            |one: &PendingTransfer| one.peer == Some(next) && one.start.elapsed() >= control.node.host_timeout;
        match control.health.expired(Awaited::Rank(next)) {
            Some(peer) if self.pending.iter().flatten().any(is_held_up) => Err(self.context.blame_host(peer)),
            _ => Ok(()),
        }
    }

    fn cancel(&mut self, id: usize) {
        let is_held = self.dropped.is_held(id);
        if self.pending[id].is_some() && (is_held || self.channel.as_mut().is_some_and(|channel| channel.cancel(id))) {
            self.finish(id, Err(cancelled()));
        }
    }

    fn drop_recv(&mut self, serial: u64, take_message: TakeMessage) {
        let Some(&id) = self.ids_by_serial.get(&serial) else { return self.put_back(take_message) };
        self.cancel(id);
        if let Some(PendingTransfer { peer, key, .. }) = self.pending[id] {
            self.dropped.add(id, Envelope { peer, key }, take_message);
        }
    }

    fn put_back(&mut self, take_message: TakeMessage) {
        let Some(channel) = &mut self.channel else { return };
        // Copying the message from a device has to wait, and so needs a deadline of its own.
        self.watched = None;
        self.context.begin("a dropped recv", None, None);
        self.waiter.renew();
        take_message(&mut |message, Completion { peer, tag, arrival, .. }| {
            channel.put_back(&mut self.waiter, message, peer, tag, arrival)
        })
        .unwrap_or_else(|error| self.fail(error));
    }

    /// Puts back the messages that dropped receives have finished receiving, and starts the receives that were held for
    /// them.
    fn put_back_arrived(&mut self) {
        let ended = self.dropped.take_ended();
        if ended.is_empty() {
            return;
        }
        ended.into_iter().for_each(|take_message| self.put_back(take_message));
        for (id, transfer) in self.dropped.take_released() {
            // Starting an earlier receive may have failed all transfers, and so have freed this one's buffer.
            if self.pending[id].is_some() {
                self.start(id, transfer);
            }
        }
    }

    fn fail(&mut self, error: Error) {
        // Without the channel nothing more can be posted, so even a refusal must poison the communicator.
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
        self.ids_by_serial.remove(&pending.serial);
        self.deadlines.remove(&(pending.deadline(), id));
        if *self.needed.entry(pending.peer).and_modify(|count| *count -= 1).or_default() == 0 {
            self.needed.remove(&pending.peer);
        }
        self.context.control().recorder.end_posted(pending.record, outcome.is_ok());
        self.commands.queue.finish();
        let channel = self.channel.as_ref().filter(|_| outcome.is_ok());
        let (arrival, count) = channel.map_or((0, None), |channel| (channel.arrival(id), channel.count(id)));
        self.dropped.note_end(id, arrival);
        (pending.finish)(outcome.map(|peer| Completion { peer, tag: pending.key as u32, arrival, count }));
    }
}
