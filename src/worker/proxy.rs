//! The communicator that a worker's calls see. The real one has handed its channel to the progress thread, so batches
//! of transfers are posted there.

use std::sync::mpsc;

use super::commands::Submission;
use super::dropped::Completion;
use super::errors::check_stream;
use super::posted::PostedTransfers;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::types::error::{Error, Result};
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

pub(super) struct Proxy<'a> {
    pub inner: &'a mut dyn Communicator,
    pub posted: &'a PostedTransfers,
}

impl Communicator for Proxy<'_> {
    fn group(&self) -> &Group {
        self.inner.group()
    }

    fn abandon(&mut self, cause: &Error) {
        self.inner.abandon(cause);
    }

    fn run_together(&mut self, calls: Vec<Call<'_, '_>>) -> Result<()> {
        match calls.iter().all(|call| call.operation.is_collective() && check_stream(call.place()).is_ok()) {
            true => self.inner.run_together(calls),
            false => calls.into_iter().try_for_each(|call| self.run(call)),
        }
    }

    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        check_stream(call.place())?;
        let is_posted = self.posted.has_channel && !self.posted.leaves_to_communicator(call.place());
        if call.operation != Operation::Batch || !is_posted {
            // SAFETY: the call came from `run` with the same group.
            return unsafe { self.inner.execute(call) };
        }
        self.posted.admit(call.transfers.len())?;
        let (sender, outcomes) = mpsc::channel();
        let submission = |(index, transfer): (usize, &Transfer<'_>)| {
            let sender = sender.clone();
            let finish = Box::new(move |outcome| drop(sender.send((index, outcome))));
            // SAFETY: this function outlasts the transfer's use, as explained below.
            Submission { transfer: unsafe { transfer.detached() }, timeout: call.timeout, finish }
        };
        // SAFETY: the transfers are validated and admitted. Their buffers stay borrowed while the outcomes are
        // collected, which ends only when every `finish` has been called or dropped.
        unsafe { self.posted.post(call.transfers.iter().enumerate().map(submission)) };
        drop(sender);
        outcomes.into_iter().collect::<Vec<_>>().into_iter().try_for_each(|(index, outcome)| {
            let transfer = &mut call.transfers[index];
            outcome.map(|Completion { peer, count, .. }| {
                transfer.source = Some(peer).filter(|_| !transfer.is_send);
                transfer.fit_to(count.unwrap_or(usize::MAX));
            })
        })
    }
}
