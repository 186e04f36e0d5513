//! Turns a panic into an error.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Error, Result, error};

/// Runs `body`, and turns its panic into a `Backend` error. This is for bindings, out of which nothing may unwind.
///
/// [`Communicator::run`](crate::Communicator::run) already does this, and poisons the communicator too.
///
/// ```
/// let error = anyccl::catch_panic::<()>(|| panic!("planted")).unwrap_err();
/// assert_eq!(error.to_string(), "anyccl has panicked: planted");
/// ```
#[inline(always)]
pub fn catch_panic<T>(body: impl FnOnce() -> T) -> Result<T> {
    catch(body).map_err(|message| error!(Backend, "anyccl has panicked: {message}"))
}

/// Runs `body`. If that panics, the error is the panic's message.
#[inline(always)]
pub(crate) fn catch<T>(body: impl FnOnce() -> T) -> std::result::Result<T, String> {
    catch_unwind(AssertUnwindSafe(body)).map_err(message_of)
}

#[cold]
pub(crate) fn backend_panicked(backend: &str, rank: usize, message: &str) -> Error {
    error!(Backend by rank, "the backend {backend} has panicked on rank {rank}: {message}")
}

#[cold]
fn message_of(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    text.unwrap_or("no message").into()
}
