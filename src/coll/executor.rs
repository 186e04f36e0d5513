//! Runs a schedule over a transport. It owns segmenting and the use of scratch memory, so neither algorithms nor
//! transports do.

use strum::VariantArray;

use super::compute::Compute;
use super::select::Selector;
use super::{Header, Piece, Transport};
use crate::bootstrap::config::{Algorithm, Config};
use crate::coll::schedule::{Block, CACHE_LINE, Hosts, Schedule, Step};
use crate::coll::tune::Tuner;
use crate::comm::blocks::{Blocks, OffsetTables, Span};
use crate::comm::call::Call;
use crate::comm::group::Group;
use crate::comm::tuning::Choice;
use crate::group::context::{CallProgress, Context, Waiter};
use crate::platform::kernels::{Stores, Terms};
use crate::types::buffer::Io;
use crate::types::dtype::ReduceOp;
use crate::types::error::Result;

/// Makes one communicator's collectives: it chooses an algorithm for each call, and runs its schedule.
pub(crate) struct Executor {
    selector: Selector,
    tuner: Tuner,
    runner: Runner,
}

/// Runs a call with a given choice. It keeps its lists between calls, so that a call allocates nothing.
struct Runner {
    offsets: OffsetTables,
    radix: usize,
    hosts: Option<Hosts>,
    steps: Vec<Step>,
    sends: Vec<Piece>,
    recvs: Vec<Piece>,
}

/// The memory for one pass of a schedule, which covers the bytes `offset..offset + len` of every block.
#[derive(Clone, Copy)]
struct SegmentBuffers<'a> {
    input: Blocks<'a>,
    output: Blocks<'a>,
    scratch: *mut u8,
    offset: usize,
    len: usize,
}

impl SegmentBuffers<'_> {
    /// Returns this segment of a block, and the bytes in the whole block.
    #[inline]
    fn locate(&self, block: Block) -> (Span, usize) {
        let whole = match block {
            Block::Input(index) => self.input.get(index),
            Block::Output(index) => self.output.get(index),
            Block::Scratch { like, .. } if self.input.bytes() == 0 => self.output.get(like),
            Block::Scratch { like, .. } => self.input.get(like),
        };
        let mut span = whole.window(self.offset, self.len);
        if let Block::Scratch { slot, .. } = block {
            span.ptr = self.scratch.wrapping_add(slot * self.len);
        }
        (span, whole.len)
    }

    #[inline]
    fn span(&self, block: Block) -> Span {
        self.locate(block).0
    }
}

impl Executor {
    pub fn new(config: &Config, group: &Group) -> Self {
        let context = &group.context;
        let ranks = context.size();
        let runner = Runner {
            radix: config.radix,
            hosts: None,
            offsets: OffsetTables::new(ranks),
            steps: Vec::with_capacity(3 * ranks),
            sends: Vec::with_capacity(ranks),
            recvs: Vec::with_capacity(ranks),
        };
        Self { selector: Selector::new(config, context), tuner: Tuner::new(config.tune, group.tuning_cache()), runner }
    }

    /// Enables the hierarchical schedules, for a transport that is faster inside a host.
    pub fn over_hosts(mut self, hosts: Option<Hosts>) -> Self {
        self.runner.hosts = hosts;
        self
    }

    /// # Safety
    /// `call` must be a validated collective, in the kind of memory that `compute` and `transport` work on.
    pub unsafe fn run<T: Transport, C: Compute>(
        &mut self,
        transport: &mut T,
        compute: &mut C,
        context: &Context,
        call: &Call<'_, '_>,
    ) -> Result<()> {
        let Self { selector, tuner, runner } = self;
        let (input, output) = runner.offsets.cut(call, context.size());
        let block = input.longest().max(output.longest());
        let (case, segments) = (selector.case(call, block), (T::SEGMENT, T::LONGEST_SEGMENT));
        let space = |runner: &Runner| selector.space(case, runner.schedule(context, call), segments);
        // There is only one waiter, so that the tuner's exchanges share the call's deadline.
        let mut resources = CallResources { transport, compute, waiter: context.waiter() };
        // Device calls are not tuned, since the tuner exchanges its timings in host memory. One rank has nothing to
        // choose.
        if !call.place().is_host() || context.size() == 1 {
            let choice = tuner.usual(case, || space(runner));
            // SAFETY: the caller promises a validated collective, and the usual choice is the same on all ranks.
            return unsafe { runner.run(&mut resources, call, choice) };
        }
        let max_over_ranks = |(runner, resources): &mut (&mut Runner, CallResources<'_, T, C>), times: &mut [u64]| {
            let method = Algorithm::RecursiveDoubling as u8;
            let choice = Choice { method, segment: T::SEGMENT.ilog2() as u8, ..Choice::default() };
            // SAFETY: a call on a whole slice of host memory needs no validating.
            unsafe { runner.run(resources, &Call::all_reduce(Io::in_place(times), ReduceOp::Max), choice) }
        };
        // SAFETY: the caller promises a validated collective, and the tuner gives all ranks the same choice.
        let run_call = |(runner, resources): &mut (&mut Runner, CallResources<'_, T, C>), choice| unsafe {
            runner.run(resources, call, choice)
        };
        tuner.run((case, block), |parts| space(parts.0), &mut (runner, resources), max_over_ranks, run_call)
    }
}

