//! Makes a communicator's collectives: it chooses how to make each, measures the links now and then, and has the
//! [`Runner`] run the schedule.

use std::time::Instant;

use super::compute::Compute;
use super::meter::{Due, LinkMeter};
use super::runner::{CallResources, Received, Runner};
use super::select::Selector;
use super::transport::Transport;
use crate::bootstrap::config::{Algorithm, Config};
use crate::coll::schedule::{Hosts, LinkModel};
use crate::coll::tune::Tuner;
use crate::comm::call::Call;
use crate::comm::group::Group;
use crate::comm::tuning::Choice;
use crate::group::context::Context;
use crate::platform::kernels::Codec;
use crate::types::buffer::Io;
use crate::types::dtype::ReduceOp;
use crate::types::error::Result;

pub(crate) struct Executor {
    selector: Selector,
    tuner: Tuner,
    runner: Runner,
    /// It is `None` until the first call, and stays so if all ranks are on one host.
    meter: Option<LinkMeter>,
    spans_hosts: bool,
}

impl Executor {
    pub fn new(config: &Config, group: &Group) -> Self {
        let spans_hosts = group.context.spans_hosts();
        let links = if spans_hosts { LinkModel::NETWORK } else { LinkModel::LOOPBACK };
        Self {
            selector: Selector::new(config, links),
            tuner: Tuner::new(config.tune, group.tuning_cache()),
            runner: Runner::new(group.size(), config.radix, links),
            meter: None,
            spans_hosts,
        }
    }

    /// Enables the hierarchical schedules, for a transport that is faster inside a host.
    pub fn over_hosts(mut self, hosts: Option<Hosts>) -> Self {
        self.runner.hosts = hosts;
        self
    }

    /// The codec that a call is compressed with when it is in host memory, if any.
    #[inline]
    pub fn codec(&self, context: &Context, call: &Call<'_, '_>) -> Option<Codec> {
        self.selector.codec(call, context.size()).filter(|_| self.spans_hosts)
    }

    /// # Safety
    /// `call` must be a validated collective, in the kind of memory that `compute` and `transport` work on. After an
    /// error, the transport may hold the buffers until it is abandoned.
    pub unsafe fn run<T: Transport, C: Compute>(
        &mut self,
        transport: &mut T,
        compute: &mut C,
        context: &Context,
        call: &Call<'_, '_>,
    ) -> Result<()> {
        let (input, output) = self.runner.offsets.cut(call, context.size());
        let block = input.longest().max(output.longest());
        // There is only one waiter, so that the exchanges of the tuner and the meter share the call's deadline.
        let mut resources = CallResources { transport, compute, waiter: context.waiter() };
        // The links are not measured on device calls, since the ranks exchange their samples in host memory.
        let due = if self.spans_hosts && call.place().is_host() {
            let meter = self.meter.get_or_insert_with(|| LinkMeter::new(T::ROUND_TRIPS));
            meter.count_call(if call.operation.is_irregular() { 0 } else { block })
        } else {
            Due::Nothing
        };
        if due != Due::Nothing {
            self.measure_latency(&mut resources)?;
        }

        let codec = self.codec(context, call);
        let Self { selector, tuner, runner, meter, .. } = self;
        let (case, segments) = (selector.case(call, block), (T::SEGMENT, T::LONGEST_SEGMENT));
        let space = |runner: &Runner| selector.space(case, runner.schedule(context, call), segments, runner.links);
        // Device calls are not tuned, for the same reason. One rank has nothing to choose.
        if !call.place().is_host() || context.size() == 1 {
            let choice = tuner.usual(case, || space(runner));
            // SAFETY: the caller promises a validated collective, and the usual choice is the same on all ranks.
            return unsafe { runner.run(&mut resources, call, choice, None) }.map(drop);
        }
        let (mut parts, mut rate) = ((runner, resources), [0]);
        let mut run_call = |(runner, resources): &mut (&mut Runner, CallResources<'_, T, C>), choice| {
            let start = (due == Due::LatencyAndRate).then(Instant::now);
            // SAFETY: the caller promises a validated collective, and the tuner gives all ranks the same choice.
            let received: Received = unsafe { runner.run(resources, call, choice, codec) }?;
            start.zip(meter.as_ref()).inspect(|(start, meter)| rate[0] = meter.rate_of(received, start.elapsed()));
            Ok(())
        };
        let agree = |(runner, resources): &mut (&mut Runner, CallResources<'_, T, C>), numbers: &mut [u64]| {
            max_over_ranks(runner, resources, numbers)
        };
        match codec {
            // A compressed call has one schedule, so there is nothing to tune.
            Some(_) => run_call(&mut parts, untuned::<T>(Algorithm::Auto))?,
            None => tuner.run((case, block), |parts| space(parts.0), &mut parts, agree, run_call)?,
        }
        if due == Due::LatencyAndRate {
            agree(&mut parts, &mut rate)?;
            self.record(|meter| meter.record_rate(rate[0]));
        }
        Ok(())
    }

    /// Times two small all_reduce calls, which together take a round trip for each doubling of the ranks. One call
    /// would not do, since the rank that starts it last finds its messages waiting.
    #[cold]
    fn measure_latency(&mut self, resources: &mut CallResources<'_, impl Transport, impl Compute>) -> Result<()> {
        let runner = &mut self.runner;
        // This waits for ranks that are late, and opens the links.
        max_over_ranks(runner, resources, &mut [0])?;
        let start = Instant::now();
        (0..2).try_for_each(|_| max_over_ranks(runner, resources, &mut [0]))?;
        let mut nanos = [start.elapsed().as_nanos() as u64];
        max_over_ranks(runner, resources, &mut nanos)?;
        let nodes = runner.hosts.as_ref().map_or(resources.waiter.context().size(), Hosts::count);
        self.record(|meter| meter.record_latency(nanos[0] / u64::from(2 * nodes.next_power_of_two().ilog2())));
        Ok(())
    }

    /// Gives the meter a sample. If that changes the model, the searches start again from the new model's picks.
    #[cold]
    fn record(&mut self, sample: impl FnOnce(&mut LinkMeter) -> Option<LinkModel>) {
        if let Some(links) = self.meter.as_mut().and_then(sample) {
            tracing::debug!("the links between hosts have {links}");
            self.runner.links = links;
            self.tuner.reset_searches();
        }
    }
}

/// An algorithm with the transport's usual segment.
fn untuned<T: Transport>(algorithm: Algorithm) -> Choice {
    Choice { method: algorithm as u8, segment: T::SEGMENT.ilog2() as u8, ..Choice::default() }
}

/// Replaces each number by its maximum over the ranks, and so waits for them all.
fn max_over_ranks<T: Transport>(
    runner: &mut Runner,
    resources: &mut CallResources<'_, T, impl Compute>,
    numbers: &mut [u64],
) -> Result<()> {
    let (call, choice) =
        (Call::all_reduce(Io::in_place(numbers), ReduceOp::Max), untuned::<T>(Algorithm::RecursiveDoubling));
    // SAFETY: a call on a whole slice of host memory needs no validating, and all ranks make this choice.
    unsafe { runner.run(resources, &call, choice, None) }.map(drop)
}
