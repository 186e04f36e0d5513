//! Translates a call into NCCL's functions. Only a reduction needs its element type; everything else is sent as bytes.

use std::ffi::c_int;

use super::library::NcclLibrary;
use crate::backends::sys::nccl::{Code, Comm, DataType, Nccl, RedOp, Residence};
use crate::bootstrap::config::Config;
use crate::comm::blocks::{OffsetTables, Span};
use crate::comm::call::Call;
use crate::comm::pattern::Pattern;
use crate::device::StreamHandle;
use crate::group::context::Context;
use crate::types::dtype::{DType, ReduceOp};
use crate::types::error::{Result, error};
use crate::types::operation::{Operation, Shape};

const BYTES: DataType = DataType::U8;

/// How a call on device memory is carried out.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    /// The call is made with NCCL's own collectives.
    Collectives,
    /// The call is made with `ncclSend` and `ncclRecv`, or with a function of a newer release that wraps them.
    Transfers,
    /// NCCL has no function for the call, so it is staged through the host backend.
    Host,
}

impl Route {
    #[inline]
    pub const fn of(operation: Operation) -> Self {
        use Operation::*;
        match operation {
            Broadcast | AllReduce | Reduce | ReduceScatter | ReduceScatterV | AllGather => Self::Collectives,
            Batch | AllGatherV | Gather | GatherV | Scatter | ScatterV | AllToAll | AllToAllV => Self::Transfers,
            Scan | ExclusiveScan | Barrier | Synchronize | Split | SharedBuffer | Grow => Self::Host,
        }
    }
}

// No reduction may take the route of transfers, which would copy the ranks' inputs and not combine them.
const _: () = {
    let mut index = 0;
    while index < Operation::ALL.len() {
        let operation = Operation::ALL[index];
        assert!(!(operation.reduces() && matches!(Route::of(operation), Route::Transfers)));
        index += 1;
    }
};

fn data_type(dtype: DType, version: (i32, i32)) -> Option<DataType> {
    Some(match dtype {
        DType::I8 => DataType::I8,
        DType::U8 => DataType::U8,
        DType::I32 => DataType::I32,
        DType::U32 => DataType::U32,
        DType::I64 => DataType::I64,
        DType::U64 => DataType::U64,
        DType::F16 => DataType::F16,
        DType::F32 => DataType::F32,
        DType::F64 => DataType::F64,
        DType::F8E4M3 => DataType::F8E4M3,
        DType::F8E5M2 => DataType::F8E5M2,
        DType::BF16 if version >= (2, 10) => DataType::BF16,
        DType::BF16 | DType::I16 | DType::U16 => return None,
    })
}

fn reduce_op(op: ReduceOp, version: (i32, i32)) -> Option<RedOp> {
    Some(match op {
        ReduceOp::Sum => RedOp::SUM,
        ReduceOp::Prod => RedOp::PROD,
        ReduceOp::Min => RedOp::MIN,
        ReduceOp::Max => RedOp::MAX,
        ReduceOp::Avg if version >= (2, 10) => RedOp::AVG,
        ReduceOp::Avg | ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => return None,
    })
}

/// The calls between `ncclGroupStart` and `ncclGroupEnd`. After a failure the rest are skipped, but the group is still
/// ended.
struct Grouped<'a> {
    api: &'a Nccl,
    target: (Comm, StreamHandle),
    code: Code,
}

impl<'a> Grouped<'a> {
    /// # Safety
    /// The communicator and the stream must be live, and every span that `calls` uses valid on the device.
    unsafe fn run(api: &'a Nccl, target: (Comm, StreamHandle), calls: impl FnOnce(&mut Self)) -> Code {
        // SAFETY: starting and ending a group take no arguments, and the two calls are paired.
        unsafe {
            let mut grouped = Self { api, target, code: (api.group_start)() };
            if grouped.code != Code::SUCCESS {
                return grouped.code;
            }
            calls(&mut grouped);
            let end = (api.group_end)();
            if grouped.code == Code::SUCCESS { end } else { grouped.code }
        }
    }

    fn add(&mut self, call: impl FnOnce(&Nccl, Comm, StreamHandle) -> Code) {
        if self.code == Code::SUCCESS {
            self.code = Some(call(self.api, self.target.0, self.target.1))
                .filter(|&code| code != Code::IN_PROGRESS)
                .unwrap_or_default();
        }
    }

    /// Adds a send or a receive. An empty one is left out, as it is at the other end, which knows the length too.
    fn transfer(&mut self, is_send: bool, span: Span, peer: usize) {
        // SAFETY: the caller of `run` has promised that the communicator, the stream and the span are valid.
        self.add(|api, comm, stream| unsafe {
            match is_send {
                _ if span.len == 0 => Code::SUCCESS,
                true => (api.send)(span.ptr.cast(), span.len, BYTES, peer as c_int, comm, stream),
                false => (api.recv)(span.ptr.cast(), span.len, BYTES, peer as c_int, comm, stream),
            }
        });
    }
}

