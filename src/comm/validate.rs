//! The one place that checks a call's arguments. Backends trust every call that gets through.

use std::cell::Cell;
use std::ops::Range;

use crate::comm::call::Call;
use crate::types::buffer::{Contents, Region};
use crate::types::dtype::ReduceOp;
use crate::types::error::{Result, error, require};
use crate::types::layout::Layout;
use crate::types::logical_type::TypeCode;
use crate::types::operation::{Lengths, Operation, Shape};
use crate::types::signature::{self, Signature};
use crate::types::transfer::Transfer;

pub(crate) const MAX_BATCH: usize = 65_536;

impl Call<'_, '_> {
    /// Checks the arguments as [`run`](crate::Communicator::run) would on this rank of a group of `size`, and sends
    /// nothing. A program that queues calls can then report a mistake where it was made.
    ///
    /// ```
    /// # use anyccl::{BufMut, Call};
    /// assert!(Call::broadcast(BufMut::new(&mut [1u8]), 4).check(0, 4).is_err());
    /// ```
    pub fn check(mut self, rank: usize, size: usize) -> Result<()> {
        require!(rank < size, "the rank is {rank}; expected one below {size}");
        validate(&mut self, rank, size).map(drop)
    }
}

/// Checks a call and puts it in the form that backends expect. Returns a collective's signature.
#[inline]
pub(crate) fn validate(call: &mut Call<'_, '_>, rank: usize, size: usize) -> Result<Option<Signature>> {
    if call.coalesced_checksum != 0 {
        check_coalesced(call.operation)?;
    }
    call.factor.as_ref().map_or(Ok(()), |factor| check_factor(call, factor))?;
    if call.compression.is_some() || call.residual.is_some() {
        check_compression(call)?;
    }
    match call.operation {
        Operation::Synchronize => Ok(None),
        Operation::Batch => check_batch(call.transfers, rank, size).map(|()| None),
        other if other.is_collective() => check_collective(call, rank, size).map(Some),
        other => Err(error!(Unsupported, "nothing is known of the arguments of {other}")),
    }
}

/// Checks that `operation` may be coalesced. The signature has only one field for a root, a layout's counts or a list's
/// lengths, so a call can have only one of them.
#[cold]
fn check_coalesced(operation: Operation) -> Result<()> {
    let (shape, has_root) = (operation.shape(), operation.flow().has_root());
    require!(
        shape != Shape::NoBuffers && !has_root && shape.lengths().is_none_or(|lengths| lengths == Lengths::Equal),
        "the call is coalesced; expected that only of a collective with buffers, and with no root and no layout"
    );
    Ok(())
}

#[cold]
fn check_factor(call: &Call<'_, '_>, factor: &Region) -> Result<()> {
    let Region { dtype, declared, place, .. } = call.input;
    require!(
        call.op == Some(ReduceOp::Sum) && dtype.is_float() && dtype.size() > 1,
        "the call has a factor; expected that only of a sum of floats of 16 bits or more"
    );
    let (len, kind) = (factor.len, factor.declared);
    require!(
        len == 1 && kind == TypeCode::of(dtype),
        "the factor has {len} x {kind}; expected one {dtype}, for {declared}"
    );
    require!(
        factor.place.is_host() || factor.place == place,
        "the factor is in {:?}; expected host memory, or {place:?} like the input",
        factor.place
    );
    check_region(factor, "the factor")
}

#[cold]
fn check_compression(call: &Call<'_, '_>) -> Result<()> {
    use Operation::*;
    let compression = call.compression.ok_or_else(|| {
        error!(InvalidArgument, "the call has a residual; expected that only of a call that allows compression")
    })?;
    let Region { dtype, declared, .. } = call.input;
    require!(
        matches!(call.operation, AllReduce | Reduce | ReduceScatter | AllGather),
        "the call allows compression; expected that only of all_reduce, reduce, reduce_scatter or all_gather"
    );
    if let Some(op) = call.op {
        require!(matches!(op, ReduceOp::Sum | ReduceOp::Avg), "{op} cannot be compressed; expected sum or avg");
    }
    require!(
        compression.accepts(dtype) && declared.logical().is_none(),
        "{declared} cannot be compressed; expected f16, bf16, f32 or f64"
    );
    Ok(())
}

