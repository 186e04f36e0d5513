//! One descriptor for every operation, so that there is one place to validate and one method for a backend to write.

use std::marker::PhantomData;
use std::time::Duration;

use crate::types::buffer::{Buf, BufMut, Io, Place, Region};
use crate::types::compression::Compression;
use crate::types::dtype::ReduceOp;
use crate::types::layout::Layout;
use crate::types::operation::Operation;
use crate::types::signature::checksum;
use crate::types::transfer::Transfer;

/// An operation with its arguments, for [`Communicator::run`](crate::Communicator::run).
///
/// Each constructor takes the arguments of the `Communicator` method of the same name. Build a call yourself to give
/// it a timeout of its own:
///
/// ```
/// # use anyccl::{Call, Config};
/// # use std::time::Duration;
/// # let mut comm = anyccl::connect(&Config::default())?;
/// comm.run(Call::barrier().timeout(Duration::from_secs(5)))?;
/// # Ok::<(), anyccl::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Call<'a, 'b> {
    pub(crate) operation: Operation,
    pub(crate) input: Region,
    pub(crate) output: Region,
    pub(crate) in_place: bool,
    pub(crate) op: Option<ReduceOp>,
    pub(crate) root: Option<usize>,
    pub(crate) input_layout: Option<Layout<'a>>,
    pub(crate) output_layout: Option<Layout<'a>>,
    /// The checksum of the lengths given to [`coalesced`](Self::coalesced), or 0.
    pub(crate) coalesced_checksum: u32,
    /// The factor given to [`premultiplied`](Self::premultiplied).
    pub(crate) factor: Option<Region>,
    pub(crate) compression: Option<Compression>,
    /// The buffer given to [`error_feedback`](Self::error_feedback).
    pub(crate) residual: Option<Region>,
    pub(crate) transfers: &'b mut [Transfer<'a>],
    pub(crate) timeout: Option<Duration>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a, 'b> Call<'a, 'b> {
    /// Makes a call with no buffers and no arguments.
    #[inline]
    pub(crate) fn bare(operation: Operation) -> Self {
        Self {
            operation,
            input: Region::NONE,
            output: Region::NONE,
            in_place: false,
            op: None,
            root: None,
            input_layout: None,
            output_layout: None,
            coalesced_checksum: 0,
            factor: None,
            compression: None,
            residual: None,
            transfers: &mut [],
            timeout: None,
            borrow: PhantomData,
        }
    }

    #[inline]
    fn on(operation: Operation, io: Io<'a>) -> Self {
        Self { input: io.input, output: io.output, in_place: io.in_place, ..Self::bare(operation) }
    }

    /// See [`Communicator::batch`](crate::Communicator::batch).
    #[inline]
    pub fn batch(transfers: &'b mut [Transfer<'a>]) -> Self {
        Self { transfers, ..Self::bare(Operation::Batch) }
    }

    /// See [`Communicator::barrier`](crate::Communicator::barrier).
    #[inline]
    pub fn barrier() -> Self {
        Self::bare(Operation::Barrier)
    }

    /// See [`Communicator::synchronize`](crate::Communicator::synchronize).
    #[inline]
    pub fn synchronize() -> Self {
        Self::bare(Operation::Synchronize)
    }

    /// See [`Communicator::broadcast`](crate::Communicator::broadcast).
    #[inline]
    pub fn broadcast(buf: BufMut<'a>, root: usize) -> Self {
        Self { root: Some(root), ..Self::on(Operation::Broadcast, buf.into()) }
    }

    /// See [`Communicator::all_reduce`](crate::Communicator::all_reduce).
    #[inline]
    pub fn all_reduce(io: Io<'a>, op: ReduceOp) -> Self {
        Self { op: Some(op), ..Self::on(Operation::AllReduce, io) }
    }

    /// See [`Communicator::reduce`](crate::Communicator::reduce).
    #[inline]
    pub fn reduce(io: Io<'a>, op: ReduceOp, root: usize) -> Self {
        Self { op: Some(op), root: Some(root), ..Self::on(Operation::Reduce, io) }
    }

    /// See [`Communicator::scan`](crate::Communicator::scan).
    #[inline]
    pub fn scan(io: Io<'a>, op: ReduceOp) -> Self {
        Self { op: Some(op), ..Self::on(Operation::Scan, io) }
    }

    /// See [`Communicator::exclusive_scan`](crate::Communicator::exclusive_scan).
    #[inline]
    pub fn exclusive_scan(io: Io<'a>, op: ReduceOp) -> Self {
        Self { op: Some(op), ..Self::on(Operation::ExclusiveScan, io) }
    }

    /// See [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    #[inline]
    pub fn reduce_scatter(io: Io<'a>, op: ReduceOp) -> Self {
        Self { op: Some(op), ..Self::on(Operation::ReduceScatter, io) }
    }

    /// See [`Communicator::reduce_scatter_v`](crate::Communicator::reduce_scatter_v).
    #[inline]
    pub fn reduce_scatter_v(io: Io<'a>, layout: Layout<'a>, op: ReduceOp) -> Self {
        Self { op: Some(op), input_layout: Some(layout), ..Self::on(Operation::ReduceScatterV, io) }
    }

    /// See [`Communicator::all_gather`](crate::Communicator::all_gather).
    #[inline]
    pub fn all_gather(io: Io<'a>) -> Self {
        Self::on(Operation::AllGather, io)
    }

    /// See [`Communicator::all_gather_v`](crate::Communicator::all_gather_v).
    #[inline]
    pub fn all_gather_v(io: Io<'a>, layout: Layout<'a>) -> Self {
        Self { output_layout: Some(layout), ..Self::on(Operation::AllGatherV, io) }
    }

    /// See [`Communicator::gather`](crate::Communicator::gather).
    #[inline]
    pub fn gather(io: Io<'a>, root: usize) -> Self {
        Self { root: Some(root), ..Self::on(Operation::Gather, io) }
    }

    /// See [`Communicator::gather_v`](crate::Communicator::gather_v).
    #[inline]
    pub fn gather_v(io: Io<'a>, layout: Layout<'a>, root: usize) -> Self {
        Self { root: Some(root), output_layout: Some(layout), ..Self::on(Operation::GatherV, io) }
    }

    /// See [`Communicator::scatter`](crate::Communicator::scatter).
    #[inline]
    pub fn scatter(io: Io<'a>, root: usize) -> Self {
        Self { root: Some(root), ..Self::on(Operation::Scatter, io) }
    }

    /// See [`Communicator::scatter_v`](crate::Communicator::scatter_v).
    #[inline]
    pub fn scatter_v(io: Io<'a>, layout: Layout<'a>, root: usize) -> Self {
        Self { root: Some(root), input_layout: Some(layout), ..Self::on(Operation::ScatterV, io) }
    }

    /// See [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    #[inline]
    pub fn all_to_all(io: Io<'a>) -> Self {
        Self::on(Operation::AllToAll, io)
    }

    /// See [`Communicator::all_to_all_v`](crate::Communicator::all_to_all_v).
    #[inline]
    pub fn all_to_all_v(io: Io<'a>, send: Layout<'a>, recv: Layout<'a>) -> Self {
        Self { input_layout: Some(send), output_layout: Some(recv), ..Self::on(Operation::AllToAllV, io) }
    }

    /// Says that the input is a list of arrays with these `lengths`, packed end to end. Ranks whose lists differ, if
    /// only in their order, get a `Mismatch`. A list of one is the same as none. A collective that has a root or a
    /// layout refuses a list, and so does a batch.
    #[inline]
    pub fn coalesced(self, lengths: &[usize]) -> Self {
        let coalesced_checksum =
            if lengths.len() > 1 { checksum(lengths.iter().map(|&length| length as u64)).max(1) } else { 0 };
        Self { coalesced_checksum, ..self }
    }

    /// Makes a sum of floats first multiply this rank's input by `factor`. The factor is one element of the input's
    /// type, in host memory or in the same place as the input. All ranks give a factor or none does, but each may give
    /// its own.
    ///
    /// This is for device memory on `nccl` and `rccl`, where it costs no pass over the data. Elsewhere, and in a scan,
    /// it is `Unsupported`.
    #[inline]
    pub fn premultiplied(self, factor: Buf<'a>) -> Self {
        Self { factor: Some(factor.region), ..self }
    }

    /// Allows the call to send its floats between hosts in a shorter form, which loses precision. All ranks must allow
    /// the same, and they still get the same bits. `docs/compression.md` has the error, and says where it applies.
    ///
    /// This is for `all_gather`, and for a sum or an average in `all_reduce`, `reduce` or `reduce_scatter`, of floats of
    /// 16 bits or more. Any other call is refused with `InvalidArgument`.
    ///
    /// ```
    /// # use anyccl::{Call, Compression, Config, Io, ReduceOp};
    /// # let mut comm = anyccl::connect(&Config::default())?;
    /// let mut gradients = vec![0.5f32; 1 << 20];
    /// comm.run(Call::all_reduce(Io::in_place(&mut gradients), ReduceOp::Avg).compress(Compression::Int8))?;
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    #[inline]
    pub fn compress(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// Keeps what [`compress`](Self::compress) loses on this rank in `residual`, and sends it with the next call that is
    /// given the same buffer. Errors then cancel out over a series of calls, where they would otherwise add up.
    ///
    /// `residual` starts as zeros. It has the type and the length of this rank's input, but is always in host memory.
    /// Keep one for each series of calls with the same arguments.
    #[inline]
    pub fn error_feedback(self, residual: BufMut<'a>) -> Self {
        Self { residual: Some(residual.region), ..self }
    }

    /// Replaces the communicator's timeout for this call.
    #[inline]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// These methods are for backends. Validation has normalised the call: in place, the smaller buffer is the rank's own
/// block of the larger; and a buffer or layout that this rank ignores is empty or `None`.
///
/// ```
/// # use anyccl::{Call, Io, Layout, Operation, ReduceOp};
/// let (input, mut output) = ([1, 2, 3], [0; 2]);
/// let call = Call::reduce_scatter_v(Io::new(&input, &mut output), Layout::counts(&[2, 1]), ReduceOp::Max);
/// assert_eq!((call.operation(), call.reduce_op(), call.root()), (Operation::ReduceScatterV, Some(ReduceOp::Max), None));
/// assert!(call.input_layout().unwrap().blocks().eq([0..2, 2..3]) && call.output_layout().is_none());
/// ```
impl<'a> Call<'a, '_> {
    /// Which operation this is.
    #[inline]
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The buffer that a collective reads.
    pub fn input(&self) -> Buf<'_> {
        // SAFETY: the region is readable for 'a, and `output` cannot be called while this borrow lasts.
        unsafe { Buf::from_region(self.input) }
    }

    /// The buffer that a collective writes.
    pub fn output(&mut self) -> BufMut<'_> {
        // SAFETY: the region is writable for 'a, and `input` cannot be called while this borrow lasts.
        unsafe { BufMut::from_region(self.output) }
    }

    /// How a reduction combines elements.
    pub fn reduce_op(&self) -> Option<ReduceOp> {
        self.op
    }

    /// The compression that the call allows. A backend may ignore it.
    pub fn compression(&self) -> Option<Compression> {
        self.compression
    }

    /// The root of a rooted collective.
    pub fn root(&self) -> Option<usize> {
        self.root
    }

    /// How a `_v` form divides its input.
    pub fn input_layout(&self) -> Option<Layout<'a>> {
        self.input_layout
    }

    /// How a `_v` form divides its output.
    pub fn output_layout(&self) -> Option<Layout<'a>> {
        self.output_layout
    }

    /// The sends and receives of a batch.
    pub fn transfers(&mut self) -> &mut [Transfer<'a>] {
        self.transfers
    }

    /// Where the call's buffers are. All are in the same place.
    #[inline]
    pub fn place(&self) -> Place {
        self.transfers.first().map_or(self.input.place, |transfer| transfer.region.place)
    }

    /// The same call, for a function that takes one by value.
    #[inline]
    pub(crate) fn reborrow(&mut self) -> Call<'a, '_> {
        Call { transfers: self.transfers, ..*self }
    }

    /// Returns the same collective with other buffers and layouts, for staging.
    pub(crate) fn with_buffers<'n>(
        &self,
        (input, output, residual): (Region, Region, Option<Region>),
        (input_layout, output_layout): (Option<Layout<'n>>, Option<Layout<'n>>),
    ) -> Call<'n, 'n> {
        let (op, root, in_place) = (self.op, self.root, input.overlaps(&output));
        let bare = Call { compression: self.compression, residual, ..Call::bare(self.operation) };
        Call { input, output, in_place, op, root, input_layout, output_layout, ..bare }
    }

    /// The name of this call in messages. A batch of one is a `send` or a `recv`.
    #[inline]
    pub(crate) fn name(&self) -> &'static str {
        match &*self.transfers {
            [only] if only.is_send => "send",
            [_] => "recv",
            _ => self.operation.name(),
        }
    }
}
