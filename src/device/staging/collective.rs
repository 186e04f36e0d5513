//! Stages a collective as a pipeline of smaller ones on the host, each over the same chunk of every block. While one of
//! them runs, the next one's input and the previous one's output are being copied.

use super::lengths::LengthExchange;
use super::{DeviceCall, PINNED_BYTES, Pinned, PinnedBuffer};
use crate::comm::blocks::{Blocks, OffsetTables};
use crate::comm::call::Call;
use crate::types::buffer::{Place, Region};
use crate::types::error::Result;
use crate::types::layout::Layout;
use crate::types::operation::{Flow, Shape};

/// Each pinned buffer is used as two halves, which successive chunks take in turn.
const HALF: usize = PINNED_BYTES / 2;
/// The most bytes of one block in a chunk. It is short enough that a call of a few megabytes is already pipelined.
const LONGEST_CHUNK: usize = 1 << 20;

/// The tables that a staged collective needs, kept between calls so that none allocates.
pub(crate) struct Pipeline {
    offsets: OffsetTables,
    lengths: LengthExchange,
    counts: [Vec<usize>; 2],
}

impl Pipeline {
    pub fn new(ranks: usize) -> Self {
        Self {
            offsets: OffsetTables::new(ranks),
            lengths: LengthExchange::new(ranks),
            counts: [0; 2].map(|_| Vec::with_capacity(ranks)),
        }
    }

    /// Runs `call` chunk by chunk. `run_on_host` is given only valid collectives on host memory.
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
        let steps = longest.div_ceil(chunk).max(1);
        // A broadcast has one buffer, which the root only downloads and the other ranks only upload. This is `None` for
        // other collectives.
        let broadcast_root =
            (is_whole && call.operation.flow() == Flow::FromRoot).then(|| call.root == Some(context.rank()));

        // A step's chunks are packed back to back in one half of a pinned buffer. `packed` gives the start of that half
        // and the number of chunks, and `each` visits every chunk with its address there.
        let packed = |blocks: Blocks<'_>, pinned: &PinnedBuffer, step: usize| {
            let start = pinned.memory.ptr().wrapping_add(step % 2 * HALF);
            (start, blocks.count(ranks))
        };
        let each = |blocks: Blocks<'_>,
                    pinned: &PinnedBuffer,
                    step: usize,
                    visit: &mut dyn FnMut(_, *mut u8) -> Result<()>| {
            let (mut at, count) = packed(blocks, pinned, step);
            (0..count).try_for_each(|index| {
                let span = blocks.get(index).window(step * chunk, chunk);
                let next = at.wrapping_add(span.len);
                visit(span, std::mem::replace(&mut at, next))
            })
        };
        let download = |step: usize| {
            if step < steps && broadcast_root != Some(false) {
                // SAFETY: the chunks fit in a half, and the step before last is done with that half.
                each(input, from_device, step, &mut |span, at| unsafe { on.current.download(at, span, on.stream) })?;
            }
            on.record(&from_device.events[step % 2])
        };

        download(0)?;
        let mut staged_elements = 0;
        for step in 0..steps {
            download(step + 1)?;
            // This event also comes after the upload of the step before last, whose half is about to be written.
            on.wait(&from_device.events[step % 2])?;
            let [input_counts, output_counts] = &mut self.counts;
            let on_host = |blocks: Blocks<'_>, pinned: &PinnedBuffer, counts: &mut Vec<usize>| {
                let (ptr, count) = packed(blocks, pinned, step);
                counts.clear();
                counts.extend((0..count).map(|index| blocks.get(index).window(step * chunk, chunk).len / dtype.size()));
                Region::new(ptr, counts.iter().sum(), dtype, Place::host())
            };
            let (from, to) = (on_host(input, from_device, input_counts), on_host(output, to_device, output_counts));
            // A residual is in host memory already, and only the library reads it, so it is kept in the order of the chunks.
            let residual = call.residual.map(|residual| residual.part(staged_elements..staged_elements + from.len));
            staged_elements += from.len;
            let (from, to) = broadcast_root.map_or((from, to), |is_root| if is_root { (from, from) } else { (to, to) });
            let layouts = (
                call.input_layout.map(|_| Layout::counts(input_counts)),
                call.output_layout.map(|_| Layout::counts(output_counts)),
            );
            run_on_host(call.with_buffers((from, to, residual), layouts))?;
            if broadcast_root != Some(true) {
                // SAFETY: the upload reads what the call on the host has just written.
                each(output, to_device, step, &mut |span, at| unsafe { on.current.upload(span, at, on.stream) })?;
            }
        }
        Ok(())
    }
}
