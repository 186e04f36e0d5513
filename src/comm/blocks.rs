//! Where each rank's block lies in the buffers of a validated call.

use crate::comm::call::Call;
use crate::types::buffer::Region;
use crate::types::layout::Layout;

/// A range of bytes in one of a call's buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub ptr: *mut u8,
    pub len: usize,
}

// SAFETY: a span is used only while its memory is lent to a call or a posted transfer. After that it may stay in a
// list, but its address is not used.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Self = Self { ptr: std::ptr::null_mut(), len: 0 };

    /// Returns the bytes `offset..offset + limit` of this span, cut short at its end.
    #[inline]
    pub fn window(self, offset: usize, limit: usize) -> Self {
        let offset = offset.min(self.len);
        Self { ptr: self.ptr.wrapping_add(offset), len: (self.len - offset).min(limit) }
    }

    /// Returns the bytes as a raw slice. It is never null, so that it can become a reference even when empty.
    #[inline]
    pub fn raw_bytes(self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(if self.len == 0 { std::ptr::dangling_mut() } else { self.ptr }, self.len)
    }
}

impl From<Region> for Span {
    #[inline]
    fn from(region: Region) -> Self {
        Self { ptr: region.ptr, len: region.bytes() }
    }
}

/// How a buffer is divided into blocks.
#[derive(Clone, Copy)]
enum Partition<'a> {
    /// Every index gives the whole buffer.
    Whole,
    /// Each block has `count` elements, and the first `longer` blocks have one more.
    Even { count: usize, longer: usize },
    /// A layout gives each block's count and offset, in elements.
    Listed { counts: &'a [usize], offsets: &'a [usize] },
}

/// A buffer, cut into one block for each rank.
#[derive(Clone, Copy)]
pub(crate) struct Blocks<'a> {
    base: *mut u8,
    len: usize,
    element: usize,
    partition: Partition<'a>,
}

impl<'a> Blocks<'a> {
    #[inline]
    fn new(
        region: Region,
        per_rank: bool,
        layout: Option<Layout<'a>>,
        ranks: usize,
        table: &'a mut Vec<usize>,
    ) -> Self {
        let whole =
            Self { base: region.ptr, len: region.len, element: region.dtype.size(), partition: Partition::Whole };
        let Some(layout) = layout else { return if per_rank { whole.cut_evenly(ranks) } else { whole } };
        table.clear();
        table.extend(layout.blocks().map(|block| if block.is_empty() { 0 } else { block.start }));
        Self { partition: Partition::Listed { counts: layout.counts, offsets: table }, ..whole }
    }

    /// Divides the whole buffer into `ranks` blocks whose lengths differ by at most one element.
    #[inline]
    pub fn cut_evenly(self, ranks: usize) -> Self {
        Self { partition: Partition::Even { count: self.len / ranks, longer: self.len % ranks }, ..self }
    }

    /// The same blocks, in another buffer of the same length.
    pub fn at(self, base: *mut u8) -> Self {
        Self { base, ..self }
    }

    #[inline]
    pub fn get(&self, index: usize) -> Span {
        let (start, count) = match self.partition {
            Partition::Whole => (0, self.len),
            Partition::Even { count, longer } => {
                (index * count + index.min(longer), count + usize::from(index < longer))
            }
            Partition::Listed { counts, offsets } => (offsets[index], counts[index]),
        };
        Span { ptr: self.base.wrapping_add(start * self.element), len: count * self.element }
    }

    /// How many different blocks there are: one if the buffer is not divided, and otherwise one for each rank.
    pub fn count(&self, ranks: usize) -> usize {
        if matches!(self.partition, Partition::Whole) { 1 } else { ranks }
    }

    /// Bytes in the longest block.
    #[inline]
    pub fn longest(&self) -> usize {
        match self.partition {
            Partition::Listed { counts, .. } => counts.iter().max().map_or(0, |count| count * self.element),
            _ => self.get(0).len,
        }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.len * self.element
    }
}

/// Room for the offsets of two layouts, kept between calls so that none allocates.
pub(crate) struct OffsetTables([Vec<usize>; 2]);

impl OffsetTables {
    pub fn new(ranks: usize) -> Self {
        Self([Vec::with_capacity(ranks), Vec::with_capacity(ranks)])
    }

    /// Divides the input and the output of a validated collective into blocks.
    #[inline]
    pub fn cut<'a, 'c: 'a>(&'a mut self, call: &Call<'c, '_>, ranks: usize) -> (Blocks<'a>, Blocks<'a>) {
        let [first, second] = &mut self.0;
        let (scatters, gathers) = call.operation.shape().has_blocks();
        (
            Blocks::new(call.input, scatters, call.input_layout, ranks, first),
            Blocks::new(call.output, gathers, call.output_layout, ranks, second),
        )
    }
}
