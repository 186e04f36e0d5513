//! What ranks have to agree on about a device call.

use serde::{Deserialize, Serialize};

use crate::backends::nccl_common::enqueue::Route;
use crate::comm::blocks::OffsetTables;
use crate::comm::call::Call;
use crate::comm::pattern::Pattern;
use crate::group::context::Context;
use crate::group::control;
use crate::types::buffer::Contents;
use crate::types::error::{Error, error};
use crate::types::logical_type::TypeCode;
use crate::types::signature::Signature;

/// How a collective is launched. Its signature leaves this out, but NCCL's choice of algorithm depends on it.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LaunchOptions {
    /// How many more calls are launched together with this one.
    pub calls_after: usize,
    pub is_premultiplied: bool,
}

/// A collective, as ranks compare it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Collective {
    pub signature: Signature,
    pub options: LaunchOptions,
}

/// A transfer, or a block of a collective whose lengths no signature covers.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Message {
    pub declared: u8,
    pub elements: u64,
    /// The sequence number of the latest collective that is made of sends and receives. NCCL matches those and the
    /// program's own transfers by their order alone, so both ends have to agree on that order.
    pub last_p2p_collective: u64,
    /// Whether this is a block of a collective, rather than a transfer.
    pub is_block: bool,
}

/// One thing that a call adds to the log. A send and a receive have the peer's rank.
#[derive(Clone, Copy)]
pub(crate) enum Entry {
    Collective(Collective),
    Send(usize, Message),
    Receive(usize, Message),
}

impl Collective {
    pub fn mismatch(self, rank: usize, peer: usize, theirs: Self) -> Error {
        if self.signature != theirs.signature {
            return control::mismatch(rank, self.signature, peer, theirs.signature);
        }
        let describe = |LaunchOptions { calls_after, is_premultiplied }| {
            format!("{} a factor, and {calls_after} more calls", if is_premultiplied { "with" } else { "without" })
        };
        let (call, ours, theirs) = (self.signature, describe(self.options), describe(theirs.options));
        error!(Mismatch by peer, "ranks disagree in {call}: rank {rank} made it {ours} together with it, but rank {peer} {theirs}")
    }
}

impl Message {
    /// Returns the error for a receiver that expected `self`, where `peer` has sent `sent`.
    pub fn mismatch(self, rank: usize, peer: usize, sent: Self) -> Error {
        let contents = |message: Self| Contents { declared: TypeCode(message.declared), elements: message.elements };
        let (theirs, ours, sequence) =
            (contents(sent), contents(self), self.last_p2p_collective.max(sent.last_p2p_collective));
        if (self.last_p2p_collective, self.is_block) != (sent.last_p2p_collective, sent.is_block) {
            error!(Mismatch by peer, "ranks disagree on the order of collective #{sequence} and what rank {peer} sends to rank {rank}")
        } else if self.is_block && self.declared == sent.declared {
            let (sent, expected) = (sent.elements, self.elements);
            error!(Mismatch by peer, "ranks disagree in collective #{sequence}: rank {peer} sends {sent} elements, but rank {rank} expects {expected}")
        } else {
            error!(Mismatch by peer, "ranks disagree: rank {peer} sent ({theirs}), but rank {rank} expected ({ours})")
        }
    }
}

/// Turns calls into log entries.
pub(crate) struct Describer {
    offsets: OffsetTables,
    last_p2p_collective: u64,
}

impl Describer {
    pub fn new(ranks: usize) -> Self {
        Self { offsets: OffsetTables::new(ranks), last_p2p_collective: 0 }
    }

    /// Passes the entries of `call`, which must be the group's current call, to `record`. A collective comes after its
    /// blocks, so that it counts as agreed only once they have matched.
    #[inline]
    pub fn describe(
        &mut self,
        context: &Context,
        call: &Call<'_, '_>,
        options: LaunchOptions,
        mut record: impl FnMut(Entry),
    ) {
        let (rank, ranks, signature) = (context.rank(), context.size(), context.signature());
        let is_block = call.operation.is_collective();
        if is_block && Route::of(call.operation) == Route::Transfers {
            self.last_p2p_collective = signature.sequence();
        }
        let last_p2p_collective = self.last_p2p_collective;
        let message = |declared: TypeCode, len: usize| Message {
            declared: declared.0,
            elements: len as u64,
            last_p2p_collective,
            is_block,
        };
        for transfer in call.transfers.iter() {
            let make = if transfer.is_send { Entry::Send } else { Entry::Receive };
            if let Some(peer) = transfer.peer.filter(|&peer| peer != rank) {
                record(make(peer, message(transfer.region.declared, transfer.region.len)));
            }
        }
        if call.operation.is_irregular() {
            let (input, output) = self.offsets.cut(call, ranks);
            let block = |bytes: usize| message(call.input.declared, bytes / call.input.dtype.size());
            for peer in (0..ranks).filter(|&peer| peer != rank) {
                if Pattern::of(call, rank, ranks).destinations.contains(&peer) {
                    record(Entry::Send(peer, block(input.get(peer).len)));
                }
                if Pattern::of(call, rank, ranks).sources.contains(&peer) {
                    record(Entry::Receive(peer, block(output.get(peer).len)));
                }
            }
        }
        if is_block {
            record(Entry::Collective(Collective { signature, options }));
        }
    }
}
