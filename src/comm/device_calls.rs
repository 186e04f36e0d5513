//! The hooks for device calls that are still running when they return, as those of NCCL and RCCL are.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::group::context::{Context, check_process};
use crate::platform::os::fork::OwnerProcess;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result};

pub(crate) type FailureHandler = Box<dyn FnOnce(&Error) + Send>;
/// The NCCL or RCCL communicator that a `split` has made, on its way to the backend's `connect` for the new group.
pub(crate) type Inherited = Box<dyn Any + Send>;

/// What the `nccl` and `rccl` backends implement for a [`DeviceMonitor`] and for `split`.
pub(crate) trait DeviceCalls: Send + Sync {
    /// How many device calls this rank has made.
    fn calls_made(&self) -> u64;
    /// Whether the first `calls` device calls have finished, and their results are valid.
    fn has_finished(&self, calls: u64) -> Result<bool>;
    /// See [`DeviceMonitor::check`].
    fn check(&self) -> Result<()>;
    /// See [`DeviceMonitor::on_failure`].
    fn on_failure(&self, handler: FailureHandler);
    /// Whether this rank can use `ncclCommSplit` at the moment.
    fn can_split(&self) -> bool;
    /// Splits the NCCL or RCCL communicator. All ranks call this if [`can_split`](Self::can_split) is true on all.
    /// `place` is this rank's color and key, if it is in a new group.
    fn split(&self, context: &Context, place: Option<(usize, usize)>) -> Result<Inherited>;
}

/// The hooks that the `nccl` or `rccl` backend has registered with a group. Other backends leave this empty.
#[derive(Default)]
pub(crate) struct DeviceState {
    calls: OnceLock<Weak<dyn DeviceCalls>>,
    inherited: Mutex<Option<Inherited>>,
}

/// Follows a communicator's calls on the device from any thread, without waiting. This is for frameworks, which cannot
/// have their users call [`synchronize`](crate::Communicator::synchronize). See
/// [`Group::device_monitor`](crate::Group::device_monitor).
#[derive(Clone)]
pub struct DeviceMonitor {
    calls: Arc<dyn DeviceCalls>,
    owner_process: OwnerProcess,
}

impl DeviceMonitor {
    pub(super) fn new(calls: Arc<dyn DeviceCalls>, owner_process: OwnerProcess) -> Self {
        Self { calls, owner_process }
    }

    /// Returns a mark that stands for the device calls made so far, for [`has_finished`](Self::has_finished).
    pub fn mark(&self) -> Result<u64> {
        check_process(self.owner_process).map(|()| self.calls.calls_made())
    }

    /// Whether the calls up to `mark` have finished and their results are valid. It does not cover a graph's replays.
    pub fn has_finished(&self, mark: u64) -> Result<bool> {
        check_process(self.owner_process).and_then(|()| self.calls.has_finished(mark))
    }

    /// Fails if the communicator has failed while some result on the device was still unconfirmed, and so may be
    /// garbage.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.owner_process.is_current() { self.calls.check() } else { Ok(()) }
    }

    /// Sets a handler that is called when [`check`](Self::check) begins to fail, unless the cause is this rank's own
    /// abort or drop. The handler runs on any thread, before this rank lets its streams go on, and may end the process.
    /// It replaces an earlier one.
    pub fn on_failure(&self, handler: impl FnOnce(&Error) + Send + 'static) {
        if self.owner_process.is_current() {
            self.calls.on_failure(Box::new(handler));
        }
    }
}

impl fmt::Debug for DeviceMonitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceMonitor").finish_non_exhaustive()
    }
}

impl DeviceState {
    pub(crate) fn calls(&self) -> Option<Arc<dyn DeviceCalls>> {
        self.calls.get()?.upgrade()
    }

    pub(crate) fn set_calls(&self, calls: Weak<dyn DeviceCalls>) {
        self.calls.get_or_init(|| calls);
    }

    pub(crate) fn set_inherited(&self, inherited: Option<Inherited>) {
        *lock(&self.inherited) = inherited;
    }

    pub(crate) fn take_inherited(&self) -> Option<Inherited> {
        lock(&self.inherited).take()
    }
}