/// Checks a residual against the input and the output of a call that has been normalised.
#[cold]
fn check_residual(residual: &Region, input: &Region, output: &Region) -> Result<()> {
    let (ours, expected) = (residual.contents(), input.contents());
    require!(ours == expected, "the residual is {ours}; expected {expected}, like this rank's input");
    require!(residual.place.is_host(), "the residual is in {:?}; expected host memory", residual.place);
    require!(
        !residual.overlaps(input) && !residual.overlaps(output),
        "the residual overlaps the input or the output; expected them apart"
    );
    check_region(residual, "the residual")
}

fn check_collective(call: &mut Call<'_, '_>, rank: usize, size: usize) -> Result<Signature> {
    if let Some(root) = call.root {
        require!(root < size, "root is {root}; expected a rank below {size}");
    }
    let is_root = call.root.is_none_or(|root| root == rank);
    let Call { operation, input, output, input_layout, output_layout, in_place, .. } = call;
    // Out of place, a buffer that this rank ignores may be anything, so it is replaced before it can be checked.
    let nothing_like = |region: &Region| Region { len: 0, ..*region };
    let has_result = !operation.flow().sources(rank, size, call.root.unwrap_or(0)).is_empty();
    if !*in_place && !has_result {
        *output = nothing_like(input);
    } else if !*in_place && !is_root {
        *input = nothing_like(output);
    }
    check_region(input, "the input")?;
    check_region(output, "the output")?;
    let Region { dtype, declared, place, .. } = *input;
    require!(output.declared == declared, "the output is {}; expected {declared}, like the input", output.declared);
    require!(output.place == place, "the output is in {:?}; expected {place:?}, like the input", output.place);
    if let Some(op) = &mut call.op {
        if let Some(logical) = declared.logical() {
            *op = logical.lower(*op)?;
        }
        let op = *op;
        require!(op.accepts(dtype), "{op} cannot reduce {dtype}; expected an integer type");
    }

    let caller = Caller { rank, size, is_root, in_place: *in_place };
    let count = match operation.shape() {
        Shape::Gathers(_) => caller.check_gather_or_scatter(("output", output, output_layout), ("input", input))?,
        Shape::Scatters(_) => caller.check_gather_or_scatter(("input", input, input_layout), ("output", output))?,
        Shape::Exchanges(Lengths::Common | Lengths::Private) => {
            check_all_to_all_v((input, *input_layout), (output, *output_layout), rank, size)?;
            0
        }
        Shape::Whole if !has_result => {
            *output = nothing_like(input);
            input.len
        }
        shape @ (Shape::NoBuffers | Shape::Whole | Shape::Exchanges(Lengths::Equal)) => {
            let len = input.len;
            require!(output.len == len, "the output has {} elements; expected {len}, like the input", output.len);
            if shape.has_blocks().0 {
                require!(len % size == 0, "the input has {len} elements; expected a multiple of the {size} ranks");
            }
            check_disjoint(input, output, input.ptr == output.ptr)?;
            len
        }
    };
    *in_place = input.overlaps(output);

    let (count, detail) = match input_layout.or(*output_layout) {
        _ if operation.is_irregular() => (0, call.root.unwrap_or(0) as u32),
        Some(Layout { counts, .. }) => (count, signature::checksum(counts.iter().map(|&count| count as u64))),
        None => (count, call.root.map_or(call.coalesced_checksum, |root| root as u32)),
    };
    let signature = Signature::new(*operation, declared, call.op, count, detail).on_device(!place.is_host());
    let Some(compression) = call.compression else { return Ok(signature) };
    call.residual.as_ref().map_or(Ok(()), |residual| check_residual(residual, input, output))?;
    Ok(signature.compressed(compression))
}

