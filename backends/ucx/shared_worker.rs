//! A UCX context and worker. They cost megabytes and a dozen descriptors, so a rank's groups share them.

use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak};
use std::time::Duration;

use super::doorbell::Doorbell;
use super::library::{self, OLDEST};
use super::periodic::PeriodicThread;
use super::{log, settings};
use crate::backends::sys::ucp::*;
use crate::bootstrap::config::Config;
use crate::comm::group::Group;
use crate::group::control::Control;
use crate::platform::os::{process, resources};
use crate::platform::sync::lock;
use crate::types::error::{OrFail, Result, error};

/// UCX aborts the process if some of its first descriptors cannot be opened. It needs about 20 with one network device.
const DESCRIPTORS: usize = 32;

/// The job, the rank in it, and the number of shrinks so far. Groups share a worker only if these are equal, so that
/// what a failure has left in a worker does not reach the groups made by a shrink.
type Owner = (u128, usize, u32);

static WORKERS: Mutex<Vec<(Owner, Weak<SharedWorker>)>> = Mutex::new(Vec::new());

/// Keeps the worker's device current on this thread, if it has one.
#[cfg(feature = "cuda")]
pub(super) type Entered<'a> = Option<crate::device::Current<'a>>;
#[cfg(not(feature = "cuda"))]
pub(super) type Entered<'a> = Option<&'a ()>;

/// What the shared worker's lock guards. Only the thread that holds that lock may call UCX.
#[derive(Default)]
pub(super) struct WorkerState {
    context: Context,
    pub worker: Worker,
    /// Why the worker has been destroyed under its groups. Their requests and endpoints went with it.
    pub stopped: Option<String>,
    /// What [`log::fatal_count`] was when the worker was made.
    fatal_count: u64,
    /// The ranks of the job whose silence or loss has failed a group on this worker.
    pub suspects: Vec<usize>,
    /// Set once the process is exiting, when UCX's own destructors are about to run.
    pub is_exiting: bool,
    /// The id of the newest group. Ids are not reused, because messages for a group may still come after it has gone.
    last_group_id: u16,
    controls: Vec<Weak<Control>>,
}

impl WorkerState {
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.stopped.is_none() && self.fatal_count == log::fatal_count()
    }

    /// Tells all of the worker's groups except `cause` that the worker is about to stop. Their peers would otherwise
    /// see only links that break.
    pub fn fail_other_groups(&self, cause: &Arc<Control>, reason: &str) {
        let others = self.controls.iter().filter_map(Weak::upgrade).filter(|other| !Arc::ptr_eq(other, cause));
        others.for_each(|other| other.health.raise(error!(Backend, "UCX has stopped: {reason}")));
    }
}

pub(super) struct SharedWorker {
    pub api: Ucp,
    pub description: String,
    pub moves_cuda: bool,
    pub address: Vec<u8>,
    /// The descriptor that becomes readable when the armed worker has events.
    pub events: i32,
    pub doorbell: Arc<Doorbell>,
    pub progress_thread: Mutex<Weak<PeriodicThread>>,
    state: Mutex<WorkerState>,
    /// Set while a group connects. UCX pairs the endpoints of two workers in the order of their making, so groups
    /// connect one at a time. A group that fails half way never releases the worker.
    is_reserved: AtomicBool,
    /// UCX binds its CUDA transports to the context that is current, and any thread that drives it may have to copy.
    #[cfg(feature = "cuda")]
    device: Option<Arc<crate::device::Device>>,
}

