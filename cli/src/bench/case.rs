//! One operation at one size and type: its buffers, its call, and the check of its result.

use anyccl::{
    Buf, BufMut, Call, Communicator, Compression, DType, DeviceBuffer, F8E4M3, F8E5M2, Io, Layout, ReduceOp, Stream,
    Transfer, bf16, f16,
};
use anyhow::{Context, Result, bail};

use super::operation::Op;
use super::pattern::{self, Accuracy, Number, Pattern};

/// What one row of results measures.
#[derive(Clone, Copy, PartialEq)]
pub struct Spec {
    pub op: Op,
    pub dtype: DType,
    pub reduction: Option<ReduceOp>,
    /// The number of elements in the larger buffer.
    pub count: usize,
    pub in_place: bool,
    pub compression: Option<Compression>,
}

impl Spec {
    pub fn new(op: Op, dtype: DType, reduce_op: ReduceOp, bytes: usize, ranks: usize, in_place: bool) -> Self {
        let multiple = if op.has_blocks() == (false, false) { 1 } else { ranks };
        let count = if op == Op::Barrier { 0 } else { bytes / dtype.size() / multiple * multiple };
        let in_place = (in_place && op != Op::SendRecv) || op == Op::Broadcast;
        Self { op, dtype, reduction: op.reduces().then_some(reduce_op), count, in_place, compression: None }
    }
}

/// A [`Spec`] with its buffers, whatever the type of their elements.
pub trait Case {
    /// Fills the input with the data of the last check.
    fn rewrite(&mut self) -> Result<()>;
    /// Waits for the calls so far, if they are on a device.
    fn finish(&mut self, comm: &mut dyn Communicator) -> anyccl::Result<()>;
    fn call(&mut self, comm: &mut dyn Communicator, root: usize) -> anyccl::Result<()>;
    /// Makes one call on fresh data, and compares this rank's result. The data and root vary by `round`.
    fn check(&mut self, comm: &mut dyn Communicator, round: usize) -> Result<Accuracy>;
}

pub fn new(spec: Spec, comm: &dyn Communicator, stream: Option<&Stream>) -> Result<Box<dyn Case>> {
    macro_rules! by_type {
        ($($dtype:ident => $type:ty),+) => {
            match spec.dtype {
                $(DType::$dtype => Ok(Box::new(Buffers::<$type>::new(spec, comm, stream)?)),)+
                other => bail!("cannot benchmark {other}"),
            }
        };
    }
    by_type!(
        I8 => i8, U8 => u8, I16 => i16, U16 => u16, I32 => i32, U32 => u32, I64 => i64, U64 => u64,
        F16 => f16, BF16 => bf16, F32 => f32, F64 => f64, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2
    )
}

struct Buffers<T> {
    spec: Spec,
    rank: usize,
    ranks: usize,
    /// This is empty for a call in place, which uses only `output`.
    input: Vec<T>,
    output: Vec<T>,
    /// Copies of `input` and `output` on the device. If they exist, the calls use them.
    device: Option<[DeviceBuffer<T>; 2]>,
    /// The length of each rank's block.
    counts: Vec<usize>,
    /// One period of this rank's input.
    period: Vec<T>,
}

impl<T: Number> Buffers<T> {
    fn new(spec: Spec, comm: &dyn Communicator, stream: Option<&Stream>) -> Result<Self> {
        let (rank, ranks) = (comm.rank(), comm.size());
        let (count, block) = (spec.count, spec.count / ranks);
        let lengths = match spec.op.has_blocks() {
            _ if spec.in_place => (0, count),
            (true, false) => (count, block),
            (false, true) => (block, count),
            _ => (count, count),
        };
        let allocate = |len: usize| -> Result<Vec<T>> {
            let mut buffer = Vec::new();
            buffer.try_reserve_exact(len).with_context(|| format!("cannot allocate {len} x {}", spec.dtype))?;
            buffer.resize(len, T::from_f64(pattern::POISON));
            Ok(buffer)
        };
        let (input, output) = (allocate(lengths.0)?, allocate(lengths.1)?);
        let device = match stream {
            Some(stream) => {
                Some([DeviceBuffer::from_slice(stream, &input)?, DeviceBuffer::from_slice(stream, &output)?])
            }
            None => None,
        };
        Ok(Self { spec, rank, ranks, input, output, device, counts: vec![block; ranks], period: Vec::new() })
    }

    fn block(&self, rank: usize) -> std::ops::Range<usize> {
        rank * self.counts[0]..(rank + 1) * self.counts[0]
    }
}

impl<T: Number> Case for Buffers<T> {
    fn finish(&mut self, comm: &mut dyn Communicator) -> anyccl::Result<()> {
        if self.device.is_some() { comm.synchronize() } else { Ok(()) }
    }

    fn rewrite(&mut self) -> Result<()> {
        let own = self.block(self.rank);
        let input = match (self.spec.in_place, self.spec.op.has_blocks()) {
            (false, _) => &mut self.input[..],
            (true, (false, true)) => &mut self.output[own],
            (true, _) => &mut self.output[..],
        };
        pattern::fill(input, &self.period);
        for (device, host) in self.device.iter_mut().flatten().zip([&self.input, &self.output]) {
            device.copy_from_slice(host)?;
        }
        Ok(())
    }

