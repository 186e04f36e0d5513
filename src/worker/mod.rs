//! Non-blocking calls. A [`Worker`] owns a communicator, and gives a [`Request`] for each call, which holds the call's
//! [`OwnedBuffer`]s until it ends.
//!
//! The worker's own thread makes the queued calls, in order. Sends and receives are posted instead: [`PostedTransfers`]
//! hands them to a progress thread, which drives the communicator's [`Channel`](crate::Channel). With the feature
//! `async`, `AsyncCommunicator` offers the same calls as a trait object.

#[cfg(feature = "async")]
mod asynchronous;
mod buffer;
mod commands;
mod dropped;
mod errors;
mod locked;
mod operations;
mod posted;
mod progress;
mod proxy;
mod queue;
mod request;
mod threads;
mod transfers;

use std::fmt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

#[cfg(feature = "async")]
pub use self::asynchronous::AsyncCommunicator;
pub use self::buffer::OwnedBuffer;
use self::errors::reason_for_giving_up;
use self::locked::LockedCommunicator;
use self::posted::PostedTransfers;
use self::proxy::Proxy;
use self::queue::Queue;
pub use self::request::{Failed, Request};
use self::threads::{is_current, join};
use crate::comm::communicator::Communicator;
use crate::group::context::{AbortHandle, check_process};
use crate::group::control::Control;
use crate::platform::os::process;
use crate::types::error::panic::catch_panic;
use crate::types::error::{OrFail, Result, error, require};

type Job = Box<dyn FnOnce(&mut dyn Communicator, &Shared) + Send>;

/// What a [`Worker`] shares with the thread that makes its queued calls.
struct Shared {
    calls: Queue<Job>,
    posted: PostedTransfers,
    communicator: LockedCommunicator,
    control: Arc<Control>,
}

impl Shared {
    fn with_communicator<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> T) -> Option<T> {
        self.communicator.with(|inner| calls(&mut Proxy { inner, posted: &self.posted }))
    }
}

/// Runs a communicator's calls on another thread, so that they overlap with the program's own work.
///
/// ```
/// use anyccl::{Config, ReduceOp, Worker};
///
/// let worker = Worker::new(anyccl::connect(&Config::from_env()?)?)?;
/// let request = worker.all_reduce(vec![1.0f32; 1024], ReduceOp::Sum);
/// // Compute the next bucket here.
/// let gradients: Vec<f32> = request.wait()?;
/// # Ok::<(), anyccl::Error>(())
/// ```
///
/// A call owns its buffers until it ends. Collectives run one after another, in the order in which they were made,
/// and the timeout of each starts when its turn comes. [`send`](Self::send) and [`recv`](Self::recv) are posted
/// instead: they progress beside the collectives and each other, and time out counting from their posting.
///
/// A worker takes 65,536 unfinished calls, and as many posted transfers. It refuses more with `InvalidArgument`,
/// which uses up no sequence number, so the call can be made again.
///
/// Dropping a worker cancels its receives and, if anything else is unfinished, aborts the communicator.
/// [`into_inner`](Self::into_inner) waits instead.
pub struct Worker {
    shared: Arc<Shared>,
    /// `None` only during the drop.
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Takes over a communicator.
    pub fn new(mut communicator: Box<dyn Communicator>) -> Result<Self> {
        communicator.group().context.check_process()?;
        let posted = PostedTransfers::new(communicator.channel(), communicator.group().context.for_posted());
        let control = Arc::clone(communicator.group().context.control());
        let shared = Arc::new(Shared {
            calls: Queue::new(),
            posted,
            communicator: LockedCommunicator::new(communicator),
            control,
        });
        let for_thread = Arc::clone(&shared);
        let serve = move || {
            while let Some(job) = for_thread.calls.pop() {
                for_thread.with_communicator(|communicator| job(communicator, &for_thread));
            }
        };
        Ok(Self {
            shared,
            thread: Some(process::spawn_without_signals("anyccl-worker", serve).or_fail("start a thread")?),
        })
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.shared.control.health.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.shared.control.membership.members.by_rank.len()
    }

    /// As [`Group::former_rank`](crate::Group::former_rank).
    pub fn former_rank(&self, rank: usize) -> Option<usize> {
        self.shared.control.membership.former_ranks.get(rank).copied()
    }

