//! Compares the ranks' device calls, which the vendor's library does not. No call waits for that: the caller only notes
//! what it has enqueued, and the control threads swap those notes.

mod entry;
mod ledger;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, MutexGuard};

pub(super) use self::entry::{Describer, Form};
pub(super) use self::ledger::Ledger;
use crate::bootstrap::net::{decode, encode};
use crate::group::control::{Control, Protocol};
use crate::platform::sync::lock;
use crate::types::error::{Result, error};

pub(super) struct Comparer(Mutex<Ledger>);

impl Comparer {
    /// Every rank must have done this before any makes a call.
    pub fn start(control: &Control) -> Arc<Self> {
        let ledger = Ledger::new(control.health.rank, control.hosts.len());
        let comparer = Arc::new(Self(Mutex::new(ledger)));
        control.set_protocol(Arc::clone(&comparer) as _);
        comparer
    }

    #[inline]
    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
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
        let reports = self.ledger().step(received)?;
        Ok(reports.iter().map(|(peer, report)| (*peer, encode(report))).collect())
    }
}
