//! [`Fallback`], which runs the executor over the sends and receives of a backend in another crate.

use crate::bootstrap::config::Config;
use crate::coll::compute::HostCompute;
use crate::coll::{Executor, Header, Piece, Round, Transport, Window};
use crate::comm::blocks::Span;
use crate::comm::call::Call;
use crate::comm::group::Group;
use crate::group::context::Waiter;
use crate::types::error::{Result, error};
use crate::types::operation::Operation;
use crate::types::transfer::Transfer;

/// Lowers every collective on host memory to batches of transfers, so that a small [`Backend`](crate::Backend) has
/// only one kind of call to handle. The results, and the detection of mismatches, are those of the `tcp` backend.
pub struct Fallback {
    executor: Executor,
    compute: HostCompute,
    lists: BatchLists,
}

/// The lists that each round fills, which are kept so that a round allocates nothing.
#[derive(Default)]
struct BatchLists {
    /// The list is empty between rounds, so no transfer in it really has to be `'static`.
    transfers: Vec<Transfer<'static>>,
    headers: Vec<Header>,
}

impl Fallback {
    /// Makes the fallback for one communicator.
    pub fn new(group: &Group, config: &Config) -> Self {
        Self {
            executor: Executor::new(config, group),
            compute: HostCompute::new(&group.context),
            lists: BatchLists::default(),
        }
    }

    /// Carries out any call through `batch`, which has to complete all the transfers that it is given, matching them
    /// by [`Transfer::key`], and to wait only through the [`Waiter`].
    ///
    /// # Safety
    /// `call` and `group` must be those of the current [`Communicator::execute`](crate::Communicator::execute).
    pub unsafe fn execute<F>(&mut self, group: &Group, call: Call<'_, '_>, mut batch: F) -> Result<()>
    where
        F: FnMut(&mut [Transfer<'_>], &mut Waiter<'_>) -> Result<()>,
    {
        if !call.place().is_host() {
            return Err(error!(
                Unsupported,
                "the {} backend takes host memory only, not {:?}",
                group.backend(),
                call.place()
            ));
        }
        match call.operation {
            Operation::Synchronize => Ok(()),
            Operation::Batch => batch(call.transfers, &mut group.waiter()),
            // SAFETY: the caller promises a validated call, and it is a collective on host memory.
            _ => unsafe {
                self.executor.run(
                    &mut Batches { batch, lists: &mut self.lists },
                    &mut self.compute,
                    &group.context,
                    &call,
                )
            },
        }
    }
}

/// A [`Transport`] that hands each round to a backend's `batch` function.
struct Batches<'a, F> {
    batch: F,
    lists: &'a mut BatchLists,
}

impl<F: FnMut(&mut [Transfer<'_>], &mut Waiter<'_>) -> Result<()>> Batches<'_, F> {
    /// # Safety
    /// As for [`Transport::exchange`].
    unsafe fn run(
        &mut self,
        waiter: &mut Waiter<'_>,
        sends: impl Iterator<Item = (usize, Span)>,
        recvs: impl Iterator<Item = (usize, Span)>,
    ) -> Result<()> {
        let transfers = &mut self.lists.transfers;
        transfers.clear();
        let spans = sends.map(|send| (send, true)).chain(recvs.map(|recv| (recv, false)));
        // SAFETY: the spans are valid until we return, and `batch` cannot keep a transfer, whatever its lifetime says.
        transfers.extend(
            spans.map(|((peer, span), is_send)| unsafe { Transfer::of_piece(span.ptr, span.len, is_send, peer) }),
        );
        let result = if transfers.is_empty() { Ok(()) } else { (self.batch)(transfers, waiter) };
        transfers.clear();
        result
    }
}

impl<F: FnMut(&mut [Transfer<'_>], &mut Waiter<'_>) -> Result<()>> Transport for Batches<'_, F> {
    const SEGMENT: usize = 1 << 20;
    const ROUND_TRIPS: u32 = 0;

    // Headers go in a batch of their own, so that the backend is never handed a pair of unequal lengths.
    unsafe fn exchange(&mut self, waiter: &mut Waiter<'_>, window: Window<'_>) -> Result<()> {
        let Round { sends, recvs } = &window.rounds[window.oldest];
        let header_span = |header: *const Header| Span { ptr: header.cast_mut().cast(), len: size_of::<Header>() };
        self.lists.headers.resize(recvs.len(), Header::default());
        let received_headers = self.lists.headers.as_mut_ptr();
        let outgoing = sends.iter().map(|piece| (piece.peer, header_span(&piece.header)));
        let incoming = recvs
            .iter()
            .enumerate()
            .map(|(index, piece)| (piece.peer, header_span(received_headers.wrapping_add(index))));
        // SAFETY: the headers of `sends` are only read, and each of `recvs` is received into an entry of its own.
        unsafe { self.run(waiter, outgoing, incoming) }?;
        for (piece, received) in recvs.iter().zip(&self.lists.headers) {
            piece.header.check(received, piece.peer, waiter.context())?;
        }
        let body = |piece: &Piece| (piece.span.len > 0).then_some((piece.peer, piece.span));
        // SAFETY: the caller promises that the spans are valid, and that those of `recvs` overlap no other.
        unsafe { self.run(waiter, sends.iter().filter_map(body), recvs.iter().filter_map(body)) }
    }
}

impl std::fmt::Debug for Fallback {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fallback").finish_non_exhaustive()
    }
}
