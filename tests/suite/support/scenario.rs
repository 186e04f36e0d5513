//! Describes any collective as data. Each rank builds its own buffers from a scenario, and works out serially what they
//! must hold.

use anyccl::Operation::{self, *};
use anyccl::{Buf, BufMut, Communicator, DType, Io, Layout, Place, ReduceOp, Result};

use super::reference::{self, mix};

pub const COLLECTIVES: [Operation; 15] = [
    Broadcast,
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    AllGather,
    AllGatherV,
    Gather,
    GatherV,
    Scatter,
    ScatterV,
    AllToAll,
    AllToAllV,
    Scan,
    ExclusiveScan,
];
pub const REDUCTIONS: [Operation; 6] = [AllReduce, Reduce, ReduceScatter, ReduceScatterV, Scan, ExclusiveScan];

/// Whether a scenario's input and output are separate buffers or the same one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Apart,
    InPlace,
    /// In place on odd ranks only.
    Mixed,
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub operation: Operation,
    pub dtype: DType,
    pub op: ReduceOp,
    /// Elements in a block. The blocks of a `_v` form have anything from none to twice as many.
    pub count: usize,
    pub placement: Placement,
    /// Picks the data, the root, the layouts and the buffers' alignment.
    pub seed: u64,
}

/// A buffer at some element offset, with guard bytes around it that no call may change.
#[derive(Clone)]
struct Memory {
    words: Vec<u64>,
    dtype: DType,
    skip: usize,
    len: usize,
    /// The address and place of a copy of the words, if the call is to use that copy instead.
    elsewhere: Option<(*mut u8, Place)>,
}

/// Memory other than the host's own for a scenario's buffers, such as a GPU's.
pub trait Home {
    /// Makes a copy of `words`, and returns its address and place.
    fn upload(&mut self, words: &[u64]) -> (*mut u8, Place);
    /// Returns the contents of all the copies, in the order in which they were uploaded.
    fn download(&mut self) -> Vec<Vec<u64>>;
}

impl Memory {
    fn new(dtype: DType, len: usize, skip: usize) -> Self {
        Self {
            words: vec![0xa5a5_a5a5_a5a5_a5a5; ((skip + len) * dtype.size()).div_ceil(8) + 16],
            dtype,
            skip,
            len,
            elsewhere: None,
        }
    }

    fn write(&mut self, start: usize, count: usize, value: impl Fn(usize) -> u64) {
        let size = self.dtype.size();
        let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[(self.skip + start) * size..];
        for (index, element) in bytes.chunks_exact_mut(size).take(count).enumerate() {
            let bytes = value(index).to_le_bytes();
            // A length that the compiler cannot see would cost a call for each element.
            match size {
                4 => element[..4].copy_from_slice(&bytes[..4]),
                8 => element[..8].copy_from_slice(&bytes),
                _ => element.copy_from_slice(&bytes[..size]),
            }
        }
    }

    fn start(&mut self) -> *mut u8 {
        self.elsewhere.map_or(self.words.as_mut_ptr().cast(), |copy| copy.0).wrapping_add(self.skip * self.dtype.size())
    }

    fn place(&self) -> Place {
        self.elsewhere.map_or(Place::host(), |copy| copy.1)
    }

    fn buf(&mut self) -> Buf<'_> {
        // SAFETY: the elements are inside `words`, which stays borrowed, or inside its copy.
        unsafe { Buf::from_raw(self.start().cast(), self.len, self.dtype, self.place()) }
    }

    fn buf_mut(&mut self) -> BufMut<'_> {
        // SAFETY: the elements are inside `words`, which stays borrowed exclusively, or inside its copy.
        unsafe { BufMut::from_raw(self.start().cast(), self.len, self.dtype, self.place()) }
    }
}

/// A buffer's blocks: back to back, or in reverse order with gaps.
struct Blocks {
    counts: Vec<usize>,
    offsets: Vec<usize>,
    len: usize,
    packed: bool,
}

impl Blocks {
    fn new(counts: Vec<usize>, packed: bool) -> Self {
        let (mut offsets, mut len) = (vec![0; counts.len()], 0);
        for nth in 0..counts.len() {
            let rank = if packed { nth } else { counts.len() - 1 - nth };
            offsets[rank] = len;
            len += counts[rank] + if packed { 0 } else { 3 };
        }
        Self { counts, offsets, len, packed }
    }

    fn layout(&self) -> Layout<'_> {
        if self.packed { Layout::counts(&self.counts) } else { Layout::counts(&self.counts).offsets(&self.offsets) }
    }
}

impl Scenario {
    pub fn new(operation: Operation, count: usize, placement: Placement, seed: u64) -> Self {
        Self { operation, dtype: DType::F32, op: ReduceOp::Sum, count, placement, seed }
    }

    fn pick(&self, what: u64, choices: usize) -> usize {
        (mix(self.seed, what) % choices as u64) as usize
    }

    fn is_v(&self) -> bool {
        self.operation.name().ends_with("_v")
    }

    /// How many elements go from rank `from` to rank `to`.
    fn count(&self, from: usize, to: usize) -> usize {
        let key = match self.operation {
            AllGatherV | GatherV => from,
            ReduceScatterV | ScatterV => to,
            AllToAllV if self.placement == Placement::Apart => from * 1000 + to,
            AllToAllV => from.min(to) * 1000 + from.max(to),
            _ => return self.count,
        };
        [0, self.count / 2, self.count, self.count + 1, 2 * self.count][self.pick(100 + key as u64, 5)]
    }

