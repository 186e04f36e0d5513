//! What the caller, the watchdog and a [`DeviceMonitor`](crate::DeviceMonitor) share about a communicator's device calls.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, MutexGuard};

use super::compare::{Comparer, Ledger};
use super::handle::{Handle, Unowned};
use super::library::Loaded;
use super::pending::{Pending, Watched};
use crate::backends::sys::nccl::{Comm, NO_COLOR};
use crate::comm::device_calls::{DeviceCalls, FailureHandler, Inherited};
use crate::comm::group::Group;
use crate::device::{Allocation, Current, Device};
use crate::group::context::Context;
use crate::group::control::Control;
use crate::platform::os::process;
use crate::platform::sync::lock;
use crate::types::error::{Error, ErrorKind, OrFail, Result, error};

pub(super) struct Watch {
    pub handle: Handle,
    pub device: Arc<Device>,
    pub control: Arc<Control>,
    pub comparer: Arc<Comparer>,
    pending: Mutex<Pending>,
    /// For the tuner. It is freed after the vendor's communicator and on that thread, since freeing waits for the device.
    pub spare_byte: Mutex<Option<Allocation>>,
    /// Where the vendor writes the communicator of a split. If that fails, the parent's abort still writes to the child,
    /// and its thread may still write here, so this is ended after the parent.
    pub child: Mutex<Option<Box<Unowned>>>,
    handler: Mutex<Option<FailureHandler>>,
}

impl Watch {
    pub fn new(library: Loaded, device: Arc<Device>, group: &Group) -> Result<Arc<Self>> {
        let (pending, control) = (Mutex::new(Pending::new(&device)?), Arc::clone(group.context.control()));
        let (handle, comparer, (spare_byte, child, handler)) =
            (Handle::new(library), Comparer::start(&control), Default::default());
        let watch = Arc::new(Self { handle, device, control, comparer, pending, spare_byte, child, handler });
        group.device().set_calls(Arc::downgrade(&watch) as _);
        Ok(watch)
    }