    fn call(&mut self, comm: &mut dyn Communicator, root: usize) -> anyccl::Result<()> {
        let Self { spec, rank, ranks, ref input, ref mut output, ref mut device, ref counts, .. } = *self;
        let (input, output) = match device {
            Some([input, output]) => (input.buf(..)?, output.buf_mut(..)?),
            None => (Buf::new(input), BufMut::new(output)),
        };
        match spec.op {
            Op::Broadcast => return comm.broadcast(output, root),
            Op::SendRecv => {
                let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
                return comm.batch(&mut [Transfer::send(input, next), Transfer::recv(output, previous)]);
            }
            _ => {}
        }
        let io = if spec.in_place { output.into() } else { Io::from_bufs(input, output) };
        let (op, layout) = (spec.reduction.unwrap_or(ReduceOp::Sum), Layout::counts(counts));
        let compressed = |call| spec.compression.into_iter().fold(call, Call::compress);
        match spec.op {
            Op::AllReduce => comm.run(compressed(Call::all_reduce(io, op))),
            Op::Reduce => comm.run(compressed(Call::reduce(io, op, root))),
            Op::AllGather => comm.run(compressed(Call::all_gather(io))),
            Op::ReduceScatter => comm.run(compressed(Call::reduce_scatter(io, op))),
            Op::Gather => comm.gather(io, root),
            Op::Scatter => comm.scatter(io, root),
            Op::AllToAll => comm.all_to_all(io),
            Op::AllGatherV => comm.all_gather_v(io, layout),
            Op::ReduceScatterV => comm.reduce_scatter_v(io, layout, op),
            Op::GatherV => comm.gather_v(io, layout, root),
            Op::ScatterV => comm.scatter_v(io, layout, root),
            Op::AllToAllV => comm.all_to_all_v(io, layout, layout),
            Op::Scan => comm.scan(io, op),
            Op::ExclusiveScan => comm.exclusive_scan(io, op),
            Op::Barrier => comm.barrier(),
            Op::All | Op::Broadcast | Op::SendRecv => unreachable!("`all` was expanded, and the others returned above"),
        }
    }

    fn check(&mut self, comm: &mut dyn Communicator, round: usize) -> Result<Accuracy> {
        let Self { spec, rank, ranks, .. } = *self;
        let data = Pattern { ranks, reduction: spec.reduction, salt: round, is_lossy: spec.compression.is_some() };
        let root = round % ranks;
        self.period = data.input(rank);
        self.output.fill(T::from_f64(pattern::POISON));
        self.rewrite()?;
        self.call(comm, root)?;
        self.finish(comm)?;
        if let Some([_, output]) = &self.device {
            self.output = output.to_vec()?;
        }

        let (sources, own) = (spec.op.sources(rank, ranks, root), self.block(rank));
        let (scatters, gathers) = spec.op.has_blocks();
        let start = if scatters { own.start } else { 0 };
        if spec.op == Op::ExclusiveScan && rank == 0 {
            // Rank 0 has no result, and its output has to be as it was before the call.
            let before = if spec.in_place { data.input(rank) } else { vec![T::from_f64(pattern::POISON)] };
            return Ok(Accuracy::exact(&self.output, before, 0));
        }
        if sources.is_empty() {
            return Ok(Accuracy::default());
        }
        if gathers {
            return Ok(sources.map(|peer| data.compare(&self.output[self.block(peer)], peer..peer + 1, start)).sum());
        }
        let result = if scatters && spec.in_place { &self.output[own] } else { &self.output };
        Ok(data.compare(result, sources, start))
    }
}

#[cfg(test)]
mod tests {
    use anyccl::{Config, Group};
    use clap::ValueEnum;

    use super::*;

    /// A communicator that reports success and moves nothing.
    struct Idle(Box<dyn Communicator>);

    impl Communicator for Idle {
        fn group(&self) -> &Group {
            self.0.group()
        }

        unsafe fn execute(&mut self, _: Call<'_, '_>) -> anyccl::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_backend_that_does_nothing_is_caught() {
        let mut comms: Vec<_> = anyccl::connect_local(&Config::default(), 2).unwrap().into_iter().map(Idle).collect();
        for &op in Op::value_variants().iter().filter(|op| !matches!(op, Op::All | Op::Barrier)) {
            for in_place in [false, true] {
                let spec = Spec::new(op, DType::BF16, ReduceOp::Sum, 4000, 2, in_place);
                let wrong: u64 =
                    comms.iter_mut().map(|comm| new(spec, comm, None).unwrap().check(comm, 0).unwrap().wrong).sum();
                assert!(wrong > 900, "{op:?} has {wrong} wrong elements");
            }
        }
        let spec = Spec::new(Op::AllReduce, DType::F32, ReduceOp::Sum, 4000, 2, true);
        let mut case = new(Spec { compression: Some(Compression::Int8), ..spec }, &comms[0], None).unwrap();
        assert!(case.check(&mut comms[0], 0).unwrap().wrong > 900);
    }

    #[test]
    fn every_type_and_reduction_of_the_library_can_be_checked() {
        let mut comm = anyccl::connect(&Config::default()).unwrap();
        for &dtype in DType::ALL {
            for &reduce_op in ReduceOp::ALL.iter().filter(|reduce_op| reduce_op.accepts(dtype)) {
                let spec = Spec::new(Op::AllReduce, dtype, reduce_op, 64, 1, false);
                assert_eq!(
                    new(spec, &*comm, None).unwrap().check(&mut *comm, 0).unwrap().wrong,
                    0,
                    "{reduce_op} of {dtype}"
                );
            }
        }
    }
}
