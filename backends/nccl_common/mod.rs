//! The `nccl` and `rccl` backends. RCCL has NCCL's interface, so in this folder "NCCL" stands for both.
//!
//! An [`NcclCommunicator`] hands host buffers to a host backend. It enqueues a device call on the caller's stream
//! ([`enqueue`]), or stages it through the host if NCCL has no function for it ([`staged`]). NCCL has no timeouts and
//! compares no arguments, so a [`Watchdog`] thread times the [`pending`] calls, and the ranks [`compare`] their calls
//! on their control threads. The state that those threads share with the caller is a [`CommState`].

mod closing;
mod compare;
mod enqueue;
mod handle;
mod health_check;
mod lazy_connect;
mod library;
mod pending;
mod plugin;
mod setup;
mod staged;
mod state;
mod tuning;
mod watchdog;

use std::sync::Arc;

use self::closing::CleanupGuard;
use self::compare::{Describer, LaunchOptions};
use self::enqueue::Enqueuer;
use self::lazy_connect::LazyConnections;
use self::library::NcclLibrary;
use self::state::CommState;
use self::tuning::{LaunchContext, Tuning};
use self::watchdog::Watchdog;
use crate::bootstrap::config::{Config, DeviceSetting};
use crate::comm::backend::{self, Backend};
use crate::comm::call::Call;
use crate::comm::channel::Channel;
use crate::comm::communicator::{Communicator, admit, guarded, run_with};
use crate::comm::device_calls::DeviceCalls;
use crate::comm::group::Group;
use crate::device::runtime::Runtime;
use crate::group::context::Context;
use crate::platform::library::LibrarySpec;
use crate::platform::os::fork::NotInherited;
use crate::types::device_kind::{DeviceKind, DeviceProperties};
use crate::types::error::{Error, Result};
use crate::types::operation::Operation;

/// What tells NCCL and RCCL apart: the kind of device, and where to find the library.
pub(crate) struct Vendor {
    pub device: DeviceKind,
    pub library: LibrarySpec,
}

pub(crate) struct NcclBackend {
    pub vendor: &'static Vendor,
    /// The backends that may carry host buffers, best first.
    pub hosts: Vec<Arc<dyn Backend>>,
}

impl Backend for NcclBackend {
    fn name(&self) -> &str {
        let DeviceProperties { backend, .. } = self.vendor.device.properties();
        backend
    }

    fn probe(&self, config: &Config) -> Result<String> {
        let library = NcclLibrary::find(self.vendor, config)?.description;
        let runtime = Runtime::load(self.vendor.device, config)
            .map_err(|error| error.during(format_args!("found {library}, but")))?;
        Ok(format!("{library}; {}; devices: {}", runtime.description, runtime.devices))
    }

    fn preload(&self, config: &Config) {
        let _ = self.probe(config);
    }

    fn connect(&self, group: Group, config: &Config) -> Result<Box<dyn Communicator>> {
        let (library, device, has_float8) = setup::prepare(self.vendor, &group, config)?;
        let on_host = Config { device: DeviceSetting::NONE, ..config.clone() };
        let host = backend::connect_first(&self.hosts, &on_host, |_| group.clone_view(), |_| ())?;
        let watchdog = Watchdog::start(CommState::new(library, device, &group)?, &group.context)?;
        // A failure from here on has to be announced, or the watchdog would take its own drop for a clean end.
        let announce = |error: &_| group.context.announce(error);
        setup::initialise(&watchdog.state, &group).inspect_err(announce)?;
        let is_tunable = self.vendor.device.properties().has_tuner_plugin;
        let tuning =
            if is_tunable { Tuning::agree(&watchdog.state, &group, config).inspect_err(announce)? } else { None };
        Ok(Box::new(NcclCommunicator {
            _cleanup: NotInherited::new(watchdog.cleanup_guard()),
            watchdog: NotInherited::new(watchdog),
            enqueuer: Enqueuer::new(group.size(), config, has_float8),
            describer: Describer::new(group.size()),
            connections: LazyConnections::new(group.size(), config.compare_calls),
            tuning: NotInherited::new(tuning),
            staging_view: NotInherited::new(group.context.clone_view()),
            host,
        }))
    }
}

