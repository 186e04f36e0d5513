//! Waits for the peers of a call before NCCL sees it, in the cases where NCCL would block for them itself.
//!
//! NCCL connects ranks lazily: in their first collective, and in their first transfer in each direction. A wait inside
//! NCCL cannot be interrupted, and ending it takes an abort from another thread.

use super::state::CommState;
use crate::comm::call::Call;
use crate::group::context::Context;
use crate::types::error::Result;
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

/// Which of NCCL's lazy connections this rank has made already.
pub(super) struct LazyConnections {
    /// The `compare_calls` setting, with which every call waits for its peers.
    waits_always: bool,
    /// Whether this rank has made a collective.
    has_made_collective: bool,
    /// For each rank, whether this rank has received from it, and whether it has sent to it.
    is_connected: Vec<[bool; 2]>,
}

impl LazyConnections {
    pub fn new(ranks: usize, waits_always: bool) -> Self {
        Self { waits_always, has_made_collective: false, is_connected: vec![[false; 2]; ranks] }
    }

    /// Returns the peer and the direction of `transfer` if it has to wait. NCCL is not told of an empty transfer, so
    /// that makes no connection.
    fn needed_by(&self, transfer: &Transfer<'_>) -> Option<(usize, bool)> {
        let (peer, is_send) = (transfer.peer?, transfer.is_send);
        let is_first = transfer.region.len > 0 && !self.is_connected[peer][usize::from(is_send)];
        (is_first || self.waits_always).then_some((peer, is_send))
    }

    /// Waits until the peers have made their sides of `call`, if it is the first of its kind. The call must be in the
    /// call log, with this `number`.
    #[inline]
    pub fn await_peers(
        &mut self,
        state: &CommState,
        context: &Context,
        call: &Call<'_, '_>,
        number: u64,
    ) -> Result<()> {
        let is_collective = call.operation != Operation::Batch;
        let needed = || call.transfers.iter().filter_map(|transfer| self.needed_by(transfer));
        if if is_collective { self.has_made_collective && !self.waits_always } else { needed().next().is_none() } {
            return Ok(());
        }
        state.update_log(|log| log.request_verification());
        state.wait(context, || {
            let log = state.comparer.log();
            Ok(if is_collective {
                log.has_verified(number)
            } else {
                needed().all(|(peer, is_send)| log.is_matched(peer, is_send))
            })
        })?;
        self.has_made_collective |= is_collective;
        for transfer in call.transfers.iter() {
            if let Some((peer, is_send)) = self.needed_by(transfer) {
                self.is_connected[peer][usize::from(is_send)] = true;
            }
        }
        Ok(())
    }
}
