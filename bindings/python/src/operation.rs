//! Converts Python's arguments to the library's calls.

use std::time::Duration;

use anyccl::{Call, Communicator, Compression, Io, Layout, Operation, OwnedBuffer, ReduceOp, Transfer};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::array::{Access, Array, Target};
use crate::errors::{ArgumentError, argument, exception, invalid, seconds};

const NO_SUCH_CALL: &str = "it is no collective on arrays";

type Object<'a, 'py> = &'a Bound<'py, PyAny>;

pub fn target(device: Option<usize>, stream: Object<'_, '_>, is_elementwise: bool) -> Result<Target, ArgumentError> {
    Ok(Target { device, stream: argument::<Option<usize>>("the stream", stream)?.unwrap_or_default(), is_elementwise })
}

fn with_timeout<'a, 'b>(call: Call<'a, 'b>, timeout: Option<Duration>) -> Call<'a, 'b> {
    match timeout {
        Some(timeout) => call.timeout(timeout),
        None => call,
    }
}

/// The counts and offsets of a [`Layout`], in the library's elements, of which a complex number has two.
#[derive(Default)]
struct OwnedLayout {
    counts: Vec<usize>,
    offsets: Option<Vec<usize>>,
}

impl OwnedLayout {
    fn new((counts, offsets): (Option<Vec<usize>>, Option<Vec<usize>>), width: usize) -> Self {
        let widen = |numbers: Vec<usize>| numbers.into_iter().map(|number| number.saturating_mul(width)).collect();
        Self { counts: counts.map(widen).unwrap_or_default(), offsets: offsets.map(widen) }
    }

    fn layout(&self) -> Layout<'_> {
        let layout = Layout::counts(&self.counts);
        self.offsets.as_ref().map_or(layout, |offsets| layout.offsets(offsets))
    }
}

/// The arguments of a collective as Python gave them.
pub struct CallArguments<'a, 'py> {
    pub input: Object<'a, 'py>,
    pub output: Object<'a, 'py>,
    pub op: Object<'a, 'py>,
    pub root: Object<'a, 'py>,
    pub layouts: Object<'a, 'py>,
    pub device: Option<usize>,
    pub stream: Object<'a, 'py>,
    pub timeout: Option<Duration>,
}

/// A collective with its arguments converted, which can run without the GIL.
pub struct Collective {
    operation: Operation,
    /// The input and the output, or `None` for an operation that has no buffers.
    arrays: Option<(Array, Array)>,
    op: ReduceOp,
    root: usize,
    /// The layouts of the input and the output. For a call that takes no layout, the input's counts are the lengths of
    /// the tensors in a coalesced list.
    blocks: [OwnedLayout; 2],
    /// What the input is multiplied by before a sum, for torch's `PREMUL_SUM`.
    factor: Option<Array>,
    compression: Option<Compression>,
    residual: Option<Array>,
    timeout: Option<Duration>,
}

impl Collective {
    pub fn new(operation: Operation, given: CallArguments<'_, '_>) -> Result<Self, ArgumentError> {
        let (timeout, blocks) = (given.timeout, Default::default());
        let (arrays, factor, compression, residual) = (None, None, None, None);
        let bare =
            Self { operation, arrays, op: ReduceOp::Sum, root: 0, blocks, factor, compression, residual, timeout };
        if matches!(operation, Operation::Barrier | Operation::Synchronize) {
            return Ok(bare);
        }
        let target = target(
            given.device,
            given.stream,
            matches!(
                operation,
                Operation::Broadcast
                    | Operation::AllReduce
                    | Operation::Reduce
                    | Operation::Scan
                    | Operation::ExclusiveScan
            ),
        )?;
        let find = |name, object: Object<'_, '_>, access| {
            (!object.is_none()).then(|| Array::new(name, object, access, target)).transpose()
        };
        let arrays = (find("the input", given.input, Access::Read)?, find("the output", given.output, Access::Write)?);
        let (input, output) = match arrays {
            (Some(input), Some(output)) => (input, output),
            (Some(input), None) if operation == Operation::Broadcast => (input.empty_like(), input.into_writable()?),
            (None, Some(output)) => (output.empty_like(), output),
            (Some(input), None) => {
                let output = input.empty_like();
                (input, output)
            }
            (None, None) => return Err(ArgumentError::Invalid("the array is None; expected an array".into())),
        };
        let op = match argument::<Option<PyBackedStr>>("op", given.op)? {
            None if !operation.reduces() => ReduceOp::Sum,
            name => {
                let name = name.as_deref().unwrap_or("None");
                name.parse().map_err(|expected| ArgumentError::Invalid(format!("op is {name:?}; {expected}")))?
            }
        };
        let blocks = match argument::<Option<[_; 2]>>("a count or an offset", given.layouts)? {
            Some([of_input, of_output]) => [
                OwnedLayout::new(of_input, input.element().width()),
                OwnedLayout::new(of_output, output.element().width()),
            ],
            None => bare.blocks,
        };
        Ok(Self { arrays: Some((input, output)), op, root: argument("the root", given.root)?, blocks, ..bare })
    }