struct NcclCommunicator {
    // The fields are dropped in this order, so that device work ends before the rank leaves its group, which it does
    // when `host` is dropped.
    watchdog: NotInherited<Watchdog>,
    enqueuer: Enqueuer,
    describer: Describer,
    connections: LazyConnections,
    tuning: NotInherited<Option<Tuning>>,
    /// A second view of the group, since the host backend's own cannot be borrowed while that backend makes a call.
    staging_view: NotInherited<Context>,
    host: Box<dyn Communicator>,
    _cleanup: NotInherited<CleanupGuard>,
}

impl NcclCommunicator {
    /// Refuses the group's current call, or records it in the call log as part of the next launch.
    #[inline]
    fn accept(&mut self, call: &Call<'_, '_>, calls_after: usize) -> Result<()> {
        let (state, group) = (&self.watchdog.state, self.host.group());
        state.device.stream_of(call.place())?;
        self.enqueuer.check_supported(&state.handle.library, call)?;
        let (number, options) =
            (state.calls_made() + 1, LaunchOptions { calls_after, is_premultiplied: call.factor.is_some() });
        state.update_log(|log| {
            self.describer.describe(&group.context, call, options, |entry| log.record(number, entry));
            log.request_step_if_urgent()
        });
        Ok(())
    }

    /// Enqueues one call with NCCL, or several as one group.
    ///
    /// # Safety
    /// `calls` must not be empty. All must be validated and accepted, and in the same place on the device.
    #[inline]
    unsafe fn launch(&mut self, calls: &[Call<'_, '_>]) -> Result<()> {
        let (state, group, first) = (&*self.watchdog.state, self.host.group(), &calls[0]);
        let (stream, current) = (state.device.stream_of(first.place())?, state.device.enter()?);
        // SAFETY: the calls are validated, and their buffers promise that the stream is live.
        let is_captured = unsafe { current.is_capturing(stream) }?;
        let peer = first.transfers.first().and_then(|transfer| transfer.peer).filter(|&peer| peer != group.rank());
        let only_peer = peer.filter(|_| first.transfers.iter().all(|transfer| transfer.peer == peer));

        // The watchdog times the call from here on, since NCCL may block while it connects, and so may a full stream.
        let (mut pending, snapshot) = (state.pending(), group.context.snapshot());
        if pending.is_out_of_events() {
            drop(pending);
            current.with_relaxed_capture(|| state.retire(&current))?;
            pending = state.pending();
        }
        let recording =
            pending.begin_enqueue(&state.device, (!is_captured).then_some(stream), (snapshot, only_peer))?;
        let (number, was_idle) = (pending.made, std::mem::take(&mut pending.is_idle));
        match first.operation {
            Operation::Batch => (pending.last_batch, pending.last_batch_number) = (Some(snapshot), number),
            _ => pending.last_collective = Some(snapshot),
        }
        pending.has_graphs |= is_captured;
        drop(pending);
        if was_idle {
            self.watchdog.wake();
        }
        self.connections.await_peers(state, &group.context, first, number)?;

        let turn = state.handle.lock(&group.context)?;
        // SAFETY: the calls are validated and accepted, their stream is live, and we hold the communicator's lock.
        let agreement = unsafe {
            let mut enqueue =
                || self.enqueuer.enqueue(&state.handle.library, (turn.comm, stream), &group.context, calls);
            match (&mut *self.tuning, calls) {
                (Some(tuning), [call]) => {
                    let site = &LaunchContext { state, turn: &turn, current: &current, stream, group };
                    tuning.enqueue(site, (call, is_captured), enqueue)?
                }
                _ => turn.finish(enqueue(), &group.context).map(|()| None)?,
            }
        };
        drop(turn);
        // SAFETY: the stream is live, and `Pending` does not retire the event of a call that is still being enqueued.
        recording.map(|recording| unsafe { current.record_prepared(recording) }).transpose()?;
        state.pending().end_enqueue();
        // An abort that ended a blocked call may have made it look like a success.
        group.context.own_failure().map_or(Ok(()), Err)?;
        agreement
            .zip(self.tuning.as_mut())
            .map_or(Ok(()), |(agreement, tuning)| tuning.reach_agreement(agreement, &mut *self.host, state))
    }

