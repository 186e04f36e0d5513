//! A worker's sends and receives.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::buffer::InFlight;
use super::commands::Submission;
use super::dropped::Completion;
use super::errors::{cancelled, check_stream};
use super::request::Unclaimed;
use super::{Failed, OwnedBuffer, Request, Shared, Worker};
use crate::comm::communicator::Communicator;
use crate::comm::validate::check_transfer;
use crate::group::context::check_process;
use crate::types::error::{Result, error};
use crate::types::transfer::Transfer;

/// The result of a transfer: its buffer alone, or its buffer and the peer.
trait Outcome<B>: Send + 'static {
    fn new(buffer: B, peer: usize) -> Self;
    fn buffer(&self) -> &B;
}

impl<B: OwnedBuffer> Outcome<B> for B {
    fn new(buffer: B, _: usize) -> Self {
        buffer
    }

    fn buffer(&self) -> &B {
        self
    }
}

impl<B: OwnedBuffer> Outcome<B> for (B, usize) {
    fn new(buffer: B, peer: usize) -> Self {
        (buffer, peer)
    }

    fn buffer(&self) -> &B {
        &self.0
    }
}

/// Posted transfers. A receive matches the earliest message from its peer that has the same tag, whether that was
/// posted or sent by a blocking call. A rank may also send to itself.
///
/// NCCL and RCCL cannot post device buffers. There, such a transfer takes its turn among the collectives, and a tag
/// other than 0 or `recv_any` is `Unsupported`. Dropping an awaited receive after its turn has come aborts the
/// communicator there.
impl Worker {
    /// Sends `buffer` to rank `to`. A large one stays here until that rank asks for it, and holds up no other.
    pub fn send<B: OwnedBuffer>(&self, buffer: B, to: usize, tag: u32) -> Request<B> {
        self.post(buffer, move |buffer| Transfer::send(buffer.as_buf(), to).tag(tag))
    }

    /// Fills `buffer` from rank `from`, which must send just as many elements of the same type.
    pub fn recv<B: OwnedBuffer>(&self, buffer: B, from: usize, tag: u32) -> Request<B> {
        self.post(buffer, move |buffer| Transfer::recv(buffer.as_buf_mut(), from).tag(tag))
    }

    /// Fills `buffer` from whichever other rank sends first, and gives that rank too.
    pub fn recv_any<B: OwnedBuffer>(&self, buffer: B, tag: u32) -> Request<(B, usize), B> {
        self.post(buffer, move |buffer| Transfer::recv_any(buffer.as_buf_mut()).tag(tag))
    }

    fn post<B: OwnedBuffer, T: Outcome<B>>(
        &self,
        buffer: B,
        describe: impl for<'a> Fn(&'a mut B) -> Transfer<'a> + Send + 'static,
    ) -> Request<T, B> {
        let Shared { posted, control, .. } = &*self.shared;
        // SAFETY: the transfer is not used after a refusal, nor once the progress thread has called `finish`.
        let (in_flight, transfer) = unsafe { InFlight::new(buffer, &describe) };
        let is_send = transfer.is_send;
        if posted.leaves_to_communicator(transfer.region.place) {
            return self.queue_transfer(in_flight.take_back(), describe, is_send);
        }
        let (mut request, promise) = Request::new();
        let finish: Box<dyn FnOnce(_) + Send> = Box::new(move |outcome: Result<Completion>| {
            let outcome = match outcome.inspect(|&completion| promise.set_completion(completion)) {
                Ok(completion) => Ok(T::new(in_flight.take_back(), completion.peer)),
                Err(error) => Err(Failed::new(error, in_flight.take_back())),
            };
            promise.complete(outcome);
        });
        let checked = check_process(control.node.owner_process).and_then(|()| check_transfer(&transfer, self.size()));
        if let Err(refusal) = checked.and_then(|()| check_stream(transfer.region.place)).and_then(|()| posted.admit(1))
        {
            finish(Err(refusal));
            return request;
        }
        // SAFETY: the transfer is validated and admitted, and `finish` owns the buffer.
        let handle = unsafe { posted.post(iter::once(Submission { transfer, timeout: None, finish })) };
        request.handle = Some(handle.clone());
        if !is_send {
            request.on_drop = Some(Box::new(move |unclaimed: Unclaimed<T, B>| {
                handle.drop_recv(Box::new(|put_back| {
                    unclaimed
                        .take()
                        .map_or(Ok(()), |(outcome, completion)| put_back(outcome.buffer().as_buf(), completion))
                }));
            }));
        }
        request
    }

    /// Queues a transfer as a call, for memory that the channel does not carry. The message of a dropped receive cannot
    /// be put back then, so dropping one that has begun aborts the communicator.
    fn queue_transfer<B: OwnedBuffer, T: Outcome<B>>(
        &self,
        buffer: B,
        describe: impl for<'a> Fn(&'a mut B) -> Transfer<'a> + Send + 'static,
        is_send: bool,
    ) -> Request<T, B> {
        // This is set when the call starts or when the request is dropped, whichever comes first.
        let is_decided = Arc::new(AtomicBool::new(false));
        let was_dropped = Arc::clone(&is_decided);
        let call = move |communicator: &mut dyn Communicator, buffer: &mut B| {
            if was_dropped.swap(true, Ordering::Relaxed) {
                return Err(cancelled());
            }
            let mut transfers = [describe(buffer)];
            communicator.batch(&mut transfers).map(|()| transfers[0].source.or(transfers[0].peer).unwrap_or(0))
        };
        let (mut request, control) = (self.queue(buffer, call, T::new), Arc::downgrade(&self.shared.control));
        if !is_send {
            request.on_drop = Some(Box::new(move |unclaimed| {
                let has_begun = is_decided.swap(true, Ordering::Relaxed) && !unclaimed.has_failed();
                if let Some(control) = control.upgrade().filter(|_| has_begun) {
                    let rank = control.health.rank;
                    control.abort(error!(Aborted by rank, "rank {rank} dropped a receive that cannot be cancelled"));
                }
            }));
        }
        request
    }
}
