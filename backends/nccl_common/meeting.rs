//! Waits for the peers of a call before the vendor sees it, where the vendor would block for them itself.
//!
//! It connects ranks in their first collective, and in their first transfer in each direction. A wait in there cannot be
//! interrupted, and ending it takes an abort from another thread.

use super::watch::Watch;
use crate::comm::call::Call;
use crate::group::context::Context;
use crate::types::error::Result;
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

pub(super) struct Meetings {
    /// The `compare_calls` setting.
    waits_always: bool,
    has_met_all: bool,
    /// For each rank: whether this one has received from it, and sent to it.
    has_met: Vec<[bool; 2]>,
}

impl Meetings {
    pub fn new(ranks: usize, waits_always: bool) -> Self {
        Self { waits_always, has_met_all: false, has_met: vec![[false; 2]; ranks] }
    }

    /// The peer and the direction of a transfer that has to wait. The vendor is not told of an empty one.
    fn needed_by(&self, transfer: &Transfer<'_>) -> Option<(usize, bool)> {
        let (peer, is_send) = (transfer.peer?, transfer.is_send);
        let is_first = transfer.region.len > 0 && !self.has_met[peer][usize::from(is_send)];
        (is_first || self.waits_always).then_some((peer, is_send))
    }

    /// `call` must be in the ledger, with this number.
    #[inline]
    pub fn await_peers(&mut self, watch: &Watch, context: &Context, call: &Call<'_, '_>, number: u64) -> Result<()> {
        let is_collective = call.operation != Operation::Batch;
        let needed = || call.transfers.iter().filter_map(|transfer| self.needed_by(transfer));
        if if is_collective { self.has_met_all && !self.waits_always } else { needed().next().is_none() } {
            return Ok(());
        }
        watch.update_ledger(|ledger| ledger.hurry());
        watch.wait(context, || {
            let ledger = watch.comparer.ledger();
            Ok(if is_collective {
                ledger.has_verified(number)
            } else {
                needed().all(|(peer, is_send)| ledger.is_matched(peer, is_send))
            })
        })?;
        self.has_met_all |= is_collective;
        for transfer in call.transfers.iter() {
            if let Some((peer, is_send)) = self.needed_by(transfer) {
                self.has_met[peer][usize::from(is_send)] = true;
            }
        }
        Ok(())
    }
}
