//! Runs the tuner's search on NCCL's calls. They are timed by events on their streams, which nothing here waits for.
//! Instead the ranks poll now and then, all at the same call, whether every rank's times are known.

use std::collections::HashMap;

use super::handle::LockedComm;
use super::plugin::{self, Plugin, Query};
use super::state::CommState;
use crate::backends::sys::nccl::{Code, DataType, RedOp};
use crate::bootstrap::config::{Config, Tune};
use crate::coll::tune::{Space, TunedCall, Tuner};
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::comm::tuning::{Case, Choice, Kind};
use crate::device::{Current, Event, StreamHandle};
use crate::platform::sync::lock;
use crate::types::buffer::Io;
use crate::types::dtype::ReduceOp;
use crate::types::error::Result;

/// The most calls between two polls for a trial's times.
const MAX_POLL_INTERVAL: u32 = 64;

/// A call of the current trial, with the events that were recorded before and after it.
struct TimedCall {
    tuned: TunedCall,
    events: [Event; 2],
}

/// What is kept for a case whose calls are tuned.
struct CaseState {
    space: Space,
    timed: Vec<TimedCall>,
    /// While a finished trial waits for its times, this counts the calls since it finished.
    calls_since_trial: Option<u32>,
}

/// The tuning state of one NCCL communicator.
pub(super) struct Tuning {
    plugin: Plugin,
    tuner: Tuner,
    /// Whether reductions of floats are tuned, which may change their bits.
    may_reorder: bool,
    /// The state is `None` for a case that is not tuned, because on some rank NCCL did not ask the plugin about it.
    cases: HashMap<Case, Option<CaseState>>,
    spare_events: Vec<[Event; 2]>,
    times: Vec<u64>,
}

/// The communicator, device and stream on which a call is being enqueued.
pub(super) struct LaunchContext<'a> {
    pub state: &'a CommState,
    pub turn: &'a LockedComm<'a>,
    pub current: &'a Current<'a>,
    pub stream: StreamHandle,
    pub group: &'a Group,
}

/// What the ranks have to agree on, once they have enqueued a call and left the vendor's library.
pub(super) enum Agreement {
    /// NCCL's estimates for the first call of a case, which decide its search space.
    Costs(Case, Box<plugin::Costs>),
    /// The times of a case's finished trial, if all ranks have them yet.
    Times(Case),
}

/// Replaces each number by its maximum over the ranks, under the signature of the current call.
fn max_over_ranks(host: &mut dyn Communicator, numbers: &mut [u64]) -> Result<()> {
    // SAFETY: a call on a whole slice of host memory needs no validating, and the host backend has not failed.
    unsafe { host.execute(Call::all_reduce(Io::in_place(numbers), ReduceOp::Max)) }
}

impl LaunchContext<'_> {
    fn finish(&self, code: Code) -> Result<()> {
        self.turn.finish(code, &self.group.context)
    }

    /// Makes the stream wait for every rank's, so that a timed call does not include the wait for a late rank.
    ///
    /// # Safety
    /// The stream must be live.
    unsafe fn stream_barrier(&self) -> Result<()> {
        let Some(byte) = lock(&self.state.barrier_buffer).as_ref().map(|byte| byte.ptr().cast()) else { return Ok(()) };
        let (all_reduce, comm) = (self.state.handle.library.api.all_reduce, self.turn.comm);
        // SAFETY: the caller promises a live stream. The byte is freed only after the communicator has ended.
        let code = unsafe { all_reduce(byte, byte, 1, DataType::U8, RedOp::MAX, comm, self.stream) };
        self.finish(code)
    }
}

impl Tuning {
    /// Sets up tuning on all ranks, or returns `None` on all. The vendor's communicator must exist.
    pub fn agree(state: &CommState, group: &Group, config: &Config) -> Result<Option<Self>> {
        let plugin = Plugin::find().filter(|_| config.tune != Tune::Off && group.size() > 1);
        let rank_without_plugin = group.context.agree(Ok(plugin.is_some()))?.iter().position(|has| !has);
        let Some(plugin) = plugin else { return Ok(None) };
        if let Some(rank) = rank_without_plugin {
            tracing::warn!(
                "NCCL is not tuned, since rank {rank} has not loaded the plugin; set NCCL_TUNER_PLUGIN on all"
            );
            return Ok(None);
        }
        *lock(&state.barrier_buffer) = Some(state.device.allocate(1)?);
        let (tuner, may_reorder) = (Tuner::new(config.tune, group.tuning_cache()), config.tune == Tune::Full);
        Ok(Some(Self {
            plugin,
            tuner,
            may_reorder,
            cases: HashMap::new(),
            spare_events: Vec::new(),
            times: Vec::new(),
        }))
    }