    /// Makes the call, and panics unless every byte in and around the buffers is right. With `exact`, floats are
    /// random and must match a fold in rank order.
    pub fn check(&self, comm: &mut dyn Communicator, exact: bool) {
        self.check_in(None, comm, exact);
    }

    pub fn check_in(&self, home: Option<&mut dyn Home>, comm: &mut dyn Communicator, exact: bool) {
        self.try_check(home, comm, exact).unwrap_or_else(|error| panic!("{error:?} in {self:?}"));
    }

    pub fn try_check(&self, mut home: Option<&mut dyn Home>, comm: &mut dyn Communicator, exact: bool) -> Result<()> {
        let &Self { operation, dtype, op, seed, .. } = self;
        let (rank, ranks) = (comm.rank(), comm.size());
        let root = self.pick(1, ranks);
        let scatters = matches!(operation, ReduceScatter | ReduceScatterV | Scatter | ScatterV | AllToAll | AllToAllV);
        let gathers = matches!(operation, AllGather | AllGatherV | Gather | GatherV | AllToAll | AllToAllV);
        let has_input = rank == root || !matches!(operation, Broadcast | Scatter | ScatterV);
        let terms = match operation {
            Scan => rank + 1,
            ExclusiveScan => rank,
            _ => ranks,
        };
        let has_output = terms > 0 && (rank == root || !matches!(operation, Reduce | Gather | GatherV));
        let in_place = operation == Broadcast
            || self.placement == Placement::InPlace
            || (self.placement == Placement::Mixed && rank % 2 == 1);

        let packed = !self.is_v() || self.pick(2 + rank as u64, 2) == 0;
        let sent = Blocks::new((0..ranks).map(|to| self.count(rank, to)).collect(), packed);
        let received = Blocks::new((0..ranks).map(|from| self.count(from, rank)).collect(), packed);
        let own = self.count(rank, rank);
        let (input_len, output_len) = (if scatters { sent.len } else { own }, if gathers { received.len } else { own });
        let value = |from: usize, to: usize, index: usize| {
            let block = from * 1000 + if scatters { to } else { 0 };
            reference::sample(dtype, mix(seed.wrapping_add(block as u64), index as u64), exact)
        };

        // A buffer that a rank ignores is empty here, which it may be.
        let memory = |len: usize, what: u64| Memory::new(dtype, len, self.pick(what + rank as u64, 67));
        let mut input = memory(if has_input && !in_place { input_len } else { 0 }, 2000);
        let mut output =
            memory(if in_place { input_len.max(output_len) } else { output_len * usize::from(has_output) }, 3000);
        let source = if in_place { &mut output } else { &mut input };
        if has_input && scatters {
            (0..ranks).for_each(|to| source.write(sent.offsets[to], sent.counts[to], |index| value(rank, to, index)));
        } else if has_input {
            source.write(if in_place && gathers { received.offsets[rank] } else { 0 }, own, |index| {
                value(rank, 0, index)
            });
        }

        let (input_before, mut expected) = (input.clone(), output.clone());
        let start = if in_place && scatters { sent.offsets[rank] } else { 0 };
        if has_output && gathers {
            for from in 0..ranks {
                expected.write(received.offsets[from], received.counts[from], |index| value(from, rank, index));
            }
        } else if has_output && REDUCTIONS.contains(&operation) {
            expected.write(start, own, |index| {
                reference::reduce(dtype, op, (0..terms).map(|from| value(from, rank, index)))
            });
        } else if has_output {
            expected.write(start, own, |index| value(root, rank, index));
        }

        if let Some(home) = &mut home {
            (input.elsewhere, output.elsewhere) = (Some(home.upload(&input.words)), Some(home.upload(&output.words)));
        }
        if operation == Broadcast {
            comm.broadcast(output.buf_mut(), root)?;
        } else {
            let io = if in_place { output.buf_mut().into() } else { Io::from_bufs(input.buf(), output.buf_mut()) };
            let omitted = (rank != root && !in_place && seed % 2 == 0).then(|| Layout::counts(&[]));
            match operation {
                AllReduce => comm.all_reduce(io, op),
                Reduce => comm.reduce(io, op, root),
                ReduceScatter => comm.reduce_scatter(io, op),
                ReduceScatterV => comm.reduce_scatter_v(io, sent.layout(), op),
                Scan => comm.scan(io, op),
                ExclusiveScan => comm.exclusive_scan(io, op),
                AllGather => comm.all_gather(io),
                AllGatherV => comm.all_gather_v(io, received.layout()),
                Gather => comm.gather(io, root),
                GatherV => comm.gather_v(io, omitted.unwrap_or(received.layout()), root),
                Scatter => comm.scatter(io, root),
                ScatterV => comm.scatter_v(io, omitted.unwrap_or(sent.layout()), root),
                AllToAll => comm.all_to_all(io),
                AllToAllV => comm.all_to_all_v(io, sent.layout(), received.layout()),
                other => panic!("{other} has no scenario"),
            }?;
        }

        if let Some(home) = home {
            comm.synchronize()?;
            [input.words, output.words] = home.download().try_into().unwrap();
        }
        assert!(input.words == input_before.words, "rank {rank} of {ranks}: the input changed in {self:?}");
        if let Some(word) = output.words.iter().zip(&expected.words).position(|(got, want)| got != want) {
            let (got, want) = (output.words[word], expected.words[word]);
            panic!("rank {rank} of {ranks}: word {word} is {got:016x}, not {want:016x}, in {self:?}");
        }
        Ok(())
    }
}