    pub fn with_factor(
        self,
        factor: Object<'_, '_>,
        device: Option<usize>,
        stream: Object<'_, '_>,
    ) -> Result<Self, ArgumentError> {
        let find = || Array::new("the factor", factor, Access::Read, target(device, stream, false)?);
        Ok(Self { factor: (!factor.is_none()).then(find).transpose()?, ..self })
    }

    /// Either of `name` and `residual` may be `None`.
    pub fn with_compression(self, name: Object<'_, '_>, residual: Object<'_, '_>) -> Result<Self, ArgumentError> {
        let parse = |name: PyBackedStr| {
            name.parse().map_err(|expected| ArgumentError::Invalid(format!("compress is {:?}; {expected}", &*name)))
        };
        let compression = argument::<Option<_>>("compress", name)?.map(parse).transpose()?;
        let find = || Array::new("the residual", residual, Access::Write, Target::default());
        Ok(Self { compression, residual: (!residual.is_none()).then(find).transpose()?, ..self })
    }

    pub fn call(&mut self) -> Result<Call<'_, '_>, &'static str> {
        use Operation::*;
        let (op, root, [of_input, of_output]) = (self.op, self.root, self.blocks.each_ref().map(OwnedLayout::layout));
        let call = match (self.operation, &mut self.arrays) {
            (Synchronize, _) => Call::synchronize(),
            (Barrier, _) => Call::barrier(),
            (_, None) => return Err(NO_SUCH_CALL),
            (Broadcast, Some((_, output))) => Call::broadcast(output.as_buf_mut(), root),
            (operation, Some((input, output))) => {
                let io = Io::from_bufs(input.as_buf(), output.as_buf_mut());
                match operation {
                    AllReduce => Call::all_reduce(io, op).coalesced(&self.blocks[0].counts),
                    Reduce => Call::reduce(io, op, root),
                    Scan => Call::scan(io, op),
                    ExclusiveScan => Call::exclusive_scan(io, op),
                    ReduceScatter => Call::reduce_scatter(io, op),
                    ReduceScatterV => Call::reduce_scatter_v(io, of_input, op),
                    AllGather => Call::all_gather(io).coalesced(&self.blocks[0].counts),
                    AllGatherV => Call::all_gather_v(io, of_output),
                    Gather => Call::gather(io, root),
                    GatherV => Call::gather_v(io, of_output, root),
                    Scatter => Call::scatter(io, root),
                    ScatterV => Call::scatter_v(io, of_input, root),
                    AllToAll => Call::all_to_all(io),
                    AllToAllV => Call::all_to_all_v(io, of_input, of_output),
                    _ => return Err(NO_SUCH_CALL),
                }
            }
        };
        let call = self.compression.into_iter().fold(call, Call::compress);
        let call = self.residual.iter_mut().map(Array::as_buf_mut).fold(call, Call::error_feedback);
        Ok(with_timeout(self.factor.iter().map(Array::as_buf).fold(call, Call::premultiplied), self.timeout))
    }

    /// Finds what [`run`](Self::run) would refuse.
    pub fn check(&mut self, rank: usize, size: usize) -> Result<(), ArgumentError> {
        let call = self.call().map_err(|reason| ArgumentError::Invalid(reason.into()))?;
        call.check(rank, size).map_err(|refusal| ArgumentError::Invalid(refusal.to_string()))
    }

    pub fn finish(&mut self) {
        self.arrays.iter_mut().for_each(|(_, output)| output.finish());
    }

    pub fn run(&mut self, communicator: &mut dyn Communicator) -> anyccl::Result<()> {
        let operation = self.operation;
        match self.call() {
            Ok(call) => communicator.run(call).map(|()| self.finish()),
            Err(reason) => Err(communicator.refuse(operation, reason)),
        }
    }
}