impl SharedWorker {
    /// Reserves a worker on which `group` may connect, and makes one if none is free. Also returns the group's id
    /// there.
    pub fn reserve(config: &Config, group: &Group) -> Result<(Arc<Self>, u16)> {
        let control = group.context.control();
        let owner = (control.node.roster.job, control.node.rank, control.membership.generation);
        let known: Vec<_> = {
            let mut workers = lock(&WORKERS);
            workers.retain(|(_, shared)| shared.strong_count() > 0);
            workers.iter().filter(|(other, _)| *other == owner).filter_map(|(_, shared)| shared.upgrade()).collect()
        };
        for shared in known.into_iter().filter(|shared| !shared.is_reserved.swap(true, Ordering::Acquire)) {
            let mut state = shared.lock();
            if let Some(group_id) = state.last_group_id.checked_add(1).filter(|_| state.is_usable()) {
                state.last_group_id = group_id;
                state.controls.retain(|control| control.strong_count() > 0);
                state.controls.push(Arc::downgrade(control));
                drop(state);
                return Ok((shared, group_id));
            }
        }
        let shared = Arc::new(Self::open(config, &control.node.roster.hosts, control.node.rank)?);
        shared.lock().controls.push(Arc::downgrade(control));
        lock(&WORKERS).push((owner, Arc::downgrade(&shared)));
        Ok((shared, 0))
    }

    /// Lets another group connect. To be called once the group that reserved the worker has connected.
    pub fn release(&self) {
        self.is_reserved.store(false, Ordering::Release);
    }

    /// Loads UCX, and makes a context and a worker. `hosts` has a number for the host of each rank of the job.
    pub fn open(config: &Config, hosts: &[usize], rank: usize) -> Result<Self> {
        resources::require_descriptors(DESCRIPTORS)?;
        let ranks = (hosts.len(), hosts.iter().filter(|&&host| host == hosts[rank]).count());
        let (api, description) = library::load(config)?;
        let mut shared = Self {
            api,
            description,
            moves_cuda: false,
            address: Vec::new(),
            events: -1,
            doorbell: Arc::new(Doorbell::new().or_fail("make an event descriptor")?),
            progress_thread: Mutex::default(),
            state: Mutex::default(),
            is_reserved: AtomicBool::new(true),
            #[cfg(feature = "cuda")]
            device: config.has_device().then(|| crate::device::Device::open(config)).transpose()?,
        };
        // Signals are blocked because UCX starts a thread here, which inherits the mask.
        (shared.moves_cuda, shared.events) =
            shared.with_device(|| process::with_signals_blocked(|| shared.start(config, ranks)))?;
        shared.address = shared.find_address()?;
        Ok(shared)
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, WorkerState> {
        lock(&self.state)
    }

    /// Whether the lock comes free within a second. It does not if a signal handler has interrupted its holder.
    pub fn can_be_locked(&self) -> bool {
        let is_held = || matches!(self.state.try_lock(), Err(TryLockError::WouldBlock));
        (0..1000).any(|_| !is_held() || (std::thread::sleep(Duration::from_millis(1)), false).1)
    }

    /// Destroys the worker, with its connections and the network cards' queues. Nothing else ends a receive that is
    /// half done, and merely leaving the worker alone would not stop a card. Returns the reason given by the first
    /// call.
    #[cold]
    pub fn stop(&self, state: &mut WorkerState, reason: impl FnOnce() -> String) -> String {
        let (worker, context) = (std::mem::take(&mut state.worker), std::mem::take(&mut state.context));
        let reason = state.stopped.get_or_insert_with(reason).clone();
        // SAFETY: each handle is live if it is not null, and whoever takes the lock checks `stopped` before using UCX.
        self.with_device(|| unsafe {
            if worker != Worker::default() {
                (self.api.destroy_worker)(worker);
            }
            if context != Context::default() {
                (self.api.cleanup)(context);
            }
        });
        reason
    }

    pub fn with_device<T>(&self, body: impl FnOnce() -> T) -> T {
        let _current = self.enter();
        body()
    }

    /// Makes the device current, if there is one, until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Entered<'_> {
        #[cfg(feature = "cuda")]
        return self.device.as_ref().and_then(|device| device.enter().ok());
        #[cfg(not(feature = "cuda"))]
        None
    }

