//! The request that a non-blocking call returns, and the promise through which the worker completes it.

use std::future::Future;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{fmt, mem, panic};

use super::commands::TransferHandle;
use super::dropped::Completion;
use crate::group::context::check_process;
use crate::platform::os::fork::OwnerProcess;
use crate::platform::sync::lock;
use crate::types::error::{Error, error};

/// The error of a [`Request`], with the buffers that it had. `?` turns it into an [`Error`].
pub struct Failed<B> {
    error: Error,
    buffers: Option<B>,
}

impl<B> Failed<B> {
    pub(super) fn new(error: Error, buffers: B) -> Self {
        Self { error, buffers: Some(buffers) }
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffers, which nothing writes to any more. Only a forked child, or a second poll, finds `None`.
    pub fn into_buffers(self) -> Option<B> {
        self.buffers
    }
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

enum State<T, B> {
    Pending(Option<Waker>),
    Done(Result<T, Failed<B>>),
    Taken,
}

impl<T, B> State<T, B> {
    fn is_pending(&mut self) -> bool {
        matches!(self, Self::Pending(_))
    }

    fn take(&mut self) -> Result<T, Failed<B>> {
        match mem::replace(self, Self::Taken) {
            Self::Done(outcome) => outcome,
            _ => Err(Failed {
                error: error!(InvalidArgument, "the request has given its result already"),
                buffers: None,
            }),
        }
    }
}

struct Shared<T, B> {
    state: Mutex<State<T, B>>,
    finished: Condvar,
    /// Set for a posted transfer that has succeeded.
    completion: OnceLock<Completion>,
}

/// A call that a [`Worker`](crate::Worker) has taken on. It gives a `T` on success, and its buffers `B` on failure.
///
/// Poll it, wait for it, or `.await` it on any executor. The call goes on whether or not it is polled, and also if the
/// request is dropped or forgotten; its buffers are then freed when it ends.
///
/// The exception is a receive that has been awaited, or whose last [`wait_timeout`](Self::wait_timeout) has expired.
/// Dropping that cancels it, as when `tokio::time::timeout` expires. A message that had matched it already goes to the
/// next receive of that peer and tag. `select!` may drop a branch that it has never polled, so give it `&mut request`.
#[must_use = "the call goes on, but its result and its error are lost"]
pub struct Request<T, B = T> {
    shared: Arc<Shared<T, B>>,
    owner_process: OwnerProcess,
    /// Only a posted transfer has a handle.
    pub(super) handle: Option<TransferHandle>,
    /// What to do if the program drops the request after waiting for it. Only a receive has this, until it has given
    /// its result.
    pub(super) on_drop: Option<OnDrop<T, B>>,
    pub(super) is_awaited: bool,
    has_wait_expired: AtomicBool,
}

type OnDrop<T, B> = Box<dyn FnOnce(Unclaimed<T, B>) + Send + Sync>;

/// The result, now or later, of a request that has been dropped.
pub(super) struct Unclaimed<T, B>(Arc<Shared<T, B>>);

impl<T, B> Unclaimed<T, B> {
    pub fn has_failed(&self) -> bool {
        matches!(*lock(&self.0.state), State::Done(Err(_)))
    }

    /// Takes the result. `None` unless the request was for a posted transfer that has succeeded.
    pub fn take(self) -> Option<(T, Completion)> {
        let outcome = lock(&self.0.state).take();
        outcome.ok().zip(self.0.completion.get().copied())
    }
}

/// The worker's end of a request.
pub(super) struct Promise<T, B>(Arc<Shared<T, B>>);

impl<T, B> Promise<T, B> {
    pub fn set_completion(&self, completion: Completion) {
        self.0.completion.get_or_init(|| completion);
    }

    pub fn complete(self, outcome: Result<T, Failed<B>>) {
        let before = mem::replace(&mut *lock(&self.0.state), State::Done(outcome));
        self.0.finished.notify_all();
        // The waker, and the drop of buffers that nobody wants, are the program's code, and so may panic.
        let _ = panic::catch_unwind(panic::AssertUnwindSafe(move || {
            drop(self);
            if let State::Pending(Some(waker)) = before {
                waker.wake();
            }
        }));
    }
}

impl<T, B> Request<T, B> {
    pub(super) fn new() -> (Self, Promise<T, B>) {
        let (state, has_wait_expired) = (Mutex::new(State::Pending(None)), AtomicBool::new(false));
        let shared = Arc::new(Shared { state, finished: Condvar::new(), completion: OnceLock::new() });
        let promise = Promise(Arc::clone(&shared));
        (
            Self {
                shared,
                owner_process: OwnerProcess::current(),
                handle: None,
                on_drop: None,
                is_awaited: false,
                has_wait_expired,
            },
            promise,
        )
    }

    /// Whether the call has ended, so that [`wait`](Self::wait) would not block.
    pub fn is_done(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }

    /// Waits for at most `limit`, and returns whether the call has ended. If it has not, it goes on.
    pub fn wait_timeout(&self, limit: Duration) -> bool {
        let has_ended = self.ends_within(limit);
        self.has_wait_expired.store(!has_ended, Ordering::Relaxed);
        has_ended
    }

    fn ends_within(&self, limit: Duration) -> bool {
        let wait = || self.shared.finished.wait_timeout_while(lock(&self.shared.state), limit, State::is_pending);
        !self.owner_process.is_current() || !wait().unwrap_or_else(PoisonError::into_inner).0.is_pending()
    }

    /// Waits for the call to end, which its timeout makes sure of.
    pub fn wait(mut self) -> Result<T, Failed<B>> {
        self.on_drop = None;
        self.check_process()?;
        let waited = self.shared.finished.wait_while(lock(&self.shared.state), State::is_pending);
        waited.unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Takes back a posted receive that no message has matched yet. It then fails with `Aborted`, and the communicator
    /// stays usable. Any other call goes on, since its peers may have begun theirs.
    pub fn cancel(&self) {
        self.handle.as_ref().filter(|_| self.owner_process.is_current()).inspect(|handle| handle.cancel());
    }

    /// Gives a posted transfer another timeout, counted from now. It does nothing to a queued call, which takes its own
    /// from [`Call::timeout`](crate::Call::timeout).
    pub fn set_timeout(&self, timeout: Duration) {
        self.handle.as_ref().filter(|_| self.owner_process.is_current()).inspect(|handle| handle.set_timeout(timeout));
    }

    fn check_process(&self) -> Result<(), Failed<B>> {
        check_process(self.owner_process).map_err(|error| Failed { error, buffers: None })
    }
}

impl<T, B> Future for Request<T, B> {
    type Output = Result<T, Failed<B>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.check_process()?;
        self.is_awaited = true;
        let outcome = match &mut *lock(&self.shared.state) {
            State::Pending(waker) => {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            state => state.take(),
        };
        self.on_drop = None;
        Poll::Ready(outcome)
    }
}

impl<T, B> Drop for Request<T, B> {
    fn drop(&mut self) {
        let is_given_up = self.is_awaited || *self.has_wait_expired.get_mut();
        if let Some(on_drop) = self.on_drop.take().filter(|_| is_given_up && self.owner_process.is_current()) {
            on_drop(Unclaimed(Arc::clone(&self.shared)));
        }
    }
}

impl<T, B> fmt::Debug for Request<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({})", if self.is_done() { "done" } else { "pending" })
    }
}
