//! Calls that go on after they have returned, as those of NCCL and RCCL do.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use crate::group::context::{Context, check_process};
use crate::platform::os::fork::Birth;
use crate::platform::sync::lock;
use crate::types::error::{Error, Result};

pub(crate) type FailureHandler = Box<dyn FnOnce(&Error) + Send>;
/// What a backend makes in a `split`, for its own `connect` of the new group.
pub(crate) type Inherited = Box<dyn Any + Send>;

/// The backend's side of a [`DeviceMonitor`], and of splitting the vendor's communicator.
pub(crate) trait DeviceCalls: Send + Sync {
    fn made(&self) -> u64;
    fn has_finished(&self, calls: u64) -> Result<bool>;
    fn check(&self) -> Result<()>;
    fn on_failure(&self, handler: FailureHandler);
    fn can_split(&self) -> bool;
    /// All ranks call it if all can. `place` is this rank's color and key, if it is in a new group.
    fn split(&self, context: &Context, place: Option<(usize, usize)>) -> Result<Inherited>;
}

/// What a vendor's backend leaves with a group, for the monitor and for `split`.
#[derive(Default)]
pub(crate) struct DeviceState {
    calls: OnceLock<Weak<dyn DeviceCalls>>,
    inherited: Mutex<Option<Inherited>>,
}

/// Follows a communicator's calls on the device from any thread, without waiting. This is for frameworks, which cannot
/// have their users call [`synchronize`](crate::Communicator::synchronize). See [`Group::device_monitor`](crate::Group::device_monitor).
#[derive(Clone)]
pub struct DeviceMonitor {
    calls: Arc<dyn DeviceCalls>,
    birth: Birth,
}

impl DeviceMonitor {
    pub(super) fn new(calls: Arc<dyn DeviceCalls>, birth: Birth) -> Self {
        Self { calls, birth }
    }

    /// A mark for the device calls that have been made so far.
    pub fn mark(&self) -> Result<u64> {
        check_process(self.birth).map(|()| self.calls.made())
    }

    /// Whether the calls up to `mark` have finished and their results count. It does not cover a graph's replays.
    pub fn has_finished(&self, mark: u64) -> Result<bool> {
        check_process(self.birth).and_then(|()| self.calls.has_finished(mark))
    }

    /// Fails if the communicator has failed while some result on the device was still open, and so may be garbage.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.birth.is_here() { self.calls.check() } else { Ok(()) }
    }

    /// Has `handler` called when [`check`](Self::check) begins to fail, unless that is by this rank's own abort or drop.
    /// It runs on any thread, before this rank lets its streams go on, and may end the process. It replaces an earlier one.
    pub fn on_failure(&self, handler: impl FnOnce(&Error) + Send + 'static) {
        if self.birth.is_here() {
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
