//! Runs a schedule over a transport, with a window of segments under way. It owns segmenting and the use of scratch
//! memory, so neither algorithms nor transports do.
//!
//! The window has *slots*, and slot `i` of `n` works on segments `i`, `i + n`, `i + 2n` and so on. The slots take turns.
//! In its turn a slot waits for its round, makes that round's local steps, and starts its next round. The rounds of the
//! other slots travel meanwhile. The turns do not depend on timing, so two ranks list their messages in the same order.

use std::ops::Range;

use strum::VariantArray;

use super::compute::Compute;
use super::transport::{Header, Piece, Round, Transport, Window};
use crate::bootstrap::config::Algorithm;
use crate::coll::schedule::{Block, CACHE_LINE, Hosts, LinkModel, Schedule, Step};
use crate::comm::blocks::{Blocks, OffsetTables, Span};
use crate::comm::call::Call;
use crate::comm::tuning::Choice;
use crate::group::context::{CallProgress, Context, Waiter};
use crate::platform::kernels::{Stores, Terms};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::Result;
use crate::types::signature::Signature;

/// What a call uses to communicate, to compute and to wait.
pub(super) struct CallResources<'a, T, C> {
    pub transport: &'a mut T,
    pub compute: &'a mut C,
    pub waiter: Waiter<'a>,
}

/// What one call has received from other hosts.
#[derive(Clone, Copy, Default)]
pub(super) struct Received {
    pub bytes: usize,
    /// How many times the first slot has waited for another host. The call takes at least that many latencies.
    pub rounds: usize,
    /// How many ranks of this host have used its link as this one has.
    pub sharers: usize,
}

/// Runs calls with a given choice. It keeps its lists between calls, so that a call allocates nothing.
pub(super) struct Runner {
    pub offsets: OffsetTables,
    pub hosts: Option<Hosts>,
    /// The links that the window is sized for. They have to be the same on all ranks.
    pub links: LinkModel,
    radix: usize,
    slots: Vec<Slot>,
    /// The messages of each slot's current round.
    rounds: Vec<Round>,
}

/// How far one slot of the window has got.
#[derive(Default)]
struct Slot {
    /// The oldest of its segments that is under way, and the next round of that segment.
    segment: usize,
    next_round: usize,
    /// The steps of its current round. If segments overlap, those from `split` on belong to its next segment.
    steps: Vec<Step>,
    split: usize,
}

/// The memory for one pass of a schedule, which covers the bytes `offset..offset + len` of every block.
#[derive(Clone, Copy)]
struct SegmentBuffers<'a> {
    input: &'a Blocks<'a>,
    output: &'a Blocks<'a>,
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

/// What stays the same throughout one call.
struct Plan<'a> {
    schedule: Schedule<'a>,
    period: Option<usize>,
    /// The memory of the first segment.
    first: SegmentBuffers<'a>,
    segments: usize,
    /// The number of slots in use.
    window: usize,
    /// The bytes of scratch memory that one segment needs.
    scratch_stride: usize,
    signature: Signature,
    kind: (DType, ReduceOp),
    streams_result: bool,
}