    #[inline]
    pub fn pending(&self) -> MutexGuard<'_, Pending> {
        lock(&self.pending)
    }

    /// Changes the ledger, and wakes the control thread if that is asked for.
    #[inline]
    pub fn update_ledger(&self, change: impl FnOnce(&mut Ledger) -> bool) {
        if change(&mut self.comparer.ledger()) {
            self.control.step_protocol();
        }
    }

    /// The failure of this rank or of the group.
    fn failure(&self) -> Option<Error> {
        let health = &self.control.health;
        health.is_troubled().then(|| health.own_failure().or_else(|| health.fatal())).flatten()
    }

    /// Whether some result on the device is not known to be right.
    fn has_open_results(&self, pending: &Pending) -> bool {
        pending.oldest().is_some() || pending.has_graphs || !self.comparer.ledger().has_verified(pending.made)
    }

    /// Forgets the calls that are done, and returns how many have been. Fails if a result may be garbage.
    pub fn retire(&self, current: &Current<'_>) -> Result<u64> {
        let mut pending = self.pending();
        if self.has_open_results(&pending) {
            pending.retire(current, || self.failure().map_or(Ok(()), Err))?;
        }
        self.comparer.ledger().note_finished(pending.finished());
        Ok(pending.finished())
    }

    /// The oldest call that is unfinished, or else that other ranks have yet to confirm.
    pub fn oldest(&self) -> Option<Watched> {
        let (pending, ledger) = (self.pending(), self.comparer.ledger());
        let unverified = || {
            let step = ledger.first_unverified()?;
            let call = step.sender.and(pending.last_batch).or(pending.last_collective)?;
            Some(Watched { number: step.call, call, peer: step.sender })
        };
        let oldest = pending.oldest().or_else(unverified)?;
        let absent = || ledger.absent_peers().next().filter(|_| oldest.call.sequence().is_none());
        Some(Watched { peer: oldest.peer.or_else(absent), ..oldest })
    }

    /// Waits on behalf of the group's current call. At its deadline, the oldest call says more about who is missing.
    pub fn wait(&self, context: &Context, is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let blame = || {
            let (oldest, stuck) = (self.oldest()?, context.clone_view());
            stuck.restore(oldest.call.with_timeout(context.snapshot().timeout()));
            Some(stuck.blame_device_timeout(oldest.peer))
        };
        context.waiter().until_device_or(is_done, blame)
    }

    /// Whether these calls have finished, and every rank that has a part in them has made the same ones.
    fn are_good(&self, calls: u64) -> Result<bool> {
        let current = self.device.enter()?;
        let is_finished = current.beside_captures(|| self.retire(&current))? >= calls;
        let mut is_verified = false;
        self.update_ledger(|ledger| {
            is_verified = ledger.has_verified(calls);
            !is_verified && ledger.hurry()
        });
        Ok(is_finished && is_verified)
    }

    pub fn wait_for_calls(&self, context: &Context) -> Result<()> {
        let made = self.made();
        self.wait(context, || self.are_good(made))
    }

    /// A replay may be on any stream, so this starts to wait for the whole device, on a thread that can be left behind.
    /// The function that it returns says whether that is over.
    pub fn await_replays(&self) -> Result<impl FnMut() -> Result<bool>> {
        let (device, has_graphs) = (Arc::clone(&self.device), self.pending().has_graphs);
        let start = || process::spawn_quiet("anyccl-sync", move || device.enter()?.synchronize());
        let mut thread = has_graphs.then(start).transpose().or_fail("start a thread")?;
        Ok(move || match thread.take_if(|thread| thread.is_finished()).map(|thread| thread.join()) {
            Some(outcome) => outcome.unwrap_or_else(|_| Err(error!(Backend, "a thread panicked"))).map(|()| true),
            None => Ok(thread.is_none()),
        })
    }

    /// Tells the other ranks of a failure, and then the program's handler. Whichever thread comes second waits for that.
    #[cold]
    pub fn report(&self, context: &Context, error: &Error) {
        context.announce(error);
        let mut handler = lock(&self.handler);
        let is_own_doing = |error: &Error| error.kind() == ErrorKind::Aborted && error.peer() == Some(context.rank());
        if let Some((error, handler)) = self.check().err().filter(|error| !is_own_doing(error)).zip(handler.take()) {
            // The handler may well end the process, which the others must not take for the cause.
            context.await_failure_delivery();
            self.control.node.write_trace_after_failure();
            handler(&error);
        }
    }
}

impl DeviceCalls for Watch {
    fn made(&self) -> u64 {
        self.pending().made
    }

    fn has_finished(&self, calls: u64) -> Result<bool> {
        self.are_good(calls).map_err(|error| self.check().err().unwrap_or(error))
    }

    fn check(&self) -> Result<()> {
        let failure = self.failure().filter(|_| self.has_open_results(&self.pending()));
        failure.map_or(Ok(()), |error| Err(self.control.export(error).during("a call on the device has failed")))
    }

    fn on_failure(&self, handler: FailureHandler) {
        *lock(&self.handler) = Some(handler);
    }

    /// The vendor wants no call outstanding. A collective will end, since all ranks have got past it, but a transfer or
    /// a replay may be waiting for something that comes after the split.
    fn can_split(&self) -> bool {
        let is_idle = || self.device.enter().and_then(|current| current.beside_captures(|| self.retire(&current)));
        // With this, an abort of either communicator would end the other's kernels, and nothing would show it.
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
        self.pending().open(&self.device, None, (context.snapshot(), None))?;
        let turn = self.handle.turn(context)?;
        let made =
            &raw mut lock(&self.child).insert(Box::new(Unowned { comm: Comm::default(), abort: api.abort })).comm;
        // SAFETY: the device is current, it is our turn, and no configuration means that of the parent. The box stays where it
        // is until this has succeeded or the parent has been aborted.
        turn.finish(unsafe { split(turn.comm, color, key, made, std::ptr::null_mut()) }, context)?;
        self.pending().close();
        let child = lock(&self.child).take();
        child.map(|made| made as _).ok_or_else(|| error!(Aborted by context.rank(), "the communicator has ended"))
    }
}