/// Checks that NCCL can make a call, and enqueues it on its stream.
pub(super) struct Enqueuer {
    offsets: OffsetTables,
    exact_order: bool,
    /// Whether NCCL can reduce 8-bit floats on every rank.
    has_float8: bool,
}

impl Enqueuer {
    pub fn new(ranks: usize, config: &Config, has_float8: bool) -> Self {
        Self { offsets: OffsetTables::new(ranks), exact_order: config.exact_order, has_float8 }
    }

    /// Whether NCCL has no function for the call, so that it goes through the host.
    #[inline]
    pub fn is_staged(&self, call: &Call<'_, '_>) -> bool {
        // For an average NCCL multiplies by the reciprocal of the number of ranks, rounded to the elements' type. In 8
        // bits that is off by up to an eighth, and for many ranks it is zero.
        let lacks = |op| !self.has_float8 || op == ReduceOp::Avg;
        let is_float8 = matches!(call.input.dtype, DType::F8E4M3 | DType::F8E5M2);
        Route::of(call.operation) == Route::Host || is_float8 && call.op.is_some_and(lacks)
    }

    #[inline]
    pub fn check_supported(&self, library: &NcclLibrary, call: &Call<'_, '_>) -> Result<()> {
        let (dtype, version) = (call.input.dtype, library.version);
        let cannot = |what: std::fmt::Arguments<'_>| {
            Err(error!(
                Unsupported,
                "{} {}.{} cannot {what}; the shm, tcp and ucx backends can", library.title, version.0, version.1
            ))
        };
        match call.op {
            Some(op) if data_type(dtype, version).is_none() || reduce_op(op, version).is_none() => {
                cannot(format_args!("reduce {dtype} with {op}"))
            }
            // NCCL adds integers in their own type, where the sum wraps, and divides afterwards.
            Some(ReduceOp::Avg) if !dtype.is_float() => cannot(format_args!("reduce {dtype} with avg and not wrap")),
            Some(_) if self.exact_order => cannot(format_args!("reduce in exact order")),
            _ if call.in_place && matches!(call.operation.shape(), Shape::Exchanges(_)) => {
                cannot(format_args!("do this in place"))
            }
            _ if call.transfers.iter().any(|transfer| transfer.key != 0 || transfer.peer.is_none()) => {
                cannot(format_args!("match tags or receive from any rank"))
            }
            _ if call.transfers.iter().any(|transfer| transfer.capacity.is_some()) => {
                cannot(format_args!("receive a message of unknown length"))
            }
            _ if call.factor.is_some() && library.api.create_premultiplied_sum.is_none() => {
                cannot(format_args!("multiply by a factor"))
            }
            // The handle would name another stream on the thread from which a non-blocking NCCL launches. It would on
            // the watchdog thread too, where HIP reads it to query an event.
            _ if call.place().is_per_thread_stream()
                && (library.is_non_blocking()
                    || call.place().device().is_some_and(|kind| kind.properties().events_read_their_stream)) =>
            {
                cannot(format_args!("use the per-thread default stream"))
            }
            _ => Ok(()),
        }
    }

    /// # Safety
    /// The calls must be validated, supported and on device memory, and the communicator and the stream live.
    #[inline]
    pub unsafe fn enqueue(
        &mut self,
        library: &NcclLibrary,
        target: (Comm, StreamHandle),
        context: &Context,
        calls: &[Call<'_, '_>],
    ) -> Code {
        let api = &library.api;
        // On one rank every reduction is a copy. Making it a sum keeps a mean out of NCCL's kernel for factors.
        let usual_op = |call: &Call<'_, '_>| match call.op {
            Some(op) if context.size() > 1 => reduce_op(op, library.version).unwrap_or_default(),
            _ => RedOp::SUM,
        };
        // SAFETY: the caller promises valid calls, a live communicator and a live stream. A validated factor is one
        // element, and `check_supported` has seen that the library has the functions for it.
        unsafe {
            if let [call @ Call { factor: None, .. }] = calls {
                return self.enqueue_one(library, target, context, (call, usual_op(call)));
            }
            // Inside a group, a factor's op is destroyed before `ncclGroupEnd`, which is what can block, and so before
            // any abort.
            Grouped::run(api, target, |grouped| {
                for call in calls {
                    let (mut op, factor) = (usual_op(call), call.factor.zip(api.create_premultiplied_sum));
                    if let Some((factor, create)) = factor {
                        let residence = if factor.place.is_host() { Residence::HOST } else { Residence::DEVICE };
                        let dtype = data_type(factor.dtype, library.version).unwrap_or(BYTES);
                        grouped.add(|_, comm, _| create(&mut op, factor.ptr.cast(), dtype, residence, comm));
                    }
                    grouped.add(|_, _, _| self.enqueue_one(library, target, context, (call, op)));
                    if let Some(destroy) = factor.and(api.destroy_op) {
                        grouped.add(|_, comm, _| destroy(op, comm));
                    }
                }
            })
        }
    }

    /// # Safety
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn enqueue_one(
        &mut self,
        library: &NcclLibrary,
        target: (Comm, StreamHandle),
        context: &Context,
        (call, op): (&Call<'_, '_>, RedOp),
    ) -> Code {
        use Operation::*;
        let (api, (comm, stream), rank, ranks) = (&library.api, target, context.rank(), context.size());
        let (from, to, root) =
            (call.input.ptr.cast_const().cast(), call.output.ptr.cast(), call.root.unwrap_or(0) as c_int);
        let dtype = data_type(call.input.dtype, library.version).unwrap_or(BYTES);
        let (input, output) = (call.input.bytes(), call.output.bytes());
        // SAFETY: validation gave each buffer the length that NCCL's function expects, in its in-place form if any.
        unsafe {
            match (call.operation, api.gather, api.scatter, api.all_to_all) {
                // On one rank every reduction is the same. From 2.19 to 2.29.3, NCCL's kernel for a factor loses the
                // last elements unless they divide evenly among its blocks of 16 KiB, so the remainder gets a call of
                // its own.
                _ if ranks == 1 && call.factor.is_some() => Grouped::run(api, target, |calls| {
                    let (input, output) = self.offsets.cut(call, ranks);
                    let (input, output) = (input.get(0), output.get(0));
                    let whole = input.len - input.len % (16 << 10);
                    for (start, len) in [(0, whole), (whole, input.len - whole)].into_iter().filter(|part| part.1 > 0) {
                        let (from, to) = (input.window(start, len).ptr.cast(), output.window(start, len).ptr.cast());
                        let count = len / call.input.dtype.size();
                        calls.add(|api, comm, stream| (api.all_reduce)(from, to, count, dtype, op, comm, stream));
                    }
                }),
                (Batch, ..) => Grouped::run(api, target, |calls| {
                    for transfer in call.transfers.iter() {
                        calls.transfer(transfer.is_send, transfer.region.into(), transfer.peer.unwrap_or(rank));
                    }
                }),
                _ if input == 0 && output == 0 => Code::SUCCESS,
                (Broadcast, ..) => (api.broadcast)(from, to, input, BYTES, root, comm, stream),
                (AllReduce, ..) => (api.all_reduce)(from, to, call.input.len, dtype, op, comm, stream),
                (Reduce, ..) => (api.reduce)(from, to, call.input.len, dtype, op, root, comm, stream),
                (ReduceScatter, ..) => (api.reduce_scatter)(from, to, call.output.len, dtype, op, comm, stream),
                (AllGather, ..) => (api.all_gather)(from, to, input, BYTES, comm, stream),
                (Gather, Some(gather), ..) => gather(from, to, input, BYTES, root, comm, stream),
                (Scatter, _, Some(scatter), _) => scatter(from, to, output, BYTES, root, comm, stream),
                (AllToAll, _, _, Some(all_to_all)) => all_to_all(from, to, input / ranks, BYTES, comm, stream),
                (ReduceScatterV, ..) => Grouped::run(api, target, |calls| {
                    let (input, _) = self.offsets.cut(call, ranks);
                    for (owner, block) in
                        (0..ranks).map(|owner| (owner, input.get(owner))).filter(|(_, block)| block.len > 0)
                    {
                        // Only the owner's output is used, but an old release wants some valid address from all.
                        let (count, to) =
                            (block.len / call.input.dtype.size(), if owner == rank { to } else { block.ptr.cast() });
                        calls.add(|api, comm, stream| {
                            (api.reduce)(block.ptr.cast(), to, count, dtype, op, owner as c_int, comm, stream)
                        });
                    }
                }),
                (Scan | ExclusiveScan | Barrier | Synchronize | Split | SharedBuffer | Grow, ..) => {
                    unreachable!("it takes the host's route")
                }
                (AllGatherV | Gather | GatherV | Scatter | ScatterV | AllToAll | AllToAllV, ..) => {
                    Grouped::run(api, target, |calls| {
                        let (input, output) = self.offsets.cut(call, ranks);
                        let is_in_place = |peer| peer == rank && input.get(rank).ptr == output.get(rank).ptr;
                        for peer in (0..ranks).filter(|&peer| !is_in_place(peer)) {
                            if Pattern::of(call, rank, ranks).destinations.contains(&peer) {
                                calls.transfer(true, input.get(peer), peer);
                            }
                            if Pattern::of(call, rank, ranks).sources.contains(&peer) {
                                calls.transfer(false, output.get(peer), peer);
                            }
                        }
                    })
                }
            }
        }
    }
}