impl Plan<'_> {
    #[inline]
    fn segment(&self, number: usize) -> SegmentBuffers<'_> {
        let under_way = self.window * if self.period.is_some() { 2 } else { 1 };
        let area = if number < under_way { number } else { number % under_way };
        let scratch = self.first.scratch.wrapping_add(area * self.scratch_stride);
        SegmentBuffers { scratch, offset: number * self.first.len, ..self.first }
    }

    /// The slot's current steps, as one run for each segment that it has under way.
    #[inline]
    fn runs<'s>(&'s self, slot: &'s Slot) -> impl Iterator<Item = (SegmentBuffers<'s>, &'s [Step])> {
        let (older, newer) = slot.steps.split_at(slot.split);
        let runs = [(slot.segment, older), (slot.segment + self.window, newer)];
        runs.into_iter().filter(|(_, steps)| !steps.is_empty()).map(|(number, steps)| (self.segment(number), steps))
    }

    /// Moves a slot on to its next round, and lists that round's messages. Returns false if the slot has finished.
    #[inline]
    fn begin_round(&self, slot: &mut Slot, round: &mut Round) -> bool {
        slot.steps.clear();
        round.clear();
        while !self.schedule.round(slot.next_round, &mut slot.steps) {
            slot.segment += self.window;
            slot.next_round = self.period.map_or(0, |period| slot.next_round - period);
            if slot.segment >= self.segments {
                return false;
            }
        }
        slot.split = slot.steps.len();
        if let Some(overlapping) = self.period.and_then(|period| slot.next_round.checked_sub(period))
            && slot.segment + self.window < self.segments
        {
            self.schedule.round(overlapping, &mut slot.steps);
        }
        slot.next_round += 1;
        for (segment, steps) in self.runs(slot) {
            for &step in steps {
                let (pieces, peer, block) = match step {
                    Step::Send { to, block } => (&mut round.sends, to, block),
                    Step::Recv { from, block } => (&mut round.recvs, from, block),
                    _ => continue,
                };
                let (span, whole) = segment.locate(block);
                // An empty block is still sent, once, so that its header is compared.
                if segment.offset == 0 || span.len > 0 {
                    // A transport needs each peer's pieces next to each other, even when they are of two segments.
                    let last_of_peer = self.period.and_then(|_| pieces.iter().rposition(|piece| piece.peer == peer));
                    let header = Header::new(self.signature, whole >> self.kind.0.size().trailing_zeros());
                    pieces.insert(last_of_peer.map_or(pieces.len(), |index| index + 1), Piece { peer, header, span });
                }
            }
        }
        true
    }

    /// Makes the copies and reductions of the slot's current round.
    ///
    /// # Safety
    /// The plan's buffers must be those of a validated call, and the round's messages must be done.
    #[inline]
    unsafe fn make_local_steps(&self, slot: &Slot, compute: &mut impl Compute) -> Result<()> {
        let Schedule { operation, rank, ranks, .. } = self.schedule;
        let (kind, count) = (self.kind, operation.flow().terms(rank, ranks));
        let stores = |to: Block| Stores::new(self.streams_result && matches!(to, Block::Output(_)));
        for (segment, steps) in self.runs(slot) {
            let source = |block| segment.span(block).ptr.cast_const();
            for &step in steps {
                // SAFETY: every span is inside a validated buffer or this segment's scratch memory, and segments share
                // no memory. The blocks of one step are equally long, and the same or disjoint.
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
                            let (own, others) = (source(Block::Input(index)), segment.scratch);
                            let terms = Terms { own, own_position: rank, others, stride: segment.len, count };
                            compute.fold(segment.span(to), terms, kind, count, stores(to))?;
                        }
                    }
                }
            }
        }
        Ok(())
    }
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
    pub fn new(ranks: usize, radix: usize, links: LinkModel) -> Self {
        let slots = vec![Slot { steps: Vec::with_capacity(3 * ranks), ..Slot::default() }];
        let rounds = vec![Round { sends: Vec::with_capacity(ranks), recvs: Vec::with_capacity(ranks) }];
        Self { offsets: OffsetTables::new(ranks), hosts: None, links, radix, slots, rounds }
    }

    /// The schedule for a call, with its algorithm yet to be chosen.
    #[inline]
    pub fn schedule(&self, context: &Context, call: &Call<'_, '_>) -> Schedule<'_> {
        schedule(context, call, Algorithm::Auto, self.radix, self.hosts.as_ref())
    }

    /// # Safety
    /// `call` must be a validated collective, in the kind of memory that `compute` and `transport` work on. All ranks
    /// must give the same choice. After an error, the transport may hold the buffers until it is abandoned.
    pub unsafe fn run(
        &mut self,
        CallResources { transport, compute, waiter }: &mut CallResources<'_, impl Transport, impl Compute>,
        call: &Call<'_, '_>,
        choice: Choice,
    ) -> Result<Received> {
        let context = waiter.context();
        let (mut input, mut output) = self.offsets.cut(call, context.size());
        let schedule =
            schedule(context, call, Algorithm::VARIANTS[usize::from(choice.method)], self.radix, self.hosts.as_ref());
        if let Some(blocks) = schedule.block_count() {
            (input, output) = (input.cut_evenly(blocks), output.cut_evenly(blocks));
        }
        let (longest, scratch) = (input.longest().max(output.longest()), compute.scratch());
        let limit = schedule.segment_limit(CACHE_LINE.max(1 << choice.segment));
        let len = longest.next_multiple_of(CACHE_LINE).clamp(CACHE_LINE, limit);
        let segments = longest.div_ceil(len).max(1);
        // In an irregular operation the ranks have different numbers of segments. A rank with fewer segments than slots
        // takes the same turns as if it had the whole window.
        let window = if segments == 1 { 1 } else { schedule.window(limit, self.links, scratch.len).min(segments) };
        let plan = Plan {
            schedule,
            period: schedule.period(),
            first: SegmentBuffers { input: &input, output: &output, scratch: scratch.ptr, offset: 0, len },
            segments,
            window,
            scratch_stride: if segments == 1 { 0 } else { schedule.scratch_slots() * len },
            signature: context.signature(),
            kind: (call.input.dtype, call.op.unwrap_or(ReduceOp::Sum)),
            streams_result: choice.streams_result,
        };
        if self.slots.len() < window {
            self.slots.resize_with(window, Slot::default);
            self.rounds.resize_with(window, Round::default);
        }
        let (slots, rounds) = (&mut self.slots[..window], &mut self.rounds[..window]);

        let mut unfinished = 0;
        for (number, (slot, round)) in slots.iter_mut().zip(&mut *rounds).enumerate() {
            (slot.segment, slot.next_round) = (number, 0);
            unfinished += usize::from(plan.begin_round(slot, round));
        }
        let hosts = &context.control().hosts;
        let (mut received, mut new, mut turn): (_, Range<usize>, _) = (Received::default(), 0..window, 0);
        while unfinished > 0 {
            if !(rounds[turn].is_empty() && rounds[new.clone()].iter().all(Round::is_empty)) {
                compute.synchronize()?;
                waiter.progress = CallProgress::Segments { done: slots[turn].segment.min(segments), of: segments };
                // SAFETY: every span is inside a validated buffer or a scratch slot, and no schedule receives into a
                // block that the same round uses otherwise, which its symbolic test proves. Segments share no memory,
                // and a slot's round is left as it is until the slot's turn has come.
                unsafe { transport.exchange(waiter, Window { rounds, new, oldest: turn }) }?;
            }
            let (slot, round) = (&mut slots[turn], &mut rounds[turn]);
            if slot.segment < segments {
                let remote = round.recvs.iter().filter(|piece| hosts[piece.peer] != hosts[schedule.rank]);
                let bytes: usize = remote.map(|piece| piece.span.len).sum();
                received.bytes += bytes;
                received.rounds += usize::from(turn == 0 && bytes > 0);
                // SAFETY: the caller promises a validated call, and the oldest round is done.
                unsafe { plan.make_local_steps(slot, *compute) }?;
                unfinished -= usize::from(!plan.begin_round(slot, round));
            }
            (new, turn) = (turn..turn + 1, if turn + 1 == window { 0 } else { turn + 1 });
        }
        Ok(Received { sharers: schedule.sharers(), ..received })
    }
}
