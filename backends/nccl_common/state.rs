//! The state of a communicator's device calls, which the caller, the watchdog and a
//! [`DeviceMonitor`](crate::DeviceMonitor) share.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard};

use super::compare::{CallLog, Comparer};
use super::handle::{AbortOnDrop, Handle};
use super::library::NcclLibrary;
use super::pending::{Pending, WatchedCall};
use crate::backends::sys::nccl::{Comm, NO_COLOR};
use crate::comm::device_calls::{DeviceCalls, FailureHandler, Inherited};
use crate::comm::group::Group;
use crate::device::staging::Staging;
use crate::device::{Allocation, Current, Device};
use crate::group::context::Context;
use crate::group::control::Control;
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::error::{Error, ErrorKind, OrFail, Result, error};

pub(super) struct CommState {
    pub handle: Handle,
    pub device: Arc<Device>,
    pub control: Arc<Control>,
    pub comparer: Arc<Comparer>,
    pending: Mutex<Pending>,
    /// The buffer of the all-reduce that the tuner uses as a barrier. The watchdog thread frees it after the NCCL
    /// communicator, since freeing waits for the device.
    pub barrier_buffer: Mutex<Option<Allocation>>,
    /// The pinned memory of staged calls, made for the first one. It is freed on that thread for the same reason.
    pub staging: Mutex<Option<Staging>>,
    /// Where `ncclCommSplit` writes the new communicator. If the split fails, the parent's abort still writes to the
    /// child, and NCCL's thread may still write here, so this is ended after the parent.
    pub child: Mutex<Option<Box<AbortOnDrop>>>,
    handler: Mutex<Option<FailureHandler>>,
}

impl CommState {
    pub fn new(library: NcclLibrary, device: Arc<Device>, group: &Group) -> Result<Arc<Self>> {
        let (pending, control) = (Mutex::new(Pending::new(&device)?), Arc::clone(group.context.control()));
        let (handle, comparer, (barrier_buffer, staging, child, handler)) =
            (Handle::new(library), Comparer::start(&control), Default::default());
        let state =
            Arc::new(Self { handle, device, control, comparer, pending, barrier_buffer, staging, child, handler });
        group.device().set_calls(Arc::downgrade(&state) as _);
        Ok(state)
    }

    #[inline]
    pub fn pending(&self) -> MutexGuard<'_, Pending> {
        lock(&self.pending)
    }

    /// Applies `change` to the call log, and wakes the control thread if `change` returns true.
    #[inline]
    pub fn update_log(&self, change: impl FnOnce(&mut CallLog) -> bool) {
        if change(&mut self.comparer.log()) {
            self.control.step_protocol();
        }
    }

    /// Returns the failure of this rank or of the group, if there is one.
    fn failure(&self) -> Option<Error> {
        let health = &self.control.health;
        health.is_troubled().then(|| health.own_failure().or_else(|| health.fatal())).flatten()
    }

    /// Whether some result on the device is not known to be right.
    fn has_unconfirmed_results(&self, pending: &Pending) -> bool {
        pending.oldest().is_some() || pending.has_graphs || !self.comparer.log().has_verified(pending.made)
    }

    /// Removes the calls that have finished, and returns how many have so far. Fails if a result may be garbage.
    pub fn retire(&self, current: &Current<'_>) -> Result<u64> {
        let mut pending = self.pending();
        if self.has_unconfirmed_results(&pending) {
            pending.retire(current, || self.failure().map_or(Ok(()), Err))?;
        }
        self.comparer.log().record_finished(pending.finished());
        Ok(pending.finished())
    }

    /// Returns the oldest call that is unfinished, or else the oldest that other ranks have yet to confirm.
    pub fn oldest(&self) -> Option<WatchedCall> {
        let (pending, log) = (self.pending(), self.comparer.log());
        let unverified = || {
            let dependency = log.first_unverified()?;
            let call = dependency.sender.and(pending.last_batch).or(pending.last_collective)?;
            Some(WatchedCall { number: dependency.call, call, peer: dependency.sender })
        };
        let oldest = pending.oldest().or_else(unverified)?;
        let absent = || log.absent_peers().next().filter(|_| oldest.call.sequence().is_none());
        Some(WatchedCall { peer: oldest.peer.or_else(absent), ..oldest })
    }

    /// Waits on behalf of the group's current call. A timeout is reported for the oldest device call, which says more
    /// about which rank is missing.
    pub fn wait(&self, context: &Context, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let blame = || {
            let (oldest, stuck) = (self.oldest()?, context.clone_view());
            stuck.restore(oldest.call.with_timeout(context.snapshot().timeout()));
            Some(stuck.blame_device_timeout(oldest.peer))
        };
        context.waiter().until_device_or(is_done, blame)
    }

    /// Whether the first `calls` calls have finished, and every rank that has a part in them has made the same ones.
    fn are_valid(&self, calls: u64) -> Result<bool> {
        let current = self.device.enter()?;
        let is_finished = current.with_relaxed_capture(|| self.retire(&current))? >= calls;
        let mut is_verified = false;
        self.update_log(|log| {
            is_verified = log.has_verified(calls);
            !is_verified && log.request_verification()
        });
        Ok(is_finished && is_verified)
    }

    pub fn wait_for_calls(&self, context: &Context) -> Result<()> {
        let made = self.calls_made();
        self.wait(context, || self.are_valid(made))
    }

    /// Starts to wait for graph replays, and returns a function that says whether they are over. A replay may be on any
    /// stream, so the wait is for the whole device, on a thread that can be left behind.
    pub fn await_replays(&self) -> Result<impl FnMut() -> Result<bool>> {
        let (device, has_graphs) = (Arc::clone(&self.device), self.pending().has_graphs);
        let start = || process::spawn_without_signals("anyccl-sync", move || device.enter()?.synchronize());
        let mut thread = has_graphs.then(start).transpose().or_fail("start a thread")?;
        Ok(move || match thread.take_if(|thread| thread.is_finished()).map(|thread| thread.join()) {
            Some(outcome) => outcome.unwrap_or_else(|_| Err(error!(Backend, "a thread panicked"))).map(|()| true),
            None => Ok(thread.is_none()),
        })
    }

    /// Tells the other ranks of a failure, and then calls the program's handler. If a second thread gets here, it waits
    /// until the handler has returned.
    #[cold]
    pub fn report(&self, context: &Context, error: &Error) {
        context.announce(error);
        let mut handler = lock(&self.handler);
        let is_own_doing = |error: &Error| error.kind() == ErrorKind::Aborted && error.peer() == Some(context.rank());
        if let Some((error, handler)) = self.check().err().filter(|error| !is_own_doing(error)).zip(handler.take()) {
            // The handler may well end the process, which the other ranks must not take for the cause.
            context.await_failure_delivery();
            self.control.node.write_trace_after_failure();
            handler(&error);
        }
    }
}

