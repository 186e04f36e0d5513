//! A collective as a series of smaller ones on the host, each over the same chunk of every block. While one runs,
//! the next one's input and the last one's output are being copied.

use super::{DeviceCall, PINNED_BYTES, Pinned, Side};
use crate::comm::blocks::{Blocks, OffsetTables};
use crate::comm::call::Call;
use crate::comm::lengths::Lengths;
use crate::types::buffer::{Place, Region};
use crate::types::error::Result;
use crate::types::layout::Layout;
use crate::types::operation::{Flow, Shape};

const HALF: usize = PINNED_BYTES / 2;
/// Short enough that a call of a few megabytes is already a pipeline.
const LONGEST_CHUNK: usize = 1 << 20;

pub(crate) struct Passes {
    offsets: OffsetTables,
    lengths: Lengths,
    counts: [Vec<usize>; 2],
}

impl Passes {
    pub fn new(ranks: usize) -> Self {
        Self {
            offsets: OffsetTables::new(ranks),
            lengths: Lengths::new(ranks),
            counts: [0; 2].map(|_| Vec::with_capacity(ranks)),
        }
    }

    /// `run_on_host` is given only valid collectives on host memory.
    ///
    /// # Safety
    /// `call` must be a validated collective in the device's memory, and no copy may be using the pinned memory.
    pub unsafe fn run(
        &mut self,
        on: &DeviceCall<'_>,
        Pinned { from_device, to_device }: &Pinned,
        call: &Call<'_, '_>,
        mut run_on_host: impl FnMut(Call<'_, '_>) -> Result<()>,
    ) -> Result<()> {
        let (context, ranks, dtype) = (on.context, on.context.size(), call.input.dtype);
        let (input, output) = self.offsets.cut(call, ranks);
        let mut longest = input.longest().max(output.longest());
        if call.operation.is_irregular() {
            longest = self.lengths.agree(context, call, (input, output), &mut run_on_host)?;
        }
        let is_whole = call.operation.shape() == Shape::Whole;
        let chunk = (HALF / if is_whole { 1 } else { ranks } / 64 * 64).min(LONGEST_CHUNK);
        let passes = longest.div_ceil(chunk).max(1);
        let broadcast_root =
            (is_whole && call.operation.flow() == Flow::FromRoot).then(|| call.root == Some(context.rank()));

        // The chunks of a pass, each with where it lies when they are packed in a half of the pinned memory.
        let packed = |blocks: Blocks<'_>, side: &Side, pass: usize| {
            let start = side.memory.ptr().wrapping_add(pass % 2 * HALF);
            (start, blocks.count(ranks))
        };
        let each = |blocks: Blocks<'_>, side: &Side, pass: usize, visit: &mut dyn FnMut(_, *mut u8) -> Result<()>| {
            let (mut at, count) = packed(blocks, side, pass);
            (0..count).try_for_each(|index| {
                let span = blocks.get(index).window(pass * chunk, chunk);
                let next = at.wrapping_add(span.len);
                visit(span, std::mem::replace(&mut at, next))
            })
        };
        let download = |pass: usize| {
            if pass < passes && broadcast_root != Some(false) {
                // SAFETY: the chunks fit a half, which the pass before last is done with.
                each(input, from_device, pass, &mut |span, at| unsafe { on.current.download(at, span, on.stream) })?;
            }
            on.record(&from_device.events[pass % 2])
        };

        download(0)?;
        for pass in 0..passes {
            download(pass + 1)?;
            // This event also follows the upload of the pass before last, whose half is about to be written.
            on.wait(&from_device.events[pass % 2])?;
            let [input_counts, output_counts] = &mut self.counts;
            let on_host = |blocks: Blocks<'_>, side: &Side, counts: &mut Vec<usize>| {
                let (ptr, count) = packed(blocks, side, pass);
                counts.clear();
                counts.extend((0..count).map(|index| blocks.get(index).window(pass * chunk, chunk).len / dtype.size()));
                Region::new(ptr, counts.iter().sum(), dtype, Place::host())
            };
            let (from, to) = (on_host(input, from_device, input_counts), on_host(output, to_device, output_counts));
            let regions = broadcast_root.map_or((from, to), |is_root| if is_root { (from, from) } else { (to, to) });
            let layouts = (
                call.input_layout.map(|_| Layout::counts(input_counts)),
                call.output_layout.map(|_| Layout::counts(output_counts)),
            );
            run_on_host(call.with_buffers(regions, layouts))?;
            if broadcast_root != Some(true) {
                // SAFETY: the upload reads what the call on the host has just written.
                each(output, to_device, pass, &mut |span, at| unsafe { on.current.upload(span, at, on.stream) })?;
            }
        }
        Ok(())
    }
}
