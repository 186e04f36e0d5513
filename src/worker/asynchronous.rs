//! [`AsyncCommunicator`], which offers a worker's methods as a trait object.

use std::future::Future;
use std::pin::Pin;
use std::time::Duration;

use async_trait::async_trait;

use super::{Failed, OwnedBuffer, Worker};
use crate::comm::communicator::Communicator;
use crate::group::context::AbortHandle;
use crate::types::dtype::ReduceOp;
use crate::types::error::Result;

pub trait Sealed {}

impl Sealed for Worker {}

type Boxed<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Declares the trait, and implements each of its methods by the worker's. The implementations are not `async fn`, so
/// that a call takes its place in the order when it is made, and not when an executor first polls it.
macro_rules! async_communicator {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty, $buffers:ty;)*) => {
        /// A [`Worker`] as a trait object, for buffers of type `B`. It needs no particular executor. This trait is
        /// sealed.
        ///
        /// Each method calls the worker's method of the same name. A call is queued when it is made, not when it is
        /// first polled, and goes on if its future is dropped. The exception is a receive: dropping its future cancels
        /// it, polled or not, and loses no message.
        ///
        /// ```
        /// use anyccl::{AsyncCommunicator, ReduceOp, Result};
        ///
        /// async fn average(comm: &dyn AsyncCommunicator, gradients: Vec<f32>) -> Result<Vec<f32>> {
        ///     Ok(comm.all_reduce(gradients, ReduceOp::Avg).await?)
        /// }
        /// ```
        #[async_trait]
        pub trait AsyncCommunicator<B: OwnedBuffer = Vec<f32>>: Sealed + Send + Sync {
            /// See [`Worker::rank`].
            fn rank(&self) -> usize;
            /// See [`Worker::size`].
            fn size(&self) -> usize;
            /// See [`Worker::former_rank`].
            fn former_rank(&self, rank: usize) -> Option<usize>;
            $(#[doc = concat!("See [`Worker::", stringify!($name), "`].")]
            async fn $name(&self, $($argument: $type),*) -> std::result::Result<$output, Failed<$buffers>>;)*
            /// See [`Worker::abort_handle`].
            fn abort_handle(&self) -> AbortHandle;
            /// See [`Worker::split`].
            async fn split(&self, color: Option<u32>, key: i64) -> Result<Option<Box<dyn AsyncCommunicator<B>>>>;
            /// See [`Worker::shrink`].
            async fn shrink(&self, exclude: Vec<usize>) -> Result<Box<dyn AsyncCommunicator<B>>>;
            /// See [`Worker::grow`].
            async fn grow(&self, wait: Duration) -> Result<Option<Box<dyn AsyncCommunicator<B>>>>;
            /// See [`Worker::into_inner`].
            async fn into_inner(self: Box<Self>) -> Result<Box<dyn Communicator>>;
        }

        impl<B: OwnedBuffer> AsyncCommunicator<B> for Worker {
            fn rank(&self) -> usize {
                Worker::rank(self)
            }

            fn size(&self) -> usize {
                Worker::size(self)
            }

            fn former_rank(&self, rank: usize) -> Option<usize> {
                Worker::former_rank(self, rank)
            }

            fn abort_handle(&self) -> AbortHandle {
                Worker::abort_handle(self)
            }

            $(fn $name<'s: 'f, 'f>(&'s self, $($argument: $type),*) -> Boxed<'f, std::result::Result<$output, Failed<$buffers>>>
            where
                Self: 'f,
            {
                let mut request = Worker::$name(self, $($argument),*);
                request.is_awaited = true;
                Box::pin(request)
            })*

            fn split<'s: 'f, 'f>(&'s self, color: Option<u32>, key: i64) -> Boxed<'f, Result<Option<Box<dyn AsyncCommunicator<B>>>>>
            where
                Self: 'f,
            {
                let request = Worker::split(self, color, key);
                Box::pin(async { Ok(request.await?.map(|child| Box::new(child) as _)) })
            }

            fn shrink<'s: 'f, 'f>(&'s self, exclude: Vec<usize>) -> Boxed<'f, Result<Box<dyn AsyncCommunicator<B>>>>
            where
                Self: 'f,
            {
                let request = Worker::shrink(self, &exclude);
                Box::pin(async { Ok(Box::new(request.await?) as _) })
            }

            fn grow<'s: 'f, 'f>(&'s self, wait: Duration) -> Boxed<'f, Result<Option<Box<dyn AsyncCommunicator<B>>>>>
            where
                Self: 'f,
            {
                let request = Worker::grow(self, wait);
                Box::pin(async { Ok(request.await?.map(|grown| Box::new(grown) as _)) })
            }

            fn into_inner<'f>(self: Box<Self>) -> Boxed<'f, Result<Box<dyn Communicator>>>
            where
                Self: 'f,
            {
                let shared = std::sync::Arc::clone(&self.shared);
                let drained = self.submit((), move |_, ()| {
                    shared.posted.wait_until_idle();
                    Ok(())
                });
                Box::pin(async {
                    // If the queue is full this request is refused, and `into_inner` then blocks the thread instead.
                    let _ = drained.await;
                    Worker::into_inner(*self)
                })
            }
        }
    };
}

async_communicator! {
    fn send(buffer: B, to: usize, tag: u32) -> B, B;
    fn recv(buffer: B, from: usize, tag: u32) -> B, B;
    fn recv_any(buffer: B, tag: u32) -> (B, usize), B;
    fn broadcast(buffer: B, root: usize) -> B, B;
    fn all_reduce(buffer: B, op: ReduceOp) -> B, B;
    fn reduce(buffer: B, op: ReduceOp, root: usize) -> B, B;
    fn reduce_scatter(input: B, output: B, op: ReduceOp) -> (B, B), (B, B);
    fn all_gather(input: B, output: B) -> (B, B), (B, B);
    fn gather(input: B, output: B, root: usize) -> (B, B), (B, B);
    fn scatter(input: B, output: B, root: usize) -> (B, B), (B, B);
    fn all_to_all(input: B, output: B) -> (B, B), (B, B);
    fn barrier() -> (), ();
    fn synchronize() -> (), ();
}