impl DeviceCalls for CommState {
    fn calls_made(&self) -> u64 {
        self.pending().made
    }

    fn has_finished(&self, calls: u64) -> Result<bool> {
        self.are_valid(calls).map_err(|error| self.check().err().unwrap_or(error))
    }

    fn check(&self) -> Result<()> {
        let failure = self.failure().filter(|_| self.has_unconfirmed_results(&self.pending()));
        failure.map_or(Ok(()), |error| Err(self.control.export(error).during("a call on the device has failed")))
    }

    fn on_failure(&self, handler: FailureHandler) {
        *lock(&self.handler) = Some(handler);
    }

    /// `ncclCommSplit` needs no call to be outstanding. A collective will end, since all ranks have got past it, but a
    /// transfer or a replay may be waiting for something that comes after the split.
    fn can_split(&self) -> bool {
        let is_idle = || self.device.enter().and_then(|current| current.with_relaxed_capture(|| self.retire(&current)));
        // With shared resources, an abort of either communicator would end the other's kernels, and nothing would show
        // it.
        let shares_abort = std::env::var("NCCL_COMM_SPLIT_SHARE_RESOURCES").is_ok_and(|value| value.trim() != "0");
        let finished = is_idle().unwrap_or(0);
        let pending = self.pending();
        self.handle.library.api.split.is_some()
            && !shares_abort
            && !pending.has_graphs
            && pending.last_batch_number <= finished
    }

    fn split(&self, context: &Context, place: Option<(usize, usize)>) -> Result<Inherited> {
        self.wait_for_calls(context)?;
        let (api, _current) = (self.handle.library.api, self.device.enter()?);
        let split = api.split.ok_or_else(|| error!(Backend, "the library cannot split"))?;
        let (color, key) = place.map_or((NO_COLOR, 0), |(color, key)| (color as c_int, key as c_int));
        self.pending().begin_enqueue(&self.device, None, (context.snapshot(), None))?;
        let turn = self.handle.lock(context)?;
        let made =
            &raw mut lock(&self.child).insert(Box::new(AbortOnDrop { comm: Comm::default(), abort: api.abort })).comm;
        // SAFETY: the device is current, we hold the communicator's lock, and a null configuration means the parent's.
        // The box stays where it is until the split has succeeded or the parent has been aborted.
        turn.finish(unsafe { split(turn.comm, color, key, made, std::ptr::null_mut()) }, context)?;
        self.pending().end_enqueue();
        let child = lock(&self.child).take();
        child.map(|made| made as _).ok_or_else(|| error!(Aborted by context.rank(), "the communicator has ended"))
    }
}