    pub fn describe(&self, status: Status) -> String {
        // SAFETY: `ucs_status_string` gives a C string for any code.
        unsafe { crate::platform::library::text((self.api.describe)(status)) }
    }

    /// Creates the context and the worker. Returns whether UCX moves CUDA memory, and the worker's event descriptor.
    fn start(&self, config: &Config, (ranks, ranks_on_host): (usize, usize)) -> Result<(bool, i32)> {
        let (api, state, mut events) = (&self.api, &mut *self.lock(), -1);
        log::take_error();
        let check = |status: Status, attempt: &str| match (status, log::take_error()) {
            (Status::OK, _) => Ok(()),
            (_, Some(cause)) => Err(error!(Unavailable, "{} cannot {attempt}: {cause}", self.description)),
            (_, None) => Err(error!(
                Unavailable,
                "{} cannot {attempt}: {}; check the UCX_ variables",
                self.description,
                self.describe(status)
            )),
        };
        // From the job's size UCX decides when to use the transports DC or UD in place of RC, whose queues grow with
        // it.
        let mut context = Padded::new(ContextParams {
            field_mask: Bit::CONTEXT_FEATURES.0 | Bit::CONTEXT_ENDPOINTS.0 | Bit::CONTEXT_PROCESSES_ON_HOST.0,
            features: Bit::FEATURE_TAG.0 | Bit::FEATURE_WAKEUP.0,
            estimated_num_eps: ranks,
            estimated_num_ppn: ranks_on_host,
            ..Default::default()
        });
        let mut found =
            Padded::new(ContextAttributes { field_mask: Bit::CONTEXT_MEMORY_TYPES.0, ..Default::default() });
        let mut worker = Padded::new(WorkerParams {
            field_mask: Bit::WORKER_THREAD_MODE.0,
            thread_mode: Choice::ONE_THREAD_AT_A_TIME,
        });
        let mut settings = Settings::default();
        // SAFETY: each call gets live handles and structs whose masks name only fields that are set.
        unsafe {
            check((api.read_settings)(ptr::null(), ptr::null(), &mut settings), "read its settings")?;
            for (name, value) in settings::for_outages(config.host_timeout) {
                // A UCX that was built without a transport refuses its settings.
                (api.modify_settings)(settings, name.as_ptr(), value.as_ptr());
            }
            let status = (settings::REQUIRED.iter())
                .map(|(name, value)| (api.modify_settings)(settings, name.as_ptr(), value.as_ptr()))
                .find(|&status| status != Status::OK)
                .unwrap_or_else(|| (api.init)(OLDEST[0], OLDEST[1], context.as_ptr(), settings, &mut state.context));
            (api.release_settings)(settings);
            check(status, "start")?;
            check((api.query_context)(state.context, found.as_ptr()), "list its memory types")?;
            check((api.create_worker)(state.context, worker.as_ptr(), &mut state.worker), "create a worker")?;
            check((api.event_descriptor)(state.worker, &mut events), "wait for events")?;
        }
        state.fatal_count = log::fatal_count();
        Ok((cfg!(feature = "cuda") && found.0.memory_types & 1 << Choice::CUDA_MEMORY.0 != 0, events))
    }

    fn find_address(&self) -> Result<Vec<u8>> {
        let mut found = Padded::new(WorkerAttributes { field_mask: Bit::WORKER_ADDRESS.0, ..Default::default() });
        let state = self.lock();
        // SAFETY: on success the address is as long as it says, and ours to release.
        unsafe {
            let status = (self.api.query_worker)(state.worker, found.as_ptr());
            if status != Status::OK {
                return Err(error!(Unavailable, "UCX has no address: {}", self.describe(status)));
            }
            let address = std::slice::from_raw_parts(found.0.address.0.cast(), found.0.address_length).to_vec();
            (self.api.release_address)(state.worker, found.0.address);
            Ok(address)
        }
    }
}

impl Drop for SharedWorker {
    fn drop(&mut self) {
        self.stop(&mut self.lock(), String::new);
    }
}
