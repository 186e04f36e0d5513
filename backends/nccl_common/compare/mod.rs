//! Compares the ranks' device calls to find mismatches, which NCCL does not do.
//!
//! No call waits for the comparison. The caller only has a [`Describer`] record what it has enqueued in the
//! [`CallLog`], and the control threads exchange those entries through the [`Comparer`].

mod call_log;
mod entry;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};

pub(super) use self::call_log::CallLog;
pub(super) use self::entry::{Describer, LaunchOptions};
use crate::bootstrap::net::{decode, encode};
use crate::group::control::{Control, Protocol};
use crate::platform::sync::lock;
use crate::types::error::{Result, error};

/// Shares the call log between the caller and the control thread, which runs it as a [`Protocol`].
pub(super) struct Comparer(Mutex<CallLog>);

impl Comparer {
    /// Registers a new comparer with the control thread. Every rank must have done this before any makes a call.
    pub fn start(control: &Control) -> Arc<Self> {
        let log = CallLog::new(control.health.rank, control.hosts.len());
        let comparer = Arc::new(Self(Mutex::new(log)));
        control.set_protocol(Arc::clone(&comparer) as _);
        comparer
    }

    #[inline]
    pub fn log(&self) -> MutexGuard<'_, CallLog> {
        lock(&self.0)
    }
}

impl Protocol for Comparer {
    fn step(&self, received: Option<(usize, &[u8])>) -> Result<Vec<(usize, Vec<u8>)>> {
        let read = |(peer, bytes)| {
            let malformed = || error!(Backend by peer, "rank {peer} sent a malformed control message");
            decode(bytes).map(|report| (peer, report)).ok_or_else(malformed)
        };
        let received = received.map(read).transpose()?;
        let reports = self.log().step(received)?;
        Ok(reports.iter().map(|(peer, report)| (*peer, encode(report))).collect())
    }
}
