//! NCCL and RCCL, which are one interface from two vendors. Device calls are enqueued on the caller's stream. Host
//! calls go through a host backend.

mod compare;
mod enqueue;
mod library;
mod plugin;
mod session;
mod setup;
mod tuning;
mod watchdog;

use std::sync::Arc;

use self::compare::Comparer;
use self::enqueue::Enqueuer;
use self::library::Loaded;
use self::tuning::{Site, Tuning};
use self::watchdog::{Watch, Watchdog};
use crate::backend::{self, Backend};
use crate::buffer::Memory;
use crate::call::Call;
use crate::channel::Channel;
use crate::communicator::Communicator;
use crate::config::{self, Config};
use crate::device::runtime::Runtime;
use crate::error::{OrFail, Result, error};
use crate::group::Group;
use crate::library::Wanted;
use crate::operation::Operation;
use crate::os::fork::NotInherited;
use crate::os::process;

pub(crate) struct Vendor {
    pub name: &'static str,
    pub memory: Memory,
    pub library: Wanted,
}

pub(crate) struct XcclBackend {
    pub vendor: &'static Vendor,
    /// For host buffers, best first.
    pub hosts: Vec<Arc<dyn Backend>>,
}

impl Backend for XcclBackend {
    fn name(&self) -> &str {
        self.vendor.name
    }

    fn probe(&self, config: &Config) -> Result<String> {
        let library = Loaded::find(self.vendor, config)?.description;
        let runtime = Runtime::load(self.vendor.memory, config)
            .map_err(|error| error.during(format_args!("found {library}, but")))?;
        Ok(format!("{library}; {}; devices: {}", runtime.description, runtime.devices))
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let (library, device) = setup::prepare(self.vendor, &group, config)?;
        let on_host = Config { device: config::Device::None, ..config.clone() };
        let connect_host = || backend::connect_first(&self.hosts, &on_host, |_| group.sibling());
        let (host, comparer) =
            (connect_host()?, config.compare_calls.then(connect_host).transpose()?.map(Comparer::new));
        let watchdog = Watchdog::start(library, device, &group)?;
        setup::initialise(watchdog.watch(), &group)?;
        // RCCL numbers its algorithms differently.
        let is_tunable = self.vendor.memory == Memory::Cuda;
        let tuning = if is_tunable { Tuning::agree(watchdog.watch(), &group, config)? } else { None };
        let (enqueuer, tuning) = (Enqueuer::new(group.size(), config), NotInherited::new(tuning));
        Ok(Box::new(Xccl { watchdog: NotInherited::new(watchdog), enqueuer, tuning, comparer, host }))
    }
}

struct Xccl {
    // Before the host, so that device work ends before the goodbye.
    watchdog: NotInherited<Watchdog>,
    enqueuer: Enqueuer,
    tuning: NotInherited<Option<Tuning>>,
    comparer: Option<Comparer>,
    host: Box<dyn Communicator>,
}

impl Xccl {
    /// # Safety
    /// `call` must be validated, and on device memory.
    unsafe fn enqueue(&mut self, call: &Call<'_, '_>) -> Result<()> {
        let watch = self.watchdog.watch();
        let stream = watch.device.stream_of(call.place())?;
        self.enqueuer.check_supported(&watch.library, call)?;
        if let Some(comparer) = &mut self.comparer {
            comparer.compare(&mut *self.host, call)?;
        }
        let (group, current) = (self.host.group(), watch.device.enter()?);
        // SAFETY: the caller's promise, which covers the stream. The lock keeps the communicator from being aborted.
        let business = unsafe {
            let is_captured = current.is_capturing(stream)?;
            let session = &mut *watch.session(group)?;
            let target = (session.comm, stream);
            let mut enqueue = || self.enqueuer.enqueue(&watch.library, target, group, call);
            let business = match &mut *self.tuning {
                Some(tuning) => {
                    let site = &mut Site { watch, session, current: &current, stream, group };
                    tuning.enqueue(site, (call, is_captured), enqueue)?
                }
                None => session.finish(&watch.library, enqueue(), group).map(|()| None)?,
            };
            session.has_graphs |= is_captured;
            self.watchdog.rouse(session);
            if !is_captured {
                session.track(&current, stream, group, call)?;
            }
            business
        };
        business
            .zip(self.tuning.as_mut())
            .map_or(Ok(()), |(business, tuning)| tuning.settle(business, &mut *self.host, watch))
    }

    /// A replay may be on any stream, so this waits for the whole device, on a thread that can be left behind.
    fn wait_for_graphs(watch: &Watch, group: &Group) -> Result<()> {
        let device = Arc::clone(&watch.device);
        let thread =
            process::spawn_quiet("anyccl-sync", move || device.enter()?.synchronize()).or_fail("start a thread")?;
        group.waiter().until_device(|| Ok(thread.is_finished()))?;
        thread.join().unwrap_or_else(|_| Err(error!(Backend, "waiting for the device panicked")))
    }

    fn wait_for_device(&self) -> Result<()> {
        let (watch, group) = (self.watchdog.watch(), self.host.group());
        group.start_clock();
        let current = watch.device.enter()?;
        // If our own deadline comes first, the call that is stuck still says more about who is missing.
        let mut waiter = group.waiter();
        waiter.until_device_or(|| watch.session(group)?.retire(&current), || watch.blame_oldest(group))?;
        if watch.session(group)?.has_graphs {
            Self::wait_for_graphs(watch, group)?;
        }
        // An aborted stream, ours or a peer's, runs on with garbage, so having drained proves nothing by itself.
        let session = watch.session(group)?;
        // SAFETY: the lock keeps the communicator alive.
        unsafe { watch.library.check_state(session.comm, group) }?;
        group.control().health.fatal().map_or(Ok(()), Err)
    }
}

impl Communicator for Xccl {
    #[inline]
    fn group(&self) -> &Group {
        self.host.group()
    }

    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        // SAFETY: the call is validated, and the host shares our group, and so our sequence numbers and poison.
        unsafe {
            match call.operation {
                Operation::Synchronize => self.wait_for_device(),
                _ if call.place().is_host() => self.host.execute(call),
                _ => self.enqueue(&call),
            }
        }
    }

    fn channel(&mut self) -> Result<Box<dyn Channel>> {
        self.host.channel()
    }
}
