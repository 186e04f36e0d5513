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
    catch_unwind(AssertUnwindSafe(body)).map_err(describe)
}

#[cold]
fn describe(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    error!(Backend, "anyccl has panicked: {}", text.unwrap_or("no message"))
}
