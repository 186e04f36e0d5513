//! The `compare_calls` setting. The vendor's library compares nothing, so the ranks do it first, on the host.

use crate::blocks::OffsetTables;
use crate::buffer::{Buf, BufMut, Contents};
use crate::call::Call;
use crate::communicator::Communicator;
use crate::engine::lengths::Lengths;
use crate::error::{Result, error};
use crate::logical_type::TypeCode;
use crate::operation::Operation;
use crate::transfer::Transfer;

pub(super) struct Comparer {
    offsets: OffsetTables,
    lengths: Lengths,
    /// For batches, since the host communicator's own may be on loan to a channel.
    spare: Box<dyn Communicator>,
}

impl Comparer {
    pub fn new(spare: Box<dyn Communicator>) -> Self {
        Self { offsets: OffsetTables::new(spare.size()), lengths: Lengths::new(spare.size()), spare }
    }

    /// Whatever the host sends now carries the signature of `call`, which has been validated.
    pub fn compare(&mut self, host: &mut dyn Communicator, call: &Call<'_, '_>) -> Result<()> {
        let group = host.group().sibling();
        self.spare.group().recall(group.snapshot());
        let host: &mut dyn Communicator = if call.operation == Operation::Batch { &mut *self.spare } else { host };
        // SAFETY: each of these calls is valid as it stands, and the host has not failed.
        let mut run = |call: Call<'_, '_>| unsafe { host.execute(call) };
        match call.operation {
            Operation::Batch => compare_transfers(call.transfers, group.rank(), run),
            operation if operation.is_irregular() => {
                self.lengths.agree(&group, call, self.offsets.cut(call, group.size()), run).map(drop)
            }
            _ => run(Call::barrier()),
        }
    }
}

fn compare_transfers(
    transfers: &[Transfer<'_>],
    rank: usize,
    run: impl FnOnce(Call<'_, '_>) -> Result<()>,
) -> Result<()> {
    let describe = |transfer: &Transfer<'_>| [transfer.region.len as u64, transfer.region.declared.0.into()];
    let mut descriptions: Vec<_> = transfers.iter().map(describe).collect();
    let mirror = |(transfer, words): (&Transfer<'_>, _)| {
        let (peer, words): (_, &mut [u64; 2]) = (transfer.peer.unwrap_or(rank), words);
        let mut mirror = if transfer.is_send {
            Transfer::send(Buf::new(words), peer)
        } else {
            Transfer::recv(BufMut::new(words), peer)
        };
        mirror.key = Transfer::COLLECTIVE_KEY;
        mirror
    };
    run(Call::batch(&mut transfers.iter().zip(&mut descriptions).map(mirror).collect::<Vec<_>>()))?;
    let Some((ours, &[elements, code])) =
        transfers.iter().zip(&descriptions).find(|(ours, theirs)| describe(ours) != **theirs)
    else {
        return Ok(());
    };
    let (peer, expected) = (ours.peer.unwrap_or(rank), ours.region.contents());
    let sent = Contents { declared: TypeCode(code as u8), elements };
    Err(error!(Mismatch by peer, "ranks disagree: rank {peer} sent ({sent}), but rank {rank} expected ({expected})"))
}
