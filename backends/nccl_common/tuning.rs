//! Runs the tuner's search on NCCL's calls. They are timed by events on their streams, which nothing here waits for: the
//! ranks look now and then, at the same call, whether all their times are in.

use std::collections::HashMap;

use super::handle::Turn as VendorTurn;
use super::plugin::{self, Plugin, Question};
use super::watch::Watch;
use crate::backends::sys::nccl::{Code, DataType, RedOp};
use crate::bootstrap::config::{Config, Tune};
use crate::coll::tune::{Space, Tuner, Turn};
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::comm::tuning::{Case, Choice, Kind};
use crate::device::{Current, Event, StreamHandle};
use crate::platform::sync::lock;
use crate::types::buffer::Io;
use crate::types::dtype::ReduceOp;
use crate::types::error::Result;

/// The most calls between two looks at a heat's times.
const LONGEST_PAUSE: u32 = 64;

struct Timed {
    turn: Turn,
    events: [Event; 2],
}

struct Trial {
    space: Space,
    timed: Vec<Timed>,
    /// Once a heat is over, the calls since.
    overtime: Option<u32>,
}

pub(super) struct Tuning {
    plugin: Plugin,
    tuner: Tuner,
    may_reorder: bool,
    /// `None` for calls that NCCL has not asked the plugin about on every rank.
    trials: HashMap<Case, Option<Trial>>,
    spare: Vec<[Event; 2]>,
    times: Vec<u64>,
}

/// Where a call is being enqueued.
pub(super) struct Site<'a> {
    pub watch: &'a Watch,
    pub turn: &'a VendorTurn<'a>,
    pub current: &'a Current<'a>,
    pub stream: StreamHandle,
    pub group: &'a Group,
}

/// What the ranks have to agree on, once they have enqueued a call and left the vendor's library.
pub(super) enum Business {
    Costs(Case, Box<plugin::Costs>),
    Times(Case),
}

/// Replaces each number by the greatest of all ranks', under the signature of the current call.
fn greatest(host: &mut dyn Communicator, numbers: &mut [u64]) -> Result<()> {
    // SAFETY: a call on a whole slice of host memory needs no validating, and the host has not failed.
    unsafe { host.execute(Call::all_reduce(Io::in_place(numbers), ReduceOp::Max)) }
}

impl Site<'_> {
    fn finish(&self, code: Code) -> Result<()> {
        self.turn.finish(code, &self.group.context)
    }

    /// Makes the stream wait for every rank's, or its clock would time the rank that came late.
    ///
    /// # Safety
    /// The stream must be live.
    unsafe fn line_up(&self) -> Result<()> {
        let Some(byte) = lock(&self.watch.spare_byte).as_ref().map(|byte| byte.ptr().cast()) else { return Ok(()) };
        let (all_reduce, comm) = (self.watch.handle.library.api.all_reduce, self.turn.comm);
        // SAFETY: the caller's promise. The byte is freed only after the communicator has ended.
        let code = unsafe { all_reduce(byte, byte, 1, DataType::U8, RedOp::MAX, comm, self.stream) };
        self.finish(code)
    }
}

impl Tuning {
    /// All ranks tune or none does. The vendor's communicator must exist.
    pub fn agree(watch: &Watch, group: &Group, config: &Config) -> Result<Option<Self>> {
        let plugin = Plugin::find().filter(|_| config.tune != Tune::Off && group.size() > 1);
        let lacking = group.context.agree(Ok(plugin.is_some()))?.iter().position(|has| !has);
        let Some(plugin) = plugin else { return Ok(None) };
        if let Some(rank) = lacking {
            tracing::warn!(
                "NCCL is not tuned, since rank {rank} has not loaded the plugin; set NCCL_TUNER_PLUGIN on all"
            );
            return Ok(None);
        }
        *lock(&watch.spare_byte) = Some(watch.device.allocate(1)?);
        let (tuner, may_reorder) = (Tuner::new(config.tune, group.tuning_cache()), config.tune == Tune::Full);
        Ok(Some(Self { plugin, tuner, may_reorder, trials: HashMap::new(), spare: Vec::new(), times: Vec::new() }))
    }