#[inline(always)]
fn check_region(region: &Region, name: &str) -> Result<()> {
    let Region { ptr, len, dtype, declared, .. } = *region;
    if let Some(logical) = declared.logical() {
        let (holder, width) = (logical.dtype(), logical.width());
        require!(
            dtype == holder && len % width == 0,
            "{name} has {len} x {dtype}; expected {width} x {holder} for each {logical}"
        );
    }
    if len > 0 {
        require!(!ptr.is_null(), "{name} is a null pointer with {len} elements");
        require!(ptr.addr() & (dtype.size() - 1) == 0, "{name} is at {ptr:?}; expected an address aligned for {dtype}");
        require!(
            region.bytes() <= isize::MAX as usize,
            "{name} has {len} elements, which is more than memory can hold"
        );
    }
    Ok(())
}

#[inline(always)]
fn check_disjoint(input: &Region, output: &Region, as_if_in_place: bool) -> Result<()> {
    require!(
        as_if_in_place || !input.overlaps(output),
        "the input and the output overlap; expected them apart, or in place"
    );
    Ok(())
}

/// The rank that is making a collective, and how it makes it.
#[derive(Clone, Copy)]
struct Caller {
    rank: usize,
    size: usize,
    is_root: bool,
    in_place: bool,
}

impl Caller {
    /// Checks a gather or a scatter of any kind: the buffer `full` has a block for every rank, and `part` is this
    /// rank's block. Returns the count that all ranks share, which is that of one block, or with a layout, the sum of
    /// all.
    #[inline(always)]
    fn check_gather_or_scatter(
        self,
        (full_name, full, layout): (&str, &mut Region, &mut Option<Layout<'_>>),
        (part_name, part): (&str, &mut Region),
    ) -> Result<usize> {
        let Self { rank, size, is_root, in_place } = self;
        let has_full = is_root || in_place;
        let is_written = full_name == "output" || in_place || full.overlaps(part);
        let (own, count) = match *layout {
            Some(layout) if !has_full && layout.counts.is_empty() => (0..part.len, 0),
            Some(layout) => {
                let total = check_layout(layout, has_full.then_some(full.len), full_name, is_written, size)?;
                (block_of(layout, rank), total)
            }
            None if in_place => {
                let (len, count) = (full.len, full.len / size);
                require!(len % size == 0, "the buffer has {len} elements; expected a multiple of the {size} ranks");
                (rank * count..(rank + 1) * count, count)
            }
            None => {
                let (len, count) = (full.len, part.len);
                require!(
                    !has_full || count.checked_mul(size) == Some(len),
                    "the {full_name} has {len} elements; expected {}, which is the {part_name}'s {count} for each of {size} ranks",
                    count as u128 * size as u128
                );
                (if has_full { rank * count..(rank + 1) * count } else { 0..count }, count)
            }
        };
        if in_place {
            *part = full.part(own.clone());
        }
        require!(
            part.len == own.len(),
            "the {part_name} has {} elements; expected {}, this rank's count",
            part.len,
            own.len()
        );
        if is_root {
            check_disjoint(full, part, part.ptr == full.part(own).ptr)?;
        } else {
            (full.len, *layout) = (0, None);
        }
        Ok(count)
    }
}

fn block_of(layout: Layout<'_>, rank: usize) -> Range<usize> {
    // The offset of an empty block is not checked, so it must not be used.
    layout.blocks().nth(rank).filter(|block| !block.is_empty()).unwrap_or_default()
}

/// Checks a layout, against its buffer's length if that is given. Returns the sum of the counts.
fn check_layout(layout: Layout<'_>, len: Option<usize>, name: &str, is_written: bool, size: usize) -> Result<usize> {
    let Layout { counts, offsets } = layout;
    require!(counts.len() == size, "the {name} layout has {} counts; expected {size}, one for each rank", counts.len());
    let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
    let total = total.ok_or_else(|| error!(InvalidArgument, "the counts of the {name} layout overflow when added"))?;
    let Some(offsets) = offsets else {
        let len = len.unwrap_or(total);
        require!(len == total, "the {name} has {len} elements; expected {total}, the sum of its layout's counts");
        return Ok(total);
    };
    require!(
        offsets.len() == size,
        "the {name} layout has {} offsets; expected {size}, one for each rank",
        offsets.len()
    );
    let len = len.unwrap_or(usize::MAX - 1);
    let blocks = layout.blocks().enumerate().filter(|(rank, _)| counts[*rank] > 0);
    let (mut end, mut ascending) = (0, true);
    for (rank, block) in blocks.clone() {
        require!(
            block.end <= len,
            "block {rank} of the {name} is elements {block:?}; expected it within the {len} there are"
        );
        ascending &= block.start >= std::mem::replace(&mut end, block.end);
    }
    if is_written && !ascending {
        for (rank, block) in blocks.clone() {
            let mut earlier = blocks.clone().take_while(|(other, _)| *other < rank);
            if let Some((other, _)) = earlier.find(|(_, other)| other.start < block.end && block.start < other.end) {
                return Err(error!(
                    InvalidArgument,
                    "blocks {other} and {rank} of the {name} overlap; expected them apart"
                ));
            }
        }
    }
    Ok(total)
}

fn check_all_to_all_v(
    (input, send): (&Region, Option<Layout<'_>>),
    (output, recv): (&Region, Option<Layout<'_>>),
    rank: usize,
    size: usize,
) -> Result<()> {
    let (send, recv) = (send.unwrap_or(Layout::counts(&[])), recv.unwrap_or(Layout::counts(&[])));
    check_layout(send, Some(input.len), "input", false, size)?;
    check_layout(recv, Some(output.len), "output", true, size)?;
    let (sent, expected) = (send.counts[rank], recv.counts[rank]);
    require!(sent == expected, "this rank receives {expected} elements from itself; expected {sent}, as it sends");
    check_disjoint(input, output, input.ptr == output.ptr)?;
    let same = |(a, b): (Range<usize>, Range<usize>)| a == b || (a.is_empty() && b.is_empty());
    require!(
        !input.overlaps(output) || send.blocks().zip(recv.blocks()).all(same),
        "the send and receive layouts differ; expected them to be equal in place"
    );
    Ok(())
}

#[inline]
pub(crate) fn check_transfer(transfer: &Transfer<'_>, size: usize) -> Result<()> {
    match transfer.peer {
        Some(peer) => require!(peer < size, "the peer is {peer}; expected a rank below {size}"),
        None => require!(size > 1, "recv_any takes from another rank; expected a job of more than one"),
    }
    check_region(&transfer.region, "a buffer")
}

fn check_batch(transfers: &mut [Transfer<'_>], rank: usize, size: usize) -> Result<()> {
    require!(transfers.len() <= MAX_BATCH, "there are {} transfers; expected at most {MAX_BATCH}", transfers.len());
    // A transfer may be used again.
    for transfer in transfers.iter_mut() {
        (transfer.source, transfer.region.len) = (None, transfer.capacity.unwrap_or(transfer.region.len));
    }
    let mut names_self = false;
    for (index, Transfer { region, peer, .. }) in transfers.iter().enumerate() {
        check_transfer(&transfers[index], size)?;
        let place = transfers[0].region.place;
        require!(
            region.place == place,
            "transfer {index} is in {:?}; expected {place:?}, like the first",
            region.place
        );
        names_self |= *peer == Some(rank);
    }
    if names_self {
        check_pairs_on_self(transfers, rank)?;
    }
    require!(!has_overlapping_receive(transfers), "a buffer that is filled overlaps another; expected them apart");
    Ok(())
}

/// Gives `body` the sorted list of `items`. The list's memory is kept, so that a warm call allocates nothing.
fn with_sorted<T>(items: impl Iterator<Item = (u64, u64, bool)>, body: impl FnOnce(&[(u64, u64, bool)]) -> T) -> T {
    thread_local!(static LIST: Cell<Vec<(u64, u64, bool)>> = const { Cell::new(Vec::new()) });
    // A destructor may make a call after this thread's thread-local variables have been destroyed.
    let mut list = LIST.try_with(Cell::take).unwrap_or_default();
    list.clear();
    list.extend(items);
    list.sort_unstable();
    let result = body(&list);
    let _ = LIST.try_with(|kept| kept.set(list));
    result
}

/// Checks that each transfer between this rank and itself has a partner with the same contents. For each tag, the first
/// send goes with the first receive, and so on.
fn check_pairs_on_self(transfers: &[Transfer<'_>], rank: usize) -> Result<()> {
    let on_self = transfers.iter().zip(0..).filter(|(transfer, _)| transfer.peer == Some(rank));
    let first_fault = with_sorted(on_self.map(|(transfer, index)| (transfer.key, index, transfer.is_send)), |sorted| {
        let pairs = sorted.chunk_by(|one, other| one.0 == other.0).flat_map(|same_tag| {
            let side = |sends| same_tag.iter().filter(move |entry| entry.2 == sends).map(|entry| entry.1 as usize);
            let partners = |sends| side(sends).map(Some).chain(std::iter::repeat(None));
            side(true).zip(partners(false)).chain(side(false).zip(partners(true)))
        });
        let contents = |index: usize| transfers[index].region.contents();
        let takes = |recv: usize, send: usize| {
            let (room, message) = (contents(recv), contents(send));
            transfers[recv].capacity.is_some() && room.declared == message.declared && message.elements <= room.elements
        };
        let fits = |one, other| contents(one) == contents(other) || takes(one, other) || takes(other, one);
        pairs.filter(|&(index, partner)| !partner.is_some_and(|partner| fits(index, partner))).min()
    });
    let Some((index, partner)) = first_fault else { return Ok(()) };
    let Transfer { region, is_send, key, .. } = &transfers[index];
    let (this, other) = if *is_send { ("send to", "receive") } else { ("receive from", "send") };
    let list = |contents: Contents| format!("{} x {}", contents.count(), contents.declared);
    Err(match partner.map(|partner| (list(region.contents()), list(transfers[partner].region.contents()))) {
        Some((ours, theirs)) => {
            error!(InvalidArgument, "a {this} self has {ours}; expected {theirs}, like its {other}")
        }
        None => error!(InvalidArgument, "a {this} self with tag {key}; expected its {other} in the same batch"),
    })
}

/// Whether the buffer of a receive overlaps that of any other transfer. Rust's borrow rules prevent that, but callers
/// in other languages and raw buffers can do it.
fn has_overlapping_receive(transfers: &[Transfer<'_>]) -> bool {
    /// Up to this many transfers, comparing every pair is faster than sorting.
    const FEW: usize = 8;

    if transfers.len() <= FEW {
        let clash = |a: &Transfer<'_>, b: &Transfer<'_>| !(a.is_send && b.is_send) && a.region.overlaps(&b.region);
        return (1..transfers.len()).any(|at| transfers[..at].iter().any(|other| clash(other, &transfers[at])));
    }
    let extent = |Transfer { region, is_send, .. }: &Transfer<'_>| {
        (region.ptr.addr() as u64, region.ptr.addr().saturating_add(region.bytes()) as u64, !is_send)
    };
    with_sorted(transfers.iter().map(extent).filter(|(start, end, _)| start < end), |extents| {
        let (mut used_to, mut received_to) = (0, 0);
        extents.iter().any(|&(start, end, is_receive)| {
            let clashes = start < if is_receive { used_to } else { received_to };
            (used_to, received_to) = (used_to.max(end), if is_receive { end } else { received_to });
            clashes
        })
    })
}
