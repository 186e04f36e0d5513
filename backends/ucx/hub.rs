//! A UCX context and worker. They cost megabytes and a dozen descriptors, so a rank's groups share them.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::doorbell::Doorbell;
use super::library::{self, OLDEST, Release};
use crate::backends::sys::ucp::*;
use crate::config::Config;
use crate::error::{OrFail, Result, error};
use crate::group::Group;
use crate::os::process;
use crate::sync::lock;

/// Each with the first release that knows it by this name.
const SETTINGS: [(Release, &CStr, &CStr); 3] = [
    (OLDEST, c"RNDV_THRESH", c"131072"),
    // Without this, asking for peer error handling rules out shared memory.
    (OLDEST, c"MM_ERROR_HANDLING", c"y"),
    // If the peer dies during a blocking connect, UCX returns an endpoint that it is about to free, and then aborts.
    ([1, 17], c"TCP_CONN_NB", c"y"),
];

/// The job, the rank in it, and the shrinks so far: what a failure has left in a worker stays behind with it.
type Owner = (u128, usize, u32);

static HUBS: Mutex<Vec<(Owner, Weak<Hub>)>> = Mutex::new(Vec::new());

#[cfg(feature = "cuda")]
pub(super) type Entered<'a> = Option<crate::device::Current<'a>>;
#[cfg(not(feature = "cuda"))]
pub(super) type Entered<'a> = Option<&'a ()>;

/// Only the thread that holds this may call UCX.
#[derive(Default)]
pub(super) struct Core {
    context: Context,
    pub worker: Worker,
    /// Set when a request would not end. Nothing may drive the worker after that, since it still has the buffer.
    pub is_stuck: bool,
    /// Numbers are not reused, because messages for a group may still come after it has gone.
    groups: u16,
}

pub(super) struct Hub {
    pub api: Ucp,
    pub description: String,
    pub moves_cuda: bool,
    pub address: Vec<u8>,
    pub events: i32,
    pub doorbell: Arc<Doorbell>,
    core: Mutex<Core>,
    /// UCX pairs the endpoints of two workers in the order of their making, so groups connect one at a time. One that
    /// fails half way never gives its turn back.
    is_taken: AtomicBool,
    /// UCX binds its CUDA transports to the context that is current, and any thread that drives it may have to copy.
    #[cfg(feature = "cuda")]
    device: Option<Arc<crate::device::Device>>,
}

impl Hub {
    /// A hub on which `group` may connect, and the group's number there.
    pub fn take(config: &Config, group: &Group) -> Result<(Arc<Self>, u16)> {
        let control = group.control();
        let owner = (control.node.roster.job, control.node.rank, control.charter.generation);
        let known: Vec<_> = {
            let mut hubs = lock(&HUBS);
            hubs.retain(|(_, hub)| hub.strong_count() > 0);
            hubs.iter().filter(|(other, _)| *other == owner).filter_map(|(_, hub)| hub.upgrade()).collect()
        };
        for hub in known.into_iter().filter(|hub| !hub.is_taken.swap(true, Ordering::Acquire)) {
            let mut core = hub.lock();
            if let Some(number) = core.groups.checked_add(1).filter(|_| !core.is_stuck) {
                core.groups = number;
                drop(core);
                return Ok((hub, number));
            }
        }
        let hub = Arc::new(Self::open(config)?);
        lock(&HUBS).push((owner, Arc::downgrade(&hub)));
        Ok((hub, 0))
    }

    /// To be called once the group that took it has connected.
    pub fn give_back(&self) {
        self.is_taken.store(false, Ordering::Release);
    }

    pub fn open(config: &Config) -> Result<Self> {
        let (api, release, description) = library::load(config)?;
        let mut hub = Self {
            api,
            description,
            moves_cuda: false,
            address: Vec::new(),
            events: -1,
            doorbell: Arc::new(Doorbell::new().or_fail("make an event descriptor")?),
            core: Mutex::default(),
            is_taken: AtomicBool::new(true),
            #[cfg(feature = "cuda")]
            device: config.has_device().then(|| crate::device::Device::open(config)).transpose()?,
        };
        // It starts a thread.
        (hub.moves_cuda, hub.events) = hub.with_device(|| process::with_signals_blocked(|| hub.start(release)))?;
        hub.address = hub.find_address()?;
        Ok(hub)
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Core> {
        lock(&self.core)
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
        // SAFETY: it gives a string for any code.
        unsafe { crate::library::text((self.api.describe)(status)) }
    }

    /// Returns whether it moves CUDA memory, and the worker's descriptor.
    fn start(&self, release: Release) -> Result<(bool, i32)> {
        let (api, core, mut events) = (&self.api, &mut *self.lock(), -1);
        let check = |status: Status, attempt: &str| match status {
            Status::OK => Ok(()),
            _ => Err(error!(
                Unavailable,
                "{} cannot {attempt}: {}; check the UCX_ variables",
                self.description,
                self.describe(status)
            )),
        };
        let features = Bit::FEATURE_TAG.0 | Bit::FEATURE_WAKEUP.0;
        let mut context = Padded::new(ContextParams { field_mask: Bit::CONTEXT_FEATURES.0, features });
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
            let modify = |(_, name, value): &(Release, &CStr, &CStr)| {
                (api.modify_settings)(settings, name.as_ptr(), value.as_ptr())
            };
            let known = SETTINGS.iter().filter(|(since, ..)| *since <= release);
            let status = known
                .map(modify)
                .find(|&status| status != Status::OK)
                .unwrap_or_else(|| (api.init)(OLDEST[0], OLDEST[1], context.as_ptr(), settings, &mut core.context));
            (api.release_settings)(settings);
            check(status, "start")?;
            check((api.query_context)(core.context, found.as_ptr()), "list its memory types")?;
            check((api.create_worker)(core.context, worker.as_ptr(), &mut core.worker), "create a worker")?;
            check((api.event_descriptor)(core.worker, &mut events), "wait for events")?;
        }
        Ok((cfg!(feature = "cuda") && found.0.memory_types & 1 << Choice::CUDA_MEMORY.0 != 0, events))
    }

    fn find_address(&self) -> Result<Vec<u8>> {
        let mut found = Padded::new(WorkerAttributes { field_mask: Bit::WORKER_ADDRESS.0, ..Default::default() });
        let core = self.lock();
        // SAFETY: on success the address is as long as it says, and ours to release.
        unsafe {
            let status = (self.api.query_worker)(core.worker, found.as_ptr());
            if status != Status::OK {
                return Err(error!(Unavailable, "UCX has no address: {}", self.describe(status)));
            }
            let address = std::slice::from_raw_parts(found.0.address.0.cast(), found.0.address_length).to_vec();
            (self.api.release_address)(core.worker, found.0.address);
            Ok(address)
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let core = std::mem::take(&mut *self.lock());
        // Destroying it now could abort the process. With nobody driving it, only what a network card or a GPU has
        // already begun goes on.
        if core.is_stuck {
            return;
        }
        // SAFETY: each handle is live if it is not null, and every group has closed its endpoints.
        self.with_device(|| unsafe {
            if core.worker != Worker::default() {
                (self.api.destroy_worker)(core.worker);
            }
            if core.context != Context::default() {
                (self.api.cleanup)(core.context);
            }
        });
    }
}