    /// A handle that ends all of this worker's calls, queued and posted.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle::new(&self.shared.control)
    }

    /// Queues any blocking calls, such as a `_v` form or one with a timeout of its own. The request gives `buffers` back.
    ///
    /// If `calls` panics, the communicator is aborted. It must not wait for a later call of this worker.
    ///
    /// ```
    /// # use anyccl::{Config, Io, Layout, Worker};
    /// # let worker = Worker::new(anyccl::connect(&Config::default())?)?;
    /// let request = worker.submit((vec![7u32; 3], vec![0; 3]), |comm, (own, all)| {
    ///     comm.all_gather_v(Io::new(own, all), Layout::counts(&[3]))
    /// });
    /// assert_eq!(request.wait()?.1, [7, 7, 7]);
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    pub fn submit<B: Send + 'static>(
        &self,
        buffers: B,
        calls: impl FnOnce(&mut dyn Communicator, &mut B) -> Result<()> + Send + 'static,
    ) -> Request<B> {
        self.queue(buffers, calls, |buffers, ()| buffers)
    }

    /// Makes blocking calls on this thread, once the queued ones have ended. That saves waking a thread and being woken
    /// by it, which takes longer than a small collective. Posted transfers go on meanwhile. Queued calls do not, so
    /// `calls` must not wait for one.
    ///
    /// ```
    /// # use anyccl::{Config, Io, ReduceOp, Worker};
    /// # let worker = Worker::new(anyccl::connect(&Config::default())?)?;
    /// let mut loss = [0.25f32];
    /// worker.blocking(|comm| comm.all_reduce(Io::in_place(&mut loss), ReduceOp::Avg))?;
    /// # Ok::<(), anyccl::Error>(())
    /// ```
    pub fn blocking<T>(&self, calls: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        check_process(self.shared.control.node.owner_process)?;
        require!(
            !self.shared.communicator.is_held_by_this_thread() && !self.shared.posted.is_own_thread(),
            "blocking cannot be called from one of the worker's own calls or wakers"
        );
        self.shared.calls.wait_until_idle(Duration::MAX);
        self.shared.with_communicator(calls).unwrap_or_else(|| Err(error!(Aborted, "the worker has been dropped")))
    }

    /// Waits for all calls and transfers to end, and gives the communicator back. This fails only in a forked child, or
    /// inside one of the worker's own calls.
    pub fn into_inner(mut self) -> Result<Box<dyn Communicator>> {
        check_process(self.shared.control.node.owner_process)?;
        if self.thread.as_ref().is_some_and(|thread| !is_current(thread)) && !self.shared.posted.is_own_thread() {
            self.shared.calls.wait_until_idle(Duration::MAX);
            self.shared.posted.wait_until_idle();
        }
        self.stop().ok_or_else(|| error!(InvalidArgument, "into_inner cannot be called by the worker itself"))
    }

    /// Queues `calls`. If they succeed, `combine` makes the request's result from the buffers and their value.
    fn queue<B: Send + 'static, V, T: Send + 'static>(
        &self,
        mut buffers: B,
        calls: impl FnOnce(&mut dyn Communicator, &mut B) -> Result<V> + Send + 'static,
        combine: fn(B, V) -> T,
    ) -> Request<T, B>
    where
        V: 'static,
    {
        let (request, promise) = Request::new();
        if let Err(refusal) =
            check_process(self.shared.control.node.owner_process).and_then(|()| self.shared.calls.admit(1, "calls"))
        {
            promise.complete(Err(Failed::new(refusal, buffers)));
            return request;
        }
        let job: Job = Box::new(move |communicator, shared| {
            // `run` has dealt with a backend's panic, so this one is from the program's own code between its calls.
            let outcome = catch_panic(|| calls(communicator, &mut buffers)).unwrap_or_else(|_| {
                let rank = shared.control.health.rank;
                let reason = error!(Aborted by rank, "a queued call panicked on rank {rank}");
                shared.control.abort(reason.clone());
                Err(shared.control.export(reason))
            });
            shared.calls.finish();
            promise.complete(match outcome {
                Ok(value) => Ok(combine(buffers, value)),
                Err(error) => Err(Failed::new(error, buffers)),
            });
        });
        self.shared.calls.push([job]);
        request
    }

    /// Ends both threads, and aborts the communicator if anything is unfinished. Returns the communicator, unless this
    /// is a forked child or one of those threads, or the worker has stopped already.
    fn stop(&mut self) -> Option<Box<dyn Communicator>> {
        let (thread, Shared { calls, posted, communicator, control }) = (self.thread.take()?, &*self.shared);
        if !control.node.owner_process.is_current() {
            std::mem::forget((thread, Arc::clone(&self.shared)));
            return None;
        }
        let abort = || control.abort(reason_for_giving_up(control));
        if !calls.wait_until_idle(Duration::ZERO) {
            abort();
        }
        calls.close();
        // A queued call may be waiting for the progress thread, so that thread must not join the one that makes the
        // calls.
        posted.stop(abort).then(|| join(thread)).flatten().and_then(|()| communicator.take())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker(rank {} of {})", self.rank(), self.size())
    }
}
