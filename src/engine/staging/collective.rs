//! A collective as a series of smaller ones on the host, each over the same stretch of every block. While one runs,
//! the next one's input and the last one's output are being copied.

use super::{DeviceCall, PINNED_BYTES, Side};
use crate::blocks::{Blocks, OffsetTables};
use crate::buffer::{Place, Region};
use crate::call::Call;
use crate::engine::host::HostBackend;
use crate::engine::lengths::Lengths;
use crate::error::Result;
use crate::layout::Layout;
use crate::operation::Operation;

const HALF: usize = PINNED_BYTES / 2;
/// Short enough that a call of a few megabytes is already a pipeline.
const LONGEST_STRETCH: usize = 1 << 20;

pub(super) struct Passes {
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

    /// # Safety
    /// `call` must be a validated collective in the device's memory, and no copy may be using the pinned memory.
    pub unsafe fn run(
        &mut self,
        backend: &mut impl HostBackend,
        on: &DeviceCall<'_>,
        (from_device, to_device): (&Side, &Side),
        call: &Call<'_, '_>,
    ) -> Result<()> {
        let (group, ranks, dtype) = (on.group, on.group.size(), call.input.dtype);
        let (input, output) = self.offsets.cut(call, ranks);
        let mut longest = input.longest().max(output.longest());
        if call.operation.is_irregular() {
            // SAFETY: a valid all-to-all on host memory.
            longest =
                self.lengths.agree(group, call, (input, output), |call| unsafe { backend.collective(group, &call) })?;
        }
        let is_whole = matches!(call.operation, Operation::Broadcast | Operation::AllReduce | Operation::Reduce);
        let stretch = (HALF / if is_whole { 1 } else { ranks } / 64 * 64).min(LONGEST_STRETCH);
        let passes = longest.div_ceil(stretch).max(1);
        let broadcast_root = (call.operation == Operation::Broadcast).then(|| call.root == Some(group.rank()));

        // The stretches of a pass, each with where it lies when they are packed in a half of the pinned memory.
        let packed = |blocks: Blocks<'_>, side: &Side, pass: usize| {
            let start = side.memory.ptr().wrapping_add(pass % 2 * HALF);
            (start, blocks.count(ranks))
        };
        let each = |blocks: Blocks<'_>, side: &Side, pass: usize, visit: &mut dyn FnMut(_, *mut u8) -> Result<()>| {
            let (mut at, count) = packed(blocks, side, pass);
            (0..count).try_for_each(|index| {
                let span = blocks.get(index).window(pass * stretch, stretch);
                let next = at.wrapping_add(span.len);
                visit(span, std::mem::replace(&mut at, next))
            })
        };
        let download = |pass: usize| {
            if pass < passes && broadcast_root != Some(false) {
                // SAFETY: the stretches fit a half, which the pass before last is done with.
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
                counts.extend(
                    (0..count).map(|index| blocks.get(index).window(pass * stretch, stretch).len / dtype.size()),
                );
                Region::new(ptr, counts.iter().sum(), dtype, Place::host())
            };
            let (from, to) = (on_host(input, from_device, input_counts), on_host(output, to_device, output_counts));
            let regions = broadcast_root.map_or((from, to), |is_root| if is_root { (from, from) } else { (to, to) });
            let layouts = (
                call.input_layout.map(|_| Layout::counts(input_counts)),
                call.output_layout.map(|_| Layout::counts(output_counts)),
            );
            // SAFETY: the same stretch of every block makes a valid call of the same kind. The upload reads what it wrote.
            unsafe {
                backend.collective(group, &call.with_buffers(regions, layouts))?;
                if broadcast_root != Some(true) {
                    each(output, to_device, pass, &mut |span, at| on.current.upload(span, at, on.stream))?;
                }
            }
        }
        Ok(())
    }
}
