//! Turns the steps of a schedule into addresses, segment by segment, and makes the local ones.

use super::compute::Compute;
use super::transport::{Header, Piece, Round};
use crate::coll::schedule::{Block, MAX_OVERLAP, Schedule, Slots, Step};
use crate::comm::blocks::{Blocks, Span};
use crate::platform::kernels::{Codec, Stores, Strided, Sum, Target, Terms};
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::Result;
use crate::types::signature::Signature;

/// How far one slot of the window has got.
#[derive(Default)]
pub(super) struct Slot {
    /// The oldest of its segments that is under way, and the next round of that segment.
    pub segment: usize,
    pub next_round: usize,
    /// The steps of its current round. If segments overlap, there is a list for each, and the oldest comes first.
    pub steps: [Vec<Step>; MAX_OVERLAP],
}

/// What a compressed call needs besides its buffers.
pub(super) struct Packing<'a> {
    pub codec: Codec,
    /// Where the packed slots start in a segment's scratch memory, and how far apart they are.
    pub start: usize,
    pub stride: usize,
    /// The residual of error feedback, cut as the input is.
    pub residual: Option<Blocks<'a>>,
}

/// The memory for one pass of a schedule, which covers the bytes `offset..offset + len` of every block.
#[derive(Clone, Copy)]
pub(super) struct SegmentBuffers<'a> {
    pub input: &'a Blocks<'a>,
    pub output: &'a Blocks<'a>,
    pub packing: Option<&'a Packing<'a>>,
    pub scratch: *mut u8,
    pub offset: usize,
    pub len: usize,
}

impl SegmentBuffers<'_> {
    /// Returns this segment of a block, and the bytes in the whole block.
    #[inline]
    fn locate(&self, block: Block) -> (Span, usize) {
        let whole = match block {
            Block::Input(index) => self.input.get(index),
            Block::Output(index) => self.output.get(index),
            Block::Scratch { like, .. } if self.input.bytes() == 0 => self.output.get(like),
            Block::Scratch { like, .. } | Block::Packed { like, .. } => self.input.get(like),
        };
        let mut span = whole.window(self.offset, self.len);
        match (block, self.packing) {
            (Block::Scratch { slot, .. }, _) => span.ptr = self.scratch.wrapping_add(slot * self.len),
            (Block::Packed { slot, .. }, Some(&Packing { codec, start, stride, .. })) => {
                span =
                    Span { ptr: self.scratch.wrapping_add(start + slot * stride), len: codec.tile.packed_len(span.len) }
            }
            _ => {}
        }
        (span, whole.len)
    }

    #[inline]
    fn span(&self, block: Block) -> Span {
        self.locate(block).0
    }

    /// Makes a step that compresses or decompresses. `divisor` is as in [`Sum`].
    ///
    /// # Safety
    /// As for [`Plan::make_local_steps`].
    #[inline(never)]
    unsafe fn run_codec(&self, step: Step, divisor: Option<usize>) {
        let Some(&Packing { codec, start, stride, residual }) = self.packing else { return };
        let strided = |Slots { first, count }, start: usize, stride: usize| Strided {
            first: self.scratch.wrapping_add(start + first * stride),
            stride,
            count,
        };
        let sum = match step {
            Step::AddUp { to, index, plain, packed, last } => {
                let own = self.span(Block::Input(index));
                let residual = residual.map(|residual| residual.get(index).window(self.offset, self.len).ptr);
                let to = match to {
                    Block::Packed { .. } => Target::Packed { to: self.span(to).ptr, residual },
                    _ => Target::Plain(self.span(to).ptr),
                };
                let (plain, packed) = (strided(plain, 0, self.len), strided(packed, start, stride));
                Sum { to, own: Some(own.ptr), plain, packed, bytes: own.len, divisor, is_final: last }
            }
            Step::Decompress { to, from } => {
                Sum::decompressing(self.span(from).ptr, self.span(to).ptr, self.span(to).len)
            }
            _ => return,
        };
        // SAFETY: every span is inside a validated buffer or this segment's scratch memory, and is as long as its block.
        // A plain slot starts at a multiple of a tile from an aligned address, and so does a packed one.
        unsafe { codec.add_up(&sum) }
    }
}

/// What stays the same throughout one call.
pub(super) struct Plan<'a> {
    pub schedule: Schedule<'a>,
    pub period: Option<usize>,
    /// The most segments that one slot has under way.
    pub overlap: usize,
    /// The memory of the first segment.
    pub first: SegmentBuffers<'a>,
    pub segments: usize,
    /// The number of slots in use.
    pub window: usize,
    /// The bytes of scratch memory that one segment needs.
    pub scratch_stride: usize,
    pub signature: Signature,
    pub kind: (DType, ReduceOp),
    pub streams_result: bool,
}

impl Plan<'_> {
    #[inline]
    fn segment(&self, number: usize) -> SegmentBuffers<'_> {
        let under_way = self.window * self.overlap;
        let area = if number < under_way { number } else { number % under_way };
        let scratch = self.first.scratch.wrapping_add(area * self.scratch_stride);
        SegmentBuffers { scratch, offset: number * self.first.len, ..self.first }
    }

    /// The slot's current steps, as one run for each segment that it has under way.
    #[inline]
    fn runs<'s>(&'s self, slot: &'s Slot) -> impl Iterator<Item = (SegmentBuffers<'s>, &'s [Step])> {
        let runs = slot.steps[..self.overlap].iter().enumerate().filter(|(_, steps)| !steps.is_empty());
        runs.map(|(later, steps)| (self.segment(slot.segment + later * self.window), &steps[..]))
    }

    /// Moves a slot on to its next round, and lists that round's messages. Returns false if the slot has finished.
    #[inline]
    pub fn begin_round(&self, slot: &mut Slot, round: &mut Round) -> bool {
        slot.steps.iter_mut().for_each(Vec::clear);
        round.clear();
        while !self.schedule.round(slot.next_round, &mut slot.steps[0]) {
            slot.segment += self.window;
            slot.next_round = self.period.map_or(0, |period| slot.next_round - period);
            if slot.segment >= self.segments {
                return false;
            }
        }
        for later in 1..self.overlap {
            if let Some(round) = self.period.and_then(|period| slot.next_round.checked_sub(later * period))
                && slot.segment + later * self.window < self.segments
            {
                self.schedule.round(round, &mut slot.steps[later]);
            }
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
                    // A transport needs each peer's pieces next to each other, even when they are of several segments.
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
    pub unsafe fn make_local_steps(&self, slot: &Slot, compute: &mut impl Compute) -> Result<()> {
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
                        Step::AddUp { .. } | Step::Decompress { .. } => {
                            // A gathered block is the average of one rank, so that its residual cannot make it overflow.
                            let divisor =
                                if operation.reduces() { (kind.1 == ReduceOp::Avg).then_some(count) } else { Some(1) };
                            segment.run_codec(step, divisor)
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