    /// Runs `enqueue` with the tuner's choice, and checks its result. An agreement that this returns has to be passed
    /// to [`settle`](Self::settle).
    ///
    /// A call that is captured in a graph takes no part in the search. NCCL requires all ranks to capture it or none.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn enqueue(
        &mut self,
        launch: &LaunchContext<'_>,
        (call, is_captured): (&Call<'_, '_>, bool),
        enqueue: impl FnOnce() -> Code,
    ) -> Result<Option<Agreement>> {
        // Algorithm, channels and chunks all decide the order in which floats are combined.
        let is_rounding = call.op.is_some() && call.input.dtype.is_float();
        let Some(query) = Query::of(call).filter(|_| self.may_reorder || !is_rounding) else {
            return launch.finish(enqueue()).map(|()| None);
        };
        let case =
            Case::new(call.operation, if is_rounding { Kind::DeviceRounding } else { Kind::Device }, query.block);
        let plugin = self.plugin;
        let enqueue_with = |launch: &LaunchContext<'_>, choice| {
            let (outcome, costs) = plugin.apply_choice(launch.turn.comm, query, choice, || launch.finish(enqueue()));
            outcome.map(|()| costs)
        };
        let state = match self.cases.get_mut(&case) {
            Some(Some(state)) => state,
            None if !is_captured => {
                return enqueue_with(launch, None).map(|costs| Some(Agreement::Costs(case, Box::new(costs))));
            }
            _ => return enqueue_with(launch, None).map(|_| None),
        };
        if is_captured || state.calls_since_trial.is_some() {
            let best = self.tuner.best(case, || state.space.clone());
            // NCCL registers a graph's buffers with the network, and its kernels and proxy thread then agree only on
            // NCCL's own chunk size.
            enqueue_with(launch, Some(if is_captured { Choice { segment: Choice::UNSET, ..best } } else { best }))?;
            let Some(calls) = state.calls_since_trial.as_mut().filter(|_| !is_captured) else { return Ok(None) };
            *calls += 1;
            return Ok(
                (calls.is_power_of_two() || calls.is_multiple_of(MAX_POLL_INTERVAL)).then_some(Agreement::Times(case))
            );
        }
        let tuned = self.tuner.begin(case, query.block, || state.space.clone());
        if tuned.is_timed() {
            let new = || launch.state.device.timed_event();
            let events = self.spare_events.pop().map_or_else(|| Result::Ok([new()?, new()?]), Ok)?;
            // SAFETY: the caller promises a live stream.
            unsafe {
                launch.stream_barrier()?;
                launch.current.record(&events[0], launch.stream)?;
                enqueue_with(launch, Some(tuned.choice))?;
                launch.current.record(&events[1], launch.stream)?;
            }
            state.timed.push(TimedCall { tuned, events });
        } else {
            enqueue_with(launch, Some(tuned.choice))?;
        }
        state.calls_since_trial = self.tuner.end_untimed(tuned).then_some(0);
        Ok(None)
    }

    /// Reaches an agreement that [`enqueue`](Self::enqueue) asked for, by an all_reduce on the `host` backend.
    pub fn reach_agreement(
        &mut self,
        agreement: Agreement,
        host: &mut dyn Communicator,
        state: &CommState,
    ) -> Result<()> {
        let case = match agreement {
            Agreement::Times(case) => case,
            Agreement::Costs(case, mut costs) => {
                max_over_ranks(host, &mut *costs)?;
                let space = plugin::space(&costs, state.handle.library.version);
                self.cases
                    .insert(case, space.map(|space| CaseState { space, timed: Vec::new(), calls_since_trial: None }));
                return Ok(());
            }
        };
        let Some(Some(trial)) = self.cases.get_mut(&case) else { return Ok(()) };
        let current = state.device.enter()?;
        self.times.clear();
        current.with_relaxed_capture(|| {
            trial.timed.iter().try_for_each(|TimedCall { tuned, events: [start, end] }| {
                current
                    .time_between(start, end)
                    .map(|time| self.times.push(time.map_or(u64::MAX, |time| tuned.scale(time))))
            })
        })?;
        max_over_ranks(host, &mut self.times)?;
        if !self.times.contains(&u64::MAX) {
            self.tuner.conclude(case, &self.times);
            self.spare_events.extend(trial.timed.drain(..).map(|timed| timed.events));
            trial.calls_since_trial = None;
        }
        Ok(())
    }
}
