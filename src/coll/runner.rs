//! Runs a schedule over a transport, with a window of segments under way. It owns segmenting and the use of scratch
//! memory, so neither algorithms nor transports do.
//!
//! The window has *slots*, and slot `i` of `n` works on segments `i`, `i + n`, `i + 2n` and so on. The slots take turns.
//! In its turn a slot waits for its round, makes that round's local steps, and starts its next round. The rounds of the
//! other slots travel meanwhile. The turns do not depend on timing, so two ranks list their messages in the same order.

use std::ops::Range;

use strum::VariantArray;

use super::compute::Compute;
use super::plan::{Packing, Plan, SegmentBuffers, Slot};
use super::transport::{Round, Transport, Window};
use crate::bootstrap::config::Algorithm;
use crate::coll::schedule::{Hosts, LinkModel, Schedule};
use crate::comm::blocks::OffsetTables;
use crate::comm::call::Call;
use crate::comm::tuning::Choice;
use crate::group::context::{CallProgress, Context, Waiter};
use crate::platform::kernels::Codec;
use crate::types::dtype::ReduceOp;
use crate::types::error::Result;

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
    /// The hosts, if the transport is faster inside one.
    pub hosts: Option<Hosts>,
    /// The hosts for compressed calls, which have two levels on any transport. The first such call lists them.
    compression_hosts: Option<Hosts>,
    /// The links that the window is sized for. They have to be the same on all ranks.
    pub links: LinkModel,
    radix: usize,
    slots: Vec<Slot>,
    /// The messages of each slot's current round.
    rounds: Vec<Round>,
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
    Schedule {
        operation,
        algorithm,
        rank: context.rank(),
        ranks: context.size(),
        root,
        in_place,
        radix,
        hosts,
        compression: None,
    }
}

impl Runner {
    pub fn new(ranks: usize, radix: usize, links: LinkModel) -> Self {
        let slots = vec![Slot { steps: [Vec::with_capacity(3 * ranks), Vec::new(), Vec::new()], ..Slot::default() }];
        let rounds = vec![Round { sends: Vec::with_capacity(ranks), recvs: Vec::with_capacity(ranks) }];
        Self { offsets: OffsetTables::new(ranks), hosts: None, compression_hosts: None, links, radix, slots, rounds }
    }

    /// The schedule for a call, with its algorithm yet to be chosen.
    #[inline]
    pub fn schedule(&self, context: &Context, call: &Call<'_, '_>) -> Schedule<'_> {
        schedule(context, call, Algorithm::Auto, self.radix, self.hosts.as_ref())
    }

    /// # Safety
    /// `call` must be a validated collective, in the kind of memory that `compute` and `transport` work on. All ranks
    /// must give the same choice and codec. A codec needs host memory and several hosts, and has to be the call's. After
    /// an error, the transport may hold the buffers until it is abandoned.
    pub unsafe fn run(
        &mut self,
        CallResources { transport, compute, waiter }: &mut CallResources<'_, impl Transport, impl Compute>,
        call: &Call<'_, '_>,
        choice: Choice,
        codec: Option<Codec>,
    ) -> Result<Received> {
        let context = waiter.context();
        let (mut input, mut output) = self.offsets.cut(call, context.size());
        let mut schedule =
            schedule(context, call, Algorithm::VARIANTS[usize::from(choice.method)], self.radix, self.hosts.as_ref());
        let hosts = &context.control().hosts;
        if let Some(codec) = codec {
            schedule.hosts = Some(self.compression_hosts.get_or_insert_with(|| Hosts::of_any_shape(hosts)));
            schedule.compression = Some(codec.tile);
        }
        if let Some(blocks) = schedule.block_count() {
            (input, output) = (input.cut_evenly(blocks), output.cut_evenly(blocks));
        }
        let (longest, scratch) = (input.longest().max(output.longest()), compute.scratch());
        let limit = schedule.segment_limit(1 << choice.segment);
        let len = longest.max(1).next_multiple_of(schedule.granule()).min(limit);
        let segments = longest.div_ceil(len).max(1);
        // In an irregular operation the ranks have different numbers of segments. A rank with fewer segments than slots
        // takes the same turns as if it had the whole window.
        let window = if segments == 1 { 1 } else { schedule.window(limit, self.links, scratch.len).min(segments) };
        let packing = codec.map(|codec| Packing {
            codec,
            start: schedule.scratch_slots() * len,
            stride: codec.tile.packed_len(len),
            residual: call.residual.map(|residual| input.at(residual.ptr)),
        });
        let (input, output, packing) = (&input, &output, packing.as_ref());
        let plan = Plan {
            schedule,
            period: schedule.period(),
            overlap: schedule.overlap(),
            first: SegmentBuffers { input, output, packing, scratch: scratch.ptr, offset: 0, len },
            segments,
            window,
            scratch_stride: if segments == 1 { 0 } else { schedule.scratch_bytes(len) },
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