    /// # Safety
    /// As for [`Communicator::execute`].
    unsafe fn dispatch(&mut self, call: &mut Call<'_, '_>) -> Result<()> {
        // SAFETY: the call is validated. The host backend shares our group, and so our sequence numbers and failure
        // state.
        let outcome = unsafe {
            match call.operation {
                Operation::Synchronize => self.wait_for_device(),
                _ if call.place().is_host() => return self.host.execute(call.reborrow()),
                _ if self.enqueuer.is_staged(call) => {
                    staged::run(&self.watchdog.state, &self.staging_view, &mut *self.host, call)
                }
                _ => self.accept(call, 0).and_then(|()| self.launch(std::slice::from_ref(call))),
            }
        };
        self.reported(outcome)
    }

    /// Carries out `synchronize`: waits until all device calls and graph replays have finished and been verified.
    fn wait_for_device(&self) -> Result<()> {
        let (state, group) = (&self.watchdog.state, self.host.group());
        group.context.start_clock();
        state.wait_for_calls(&group.context)?;
        state.wait(&group.context, state.await_replays()?)?;
        state.handle.check(&group.context)?;
        group.context.own_failure().or_else(|| group.context.control().health.fatal()).map_or(Ok(()), Err)
    }

    /// Tells the other ranks and the watchdog if `outcome` is a failure, and returns it.
    #[inline]
    fn reported(&self, outcome: Result<()>) -> Result<()> {
        outcome.inspect_err(|error| {
            if !error.is_refusal() {
                self.watchdog.fail(&self.group().context, error);
            }
        })
    }
}

impl Communicator for NcclCommunicator {
    #[inline]
    fn group(&self) -> &Group {
        self.host.group()
    }

    unsafe fn execute(&mut self, mut call: Call<'_, '_>) -> Result<()> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.dispatch(&mut call) }
    }

    #[inline(always)]
    fn run(&mut self, mut call: Call<'_, '_>) -> Result<()> {
        // SAFETY: `run_with` passes on only a call that it has validated, on a communicator that is not poisoned.
        run_with(self, &mut call, |this, call| unsafe { this.dispatch(call) })
    }

    fn run_together(&mut self, mut calls: Vec<Call<'_, '_>>) -> Result<()> {
        let place = calls.first().map(Call::place).filter(|place| !place.is_host());
        let is_launched_by_nccl =
            |call: &Call<'_, '_>| call.operation.is_collective() && !self.enqueuer.is_staged(call);
        if !calls.iter().all(|call| is_launched_by_nccl(call) && Some(call.place()) == place) {
            return calls.into_iter().try_for_each(|call| self.run(call));
        }
        // As if they were made one by one, the calls before one that is refused are still carried out.
        let (count, mut accepted, mut refusal) = (calls.len(), 0, Ok(()));
        while accepted < count && refusal.is_ok() {
            if accepted > 0 {
                self.group().context.end(Ok(()))?;
            }
            let call = &mut calls[accepted];
            refusal = admit(self.group(), call).and_then(|()| {
                self.accept(call, count - accepted - 1).map_err(|error| self.group().context.fail(error))
            });
            accepted += usize::from(refusal.is_ok());
        }
        if accepted > 0 && self.group().context.own_failure().is_none() {
            // SAFETY: these have been validated and accepted, and are all in one place.
            let outcome = guarded(self, |this| unsafe { this.launch(&calls[..accepted]) });
            if refusal.is_ok() || outcome.is_err() {
                self.group().context.end(self.reported(outcome))?;
            }
        }
        refusal
    }

    fn abandon(&mut self, cause: &Error) {
        self.host.abandon(cause);
        self.watchdog.fail(&self.group().context, cause);
    }

    fn channel(&mut self) -> Result<Box<dyn Channel>> {
        self.host.channel()
    }
}
