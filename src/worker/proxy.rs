//! The communicator that a worker's calls see. The real one has lent its channel out, so batches go through that.

use std::sync::mpsc;

use super::commands::Posting;
use super::errors::check_stream;
use super::poster::Poster;
use super::withdrawal::Receipt;
use crate::comm::call::Call;
use crate::comm::communicator::Communicator;
use crate::comm::group::Group;
use crate::types::error::Result;
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

pub(super) struct Proxy<'a> {
    pub inner: &'a mut dyn Communicator,
    pub poster: &'a Poster,
}

impl Communicator for Proxy<'_> {
    fn group(&self) -> &Group {
        self.inner.group()
    }

    fn run_together(&mut self, calls: Vec<Call<'_, '_>>) -> Result<()> {
        match calls.iter().all(|call| call.operation.is_collective() && check_stream(call.place()).is_ok()) {
            true => self.inner.run_together(calls),
            false => calls.into_iter().try_for_each(|call| self.run(call)),
        }
    }

    unsafe fn execute(&mut self, call: Call<'_, '_>) -> Result<()> {
        check_stream(call.place())?;
        let is_posted = self.poster.has_channel && !self.poster.leaves_to_communicator(call.place());
        if call.operation != Operation::Batch || !is_posted {
            // SAFETY: the call came from `run` with the same group.
            return unsafe { self.inner.execute(call) };
        }
        self.poster.admit(call.transfers.len())?;
        let (sender, outcomes) = mpsc::channel();
        let posting = |(index, transfer): (usize, &Transfer<'_>)| {
            let sender = sender.clone();
            let finish = Box::new(move |outcome| drop(sender.send((index, outcome))));
            // SAFETY: this function outlasts the transfer's use, as explained below.
            Posting { transfer: unsafe { transfer.detached() }, timeout: call.timeout, finish }
        };
        // SAFETY: they are validated and admitted, and collecting the outcomes ends only when every `finish` is gone.
        unsafe { self.poster.post(call.transfers.iter().enumerate().map(posting)) };
        drop(sender);
        outcomes.into_iter().collect::<Vec<_>>().into_iter().try_for_each(|(index, outcome)| {
            let transfer = &mut call.transfers[index];
            outcome.map(|Receipt { peer, .. }| transfer.source = Some(peer).filter(|_| !transfer.is_send))
        })
    }
}