/// What a call uses to communicate, to compute and to wait.
struct CallResources<'a, T, C> {
    transport: &'a mut T,
    compute: &'a mut C,
    waiter: Waiter<'a>,
}

#[inline]
fn schedule<'a>(
    context: &Context,
    call: &Call<'_, '_>,
    algorithm: Algorithm,
    radix: usize,
    hosts: Option<&'a Hosts>,
) -> Schedule<'a> {
    let (operation, root, in_place) = (call.operation, call.root.unwrap_or(0), call.in_place);
    Schedule { operation, algorithm, rank: context.rank(), ranks: context.size(), root, in_place, radix, hosts }
}

impl Runner {
    #[inline]
    fn schedule(&self, context: &Context, call: &Call<'_, '_>) -> Schedule<'_> {
        schedule(context, call, Algorithm::Auto, self.radix, self.hosts.as_ref())
    }

    /// # Safety
    /// As for [`Executor::run`]. All ranks must give the same choice.
    unsafe fn run(
        &mut self,
        CallResources { transport, compute, waiter }: &mut CallResources<'_, impl Transport, impl Compute>,
        call: &Call<'_, '_>,
        choice: Choice,
    ) -> Result<()> {
        let context = waiter.context();
        let (rank, ranks) = (context.rank(), context.size());
        let (mut input, mut output) = self.offsets.cut(call, ranks);
        let schedule =
            schedule(context, call, Algorithm::VARIANTS[usize::from(choice.method)], self.radix, self.hosts.as_ref());
        if let Some(blocks) = schedule.block_count() {
            (input, output) = (input.cut_evenly(blocks), output.cut_evenly(blocks));
        }
        let longest = input.longest().max(output.longest());
        let len = longest
            .next_multiple_of(CACHE_LINE)
            .clamp(CACHE_LINE, schedule.segment_limit(CACHE_LINE.max(1 << choice.segment)));
        let scratch = compute.scratch();

        let (signature, dtype) = (context.signature(), call.input.dtype);
        let count = call.operation.flow().terms(rank, ranks);
        let kind = (dtype, call.op.unwrap_or(ReduceOp::Sum));
        let stores = |to: Block| Stores::new(choice.streams_result && matches!(to, Block::Output(_)));

        // An empty block is still sent, once, so that its header is compared.
        let (segments, period) = (longest.div_ceil(len).max(1), schedule.period());
        let segment = |number: usize| {
            let half = if period.is_some() { number % 2 * schedule.scratch_slots() * len } else { 0 };
            SegmentBuffers { input, output, scratch: scratch.wrapping_add(half), offset: number * len, len }
        };
        // These are the oldest segment that is under way, and the round that it has reached.
        let (mut oldest, mut round) = (0, 0);
        while oldest < segments {
            self.steps.clear();
            if !schedule.round(round, &mut self.steps) {
                (oldest, round) = (oldest + 1, period.map_or(0, |period| round - period));
                continue;
            }
            let split = self.steps.len();
            if let Some(next_round) =
                period.and_then(|period| round.checked_sub(period)).filter(|_| oldest + 1 < segments)
            {
                schedule.round(next_round, &mut self.steps);
            }
            round += 1;
            let both = [segment(oldest), segment(oldest + 1)];
            let steps = self.steps.iter().enumerate().map(|(index, &step)| (&both[usize::from(index >= split)], step));

            self.sends.clear();
            self.recvs.clear();
            for (segment, step) in steps.clone() {
                let (pieces, peer, block) = match step {
                    Step::Send { to, block } => (&mut self.sends, to, block),
                    Step::Recv { from, block } => (&mut self.recvs, from, block),
                    _ => continue,
                };
                let (span, whole) = segment.locate(block);
                if segment.offset == 0 || span.len > 0 {
                    // A transport needs each peer's pieces next to each other, even when they are of two segments.
                    let last_of_peer = period.and_then(|_| pieces.iter().rposition(|piece| piece.peer == peer));
                    let header = Header::new(signature, whole >> dtype.size().trailing_zeros());
                    pieces.insert(last_of_peer.map_or(pieces.len(), |index| index + 1), Piece { peer, header, span });
                }
            }
            if !(self.sends.is_empty() && self.recvs.is_empty()) {
                compute.synchronize()?;
                waiter.progress = CallProgress::Segments { done: oldest, of: segments };
                // SAFETY: every span is inside a validated buffer or a scratch slot, and no schedule receives into a
                // block that the same round uses otherwise, which its symbolic test proves. Segments share no memory.
                unsafe { transport.exchange(waiter, &self.sends, &self.recvs) }?;
            }
            for (segment, step) in steps {
                let source = |block| segment.span(block).ptr.cast_const();
                // SAFETY: every span is inside a validated buffer or a scratch slot. The blocks of one step are equally
                // long, and the same or disjoint.
                unsafe {
                    match step {
                        Step::Send { .. } | Step::Recv { .. } => {}
                        Step::Copy { to, from } => compute.copy(segment.span(to), source(from), stores(to))?,
                        Step::Reduce { to, left, right, last } => {
                            let (terms, divisor) =
                                (Terms::pair(source(left), source(right)), if last { count } else { 1 });
                            compute.fold(segment.span(to), terms, kind, divisor, stores(to))?;
                        }
                        Step::FoldRanks { to, index } => {
                            let own = source(Block::Input(index));
                            let terms = Terms { own, own_position: rank, others: scratch, stride: len, count };
                            compute.fold(segment.span(to), terms, kind, count, stores(to))?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
