//! The methods of a worker that queue a collective.

use std::time::Duration;

use super::{OwnedBuffer, Request, Worker};
use crate::types::buffer::Io;
use crate::types::dtype::ReduceOp;

fn io<'a>((input, output): &'a mut (impl OwnedBuffer, impl OwnedBuffer)) -> Io<'a> {
    Io::from_bufs(input.as_buf(), output.as_buf_mut())
}

/// Each request gives its buffers back. For any other form of a collective, use [`submit`](Self::submit).
impl Worker {
    /// Queues [`Communicator::broadcast`](crate::Communicator::broadcast).
    pub fn broadcast<B: OwnedBuffer>(&self, buffer: B, root: usize) -> Request<B> {
        self.submit(buffer, move |comm, buffer| comm.broadcast(buffer.as_buf_mut(), root))
    }

    /// Queues [`Communicator::all_reduce`](crate::Communicator::all_reduce), in place.
    pub fn all_reduce<B: OwnedBuffer>(&self, buffer: B, op: ReduceOp) -> Request<B> {
        self.submit(buffer, move |comm, buffer| comm.all_reduce(buffer.as_buf_mut().into(), op))
    }

    /// Queues [`Communicator::reduce`](crate::Communicator::reduce), in place.
    pub fn reduce<B: OwnedBuffer>(&self, buffer: B, op: ReduceOp, root: usize) -> Request<B> {
        self.submit(buffer, move |comm, buffer| comm.reduce(buffer.as_buf_mut().into(), op, root))
    }

    /// Queues [`Communicator::reduce_scatter`](crate::Communicator::reduce_scatter).
    pub fn reduce_scatter<B: OwnedBuffer>(&self, input: B, output: B, op: ReduceOp) -> Request<(B, B)> {
        self.submit((input, output), move |comm, buffers| comm.reduce_scatter(io(buffers), op))
    }

    /// Queues [`Communicator::all_gather`](crate::Communicator::all_gather).
    pub fn all_gather<B: OwnedBuffer>(&self, input: B, output: B) -> Request<(B, B)> {
        self.submit((input, output), |comm, buffers| comm.all_gather(io(buffers)))
    }

    /// Queues [`Communicator::gather`](crate::Communicator::gather).
    pub fn gather<B: OwnedBuffer>(&self, input: B, output: B, root: usize) -> Request<(B, B)> {
        self.submit((input, output), move |comm, buffers| comm.gather(io(buffers), root))
    }

    /// Queues [`Communicator::scatter`](crate::Communicator::scatter).
    pub fn scatter<B: OwnedBuffer>(&self, input: B, output: B, root: usize) -> Request<(B, B)> {
        self.submit((input, output), move |comm, buffers| comm.scatter(io(buffers), root))
    }

    /// Queues [`Communicator::all_to_all`](crate::Communicator::all_to_all).
    pub fn all_to_all<B: OwnedBuffer>(&self, input: B, output: B) -> Request<(B, B)> {
        self.submit((input, output), |comm, buffers| comm.all_to_all(io(buffers)))
    }

    /// Queues [`Communicator::barrier`](crate::Communicator::barrier).
    pub fn barrier(&self) -> Request<()> {
        self.submit((), |comm, ()| comm.barrier())
    }

    /// Queues [`Communicator::synchronize`](crate::Communicator::synchronize).
    pub fn synchronize(&self) -> Request<()> {
        self.submit((), |comm, ()| comm.synchronize())
    }

    /// Queues [`Communicator::split`](crate::Communicator::split), and puts the new communicator on a worker of its own.
    pub fn split(&self, color: Option<u32>, key: i64) -> Request<Option<Self>, ()> {
        self.queue((), move |comm, ()| comm.split(color, key)?.map(Self::new).transpose(), |(), child| child)
    }

    /// Queues [`Communicator::shrink`](crate::Communicator::shrink), and puts the new communicator on a worker of its own.
    pub fn shrink(&self, exclude: &[usize]) -> Request<Self, ()> {
        let exclude = exclude.to_vec();
        self.queue((), move |comm, ()| Self::new(comm.shrink(&exclude)?), |(), child| child)
    }

    /// Queues [`Communicator::grow`](crate::Communicator::grow), and puts the new communicator on a worker of its own.
    pub fn grow(&self, wait: Duration) -> Request<Option<Self>, ()> {
        self.queue((), move |comm, ()| comm.grow(wait)?.map(Self::new).transpose(), |(), child| child)
    }
}