pub fn operation_named(py: Python<'_>, name: &str) -> PyResult<Operation> {
    let found = Operation::ALL.iter().copied().find(|operation| operation.name() == name);
    // Parsing allocates, so it is left for an unknown name, for which its error lists the choices.
    let parse = || name.parse().map_err(|expected| invalid(format!("the operation is {name:?}; {expected}")));
    found.map_or_else(parse, Ok).map_err(|error| exception(py, &error))
}

/// The direction and the peer of a transfer.
#[derive(Clone, Copy)]
pub enum Route {
    To(usize),
    From(usize),
    FromAny,
}

/// An `anyccl.Transfer` with its arguments converted.
pub struct Message {
    pub array: Array,
    pub route: Route,
    pub tag: u32,
}

impl Message {
    pub fn new(transfer: Object<'_, '_>, target: Target) -> Result<Self, ArgumentError> {
        let (is_send, array, peer, tag): (bool, Bound<'_, PyAny>, Bound<'_, PyAny>, Bound<'_, PyAny>) =
            argument("a transfer", transfer)?;
        let (route, access) = match is_send {
            true => (Route::To(argument("the peer", &peer)?), Access::Read),
            false => (argument::<Option<_>>("the peer", &peer)?.map_or(Route::FromAny, Route::From), Access::Write),
        };
        Ok(Self { array: Array::new("the array", &array, access, target)?, route, tag: argument("the tag", &tag)? })
    }

    fn transfer(&mut self) -> Transfer<'_> {
        let transfer = match self.route {
            Route::To(peer) => Transfer::send(self.array.as_buf(), peer),
            Route::From(peer) => Transfer::recv(self.array.as_buf_mut(), peer),
            Route::FromAny => Transfer::recv_any(self.array.as_buf_mut()),
        };
        transfer.tag(self.tag)
    }
}

/// The transfers of a batch, and its timeout.
pub struct Batch(Vec<Message>, Option<Duration>);

impl Batch {
    pub fn new(
        transfers: Object<'_, '_>,
        (device, stream): (Option<usize>, Object<'_, '_>),
        timeout: Object<'_, '_>,
        may_be_shorter: bool,
    ) -> Result<Self, ArgumentError> {
        let (transfers, target) =
            (argument::<Vec<Bound<'_, PyAny>>>("the transfers", transfers)?, target(device, stream, !may_be_shorter)?);
        let messages = transfers.iter().map(|transfer| Message::new(transfer, target));
        Ok(Self(messages.collect::<Result<_, _>>()?, seconds(timeout)?))
    }

    /// Returns where each receive came from.
    pub fn run(&mut self, communicator: &mut dyn Communicator) -> anyccl::Result<Vec<Option<usize>>> {
        let mut transfers: Vec<_> = self.0.iter_mut().map(Message::transfer).collect();
        communicator.run(with_timeout(Call::batch(&mut transfers), self.1))?;
        let sources = transfers.iter().map(Transfer::source).collect();
        self.0.iter_mut().for_each(|message| message.array.finish());
        Ok(sources)
    }

    /// Runs a batch of one receive whose message may be shorter. Returns its source and its number of elements.
    pub fn run_up_to(&mut self, communicator: &mut dyn Communicator) -> anyccl::Result<(Option<usize>, usize)> {
        let [message] = &mut self.0[..] else { return Err(invalid("expected one receive")) };
        let (width, mut transfers) = (message.array.element().width(), [message.transfer().or_shorter()]);
        communicator.run(with_timeout(Call::batch(&mut transfers), self.1))?;
        Ok((transfers[0].source(), transfers[0].count() / width))
    }
}