    /// Sees `enqueue` through. A captured call takes no part in the search; NCCL has all ranks capture it or none.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn enqueue(
        &mut self,
        site: &Site<'_>,
        (call, is_captured): (&Call<'_, '_>, bool),
        enqueue: impl FnOnce() -> Code,
    ) -> Result<Option<Business>> {
        // Algorithm, channels and chunks all decide the order in which floats meet.
        let is_rounding = call.op.is_some() && call.input.dtype.is_float();
        let Some(question) = Question::of(call).filter(|_| self.may_reorder || !is_rounding) else {
            return site.finish(enqueue()).map(|()| None);
        };
        let case =
            Case::new(call.operation, if is_rounding { Kind::DeviceRounding } else { Kind::Device }, question.block);
        let plugin = self.plugin;
        let steer = |site: &Site<'_>, choice| {
            let (outcome, costs) = plugin.steer(site.turn.comm, question, choice, || site.finish(enqueue()));
            outcome.map(|()| costs)
        };
        let trial = match self.trials.get_mut(&case) {
            Some(Some(trial)) => trial,
            None if !is_captured => return steer(site, None).map(|costs| Some(Business::Costs(case, Box::new(costs)))),
            _ => return steer(site, None).map(|_| None),
        };
        if is_captured || trial.overtime.is_some() {
            let best = self.tuner.best(case, || trial.space.clone());
            // NCCL registers a graph's buffers with the network, and its kernels and proxy then agree only on its own chunks.
            steer(site, Some(if is_captured { Choice { segment: Choice::UNSET, ..best } } else { best }))?;
            let Some(calls) = trial.overtime.as_mut().filter(|_| !is_captured) else { return Ok(None) };
            *calls += 1;
            return Ok(
                (calls.is_power_of_two() || calls.is_multiple_of(LONGEST_PAUSE)).then_some(Business::Times(case))
            );
        }
        let turn = self.tuner.begin(case, question.block, || trial.space.clone());
        if turn.is_timed() {
            let new = || site.watch.device.timed_event();
            let events = self.spare.pop().map_or_else(|| Result::Ok([new()?, new()?]), Ok)?;
            // SAFETY: the caller's promise.
            unsafe {
                site.line_up()?;
                site.current.record(&events[0], site.stream)?;
                steer(site, Some(turn.choice))?;
                site.current.record(&events[1], site.stream)?;
            }
            trial.timed.push(Timed { turn, events });
        } else {
            steer(site, Some(turn.choice))?;
        }
        trial.overtime = self.tuner.end_untimed(turn).then_some(0);
        Ok(None)
    }

    pub fn settle(&mut self, business: Business, host: &mut dyn Communicator, watch: &Watch) -> Result<()> {
        let case = match business {
            Business::Times(case) => case,
            Business::Costs(case, mut costs) => {
                greatest(host, &mut *costs)?;
                let space = plugin::space(&costs, watch.handle.library.version);
                self.trials.insert(case, space.map(|space| Trial { space, timed: Vec::new(), overtime: None }));
                return Ok(());
            }
        };
        let Some(Some(trial)) = self.trials.get_mut(&case) else { return Ok(()) };
        let current = watch.device.enter()?;
        self.times.clear();
        current.beside_captures(|| {
            trial.timed.iter().try_for_each(|Timed { turn, events: [start, end] }| {
                current
                    .time_between(start, end)
                    .map(|time| self.times.push(time.map_or(u64::MAX, |time| turn.scale(time))))
            })
        })?;
        greatest(host, &mut self.times)?;
        if !self.times.contains(&u64::MAX) {
            self.tuner.conclude(case, &self.times);
            self.spare.extend(trial.timed.drain(..).map(|timed| timed.events));
            trial.overtime = None;
        }
        Ok(())
    }
}
