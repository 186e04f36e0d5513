//! Runs a schedule over a transport. It owns segmenting and the use of scratch memory, so neither algorithms nor
//! transports do.

use super::compute::{Compute, SCRATCH_BYTES};
use super::select::Selector;
use super::{Header, Piece, Transport};
use crate::blocks::{Blocks, OffsetTables, Span};
use crate::call::Call;
use crate::config::Config;
use crate::dtype::ReduceOp;
use crate::error::Result;
use crate::group::Group;
use crate::kernels::{Stores, Terms};
use crate::schedule::{Block, Schedule, Step};

const LINE: usize = 64;

pub(crate) struct Executor {
    selector: Selector,
    offsets: OffsetTables,
    steps: Vec<Step>,
    sends: Vec<Piece>,
    recvs: Vec<Piece>,
}

/// One pass of a schedule, over the same stretch of every block.
struct Segment<'a> {
    input: Blocks<'a>,
    output: Blocks<'a>,
    scratch: *mut u8,
    offset: usize,
    len: usize,
}

impl Segment<'_> {
    /// The segment of a block, and the bytes in all of it.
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
    pub fn new(config: &Config, ranks: usize) -> Self {
        Self {
            selector: Selector::new(config),
            offsets: OffsetTables::new(ranks),
            steps: Vec::with_capacity(3 * ranks),
            sends: Vec::with_capacity(ranks),
            recvs: Vec::with_capacity(ranks),
        }
    }

    /// # Safety
    /// `call` must be a validated collective, in the kind of memory that `compute` and `transport` work on.
    pub unsafe fn run<T: Transport>(
        &mut self,
        transport: &mut T,
        compute: &mut impl Compute,
        group: &Group,
        call: &Call<'_, '_>,
    ) -> Result<()> {
        let (rank, ranks) = (group.rank(), group.size());
        let (mut input, mut output) = self.offsets.cut(call, ranks);
        let algorithm = self.selector.pick(call, input.longest().max(output.longest()), ranks);
        let (operation, root, in_place) = (call.operation, call.root.unwrap_or(0), call.in_place);
        let schedule = Schedule { operation, algorithm, rank, ranks, root, in_place };
        if schedule.cuts_buffers() {
            (input, output) = (input.cut_evenly(ranks), output.cut_evenly(ranks));
        }
        let longest = input.longest().max(output.longest());
        let limit = T::SEGMENT.min(SCRATCH_BYTES / schedule.scratch_slots() / LINE * LINE);
        let len = longest.next_multiple_of(LINE).clamp(LINE, limit);
        let scratch = compute.scratch();

        let (signature, dtype) = (group.signature(), call.input.dtype);
        let kind = (dtype, call.op.unwrap_or(ReduceOp::Sum));
        let result_stores = Stores::for_result(output.bytes());
        // A result that is about to be sent on has to stay in the cache.
        let is_sent_on = operation == crate::signature::Operation::AllReduce && ranks > 2;
        let stores =
            |to: Block| if matches!(to, Block::Output(_)) && !is_sent_on { result_stores } else { Stores::Cached };
        let mut waiter = group.waiter();

        // An empty block is still sent, once, so that its header is compared.
        for offset in (0..longest.max(1)).step_by(len) {
            let segment = Segment { input, output, scratch, offset, len };
            let piece = |peer: usize, block: Block| {
                let (span, whole) = segment.locate(block);
                let header = Header::new(signature, whole >> dtype.size().trailing_zeros());
                (offset == 0 || span.len > 0).then_some(Piece { peer, header, span })
            };
            for round in 0.. {
                self.steps.clear();
                if !schedule.round(round, &mut self.steps) {
                    break;
                }
                self.sends.clear();
                self.recvs.clear();
                for &step in &self.steps {
                    match step {
                        Step::Send { to, block } => self.sends.extend(piece(to, block)),
                        Step::Recv { from, block } => self.recvs.extend(piece(from, block)),
                        _ => {}
                    }
                }
                if !(self.sends.is_empty() && self.recvs.is_empty()) {
                    compute.settle(&mut waiter)?;
                    // SAFETY: every span is inside a validated buffer or a scratch slot, and no schedule receives
                    // into a block that the same round uses otherwise, which its symbolic test proves.
                    unsafe { transport.exchange(&mut waiter, &self.sends, &self.recvs) }?;
                }
                for &step in &self.steps {
                    let source = |block| segment.span(block).ptr.cast_const();
                    // SAFETY: as above; and the blocks of one step are equally long, and the same or disjoint.
                    unsafe {
                        match step {
                            Step::Send { .. } | Step::Recv { .. } => {}
                            Step::Copy { to, from } => compute.copy(segment.span(to), source(from), stores(to))?,
                            Step::Reduce { to, left, right, last } => {
                                let (terms, divisor) =
                                    (Terms::pair(source(left), source(right)), if last { ranks } else { 1 });
                                compute.fold(segment.span(to), terms, kind, divisor, stores(to))?;
                            }
                            Step::FoldRanks { to, index } => {
                                let own = source(Block::Input(index));
                                let terms =
                                    Terms { own, own_position: rank, others: scratch, stride: len, count: ranks };
                                compute.fold(segment.span(to), terms, kind, ranks, stores(to))?;
                            }
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
