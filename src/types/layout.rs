/// How a buffer divides into one block for each rank, in elements.
///
/// Without offsets the blocks lie back to back and fill the buffer exactly.
///
/// ```
/// let layout = anyccl::Layout::counts(&[2, 3]).offsets(&[8, 0]);
/// assert!(layout.blocks().eq([8..10, 0..3]));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    pub(crate) counts: &'a [usize],
    pub(crate) offsets: Option<&'a [usize]>,
}

impl<'a> Layout<'a> {
    /// Block `r` has `counts[r]` elements.
    #[inline]
    pub fn counts(counts: &'a [usize]) -> Self {
        Self { counts, offsets: None }
    }

    /// Block `r` starts at element `offsets[r]`. Gaps are left untouched. Blocks that are written must not overlap.
    #[inline]
    #[must_use]
    pub fn offsets(self, offsets: &'a [usize]) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// The elements of each block, in rank order.
    pub fn blocks(&self) -> impl Iterator<Item = std::ops::Range<usize>> + Clone + use<'a> {
        let offsets = self.offsets;
        self.counts.iter().enumerate().scan(0, move |next: &mut usize, (rank, &count)| {
            let start = offsets.map_or(Some(*next), |offsets| offsets.get(rank).copied())?;
            *next = start.saturating_add(count);
            Some(start..*next)
        })
    }
}
