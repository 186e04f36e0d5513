//! The crate's one error type, and the macros that make it.

pub(crate) mod panic;
pub(crate) mod wire;

use std::fmt;
use std::sync::Arc;

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// What went wrong, for programs to act on.
///
/// `InvalidArgument` and `Unsupported` are found before anything is sent and leave the communicator usable. After any
/// other kind, every later call on that communicator fails at once, except
/// [`shrink`](crate::Communicator::shrink).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A length, rank, layout, type or setting is wrong.
    InvalidArgument,
    /// The request is valid, but this backend cannot carry it out.
    Unsupported,
    /// Something that the backend needs is missing here: a library, a device, a port or a permission.
    Unavailable,
    /// Ranks disagree on a call or on a setting.
    Mismatch,
    /// The deadline passed.
    Timeout,
    /// A rank died, left while it was needed, or can no longer be reached.
    PeerLost,
    /// A rank called [`AbortHandle::abort`](crate::AbortHandle::abort), or gave the communicator up in another way.
    /// A [cancelled](crate::Request::cancel) receive ends with this too, but leaves the communicator usable.
    Aborted,
    /// The operating system or a vendor library failed.
    Backend,
}

/// A failure, with the rank at fault where there is one.
///
/// ```
/// # use anyccl::{BufMut, ErrorKind};
/// # let mut comm = anyccl::connect(&anyccl::Config::default())?;
/// let error = comm.broadcast(BufMut::new(&mut [0u8]), 5).unwrap_err();
/// assert_eq!((error.kind(), error.peer()), (ErrorKind::InvalidArgument, None));
/// # Ok::<(), anyccl::Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Arc<Details>);

#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Details {
    #[serde(with = "wire::Kind")]
    kind: ErrorKind,
    peer: Option<usize>,
    /// The faulty rank's number in the whole job. It is set when the error leaves the sub-group that it arose in.
    job_peer: Option<usize>,
    message: String,
}

impl Error {
    /// Makes an error, for backends and stores written outside this crate.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, peer: None, job_peer: None, message: message.into() }))
    }

    /// Names the rank at fault.
    #[must_use]
    pub fn with_peer(mut self, rank: usize) -> Self {
        let details = Arc::make_mut(&mut self.0);
        (details.peer, details.job_peer) = (Some(rank), None);
        self
    }

    /// Names the rank at fault by its number in this group, if it is a member, and by its number in the whole job.
    pub(crate) fn with_peers(mut self, in_group: Option<usize>, in_job: usize) -> Self {
        let details = Arc::make_mut(&mut self.0);
        (details.peer, details.job_peer) = (in_group, Some(in_job));
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank at fault, in the communicator whose call failed. For a mismatch, it is a rank that disagrees with this
    /// one.
    pub fn peer(&self) -> Option<usize> {
        self.0.peer
    }

    /// The rank at fault, as it was numbered at [`connect`](crate::connect) or by the last `grow`. This can also name a
    /// rank outside the communicator, whose failure held up a member; [`peer`](Self::peer) is then `None`.
    pub fn job_peer(&self) -> Option<usize> {
        self.0.job_peer.or(self.0.peer)
    }

    pub(crate) fn has_job_peer(&self) -> bool {
        self.0.job_peer.is_some()
    }

    /// Puts a remark after the message.
    pub(crate) fn noting(mut self, remark: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).message.push_str(&format!(" ({remark})"));
        self
    }

    /// Puts what was being done in front of the message.
    pub(crate) fn during(mut self, activity: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).message.insert_str(0, &format!("{activity}: "));
        self
    }

    /// Cuts the message to at most `bytes` bytes.
    pub(crate) fn shortened(mut self, bytes: usize) -> Self {
        let message = &mut Arc::make_mut(&mut self.0).message;
        message.truncate(message.floor_char_boundary(bytes));
        self
    }

    /// Whether the call was refused before anything was sent, which leaves the communicator usable.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
    }
}

// This prints one readable line, because a `main` that returns the error shows its `Debug` form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

/// `error!(Kind, "format", ..)`, or `error!(Kind by rank, "format", ..)` to name the rank at fault.
macro_rules! error {
    ($kind:ident by $peer:expr, $($message:tt)+) => {
        $crate::types::error::error!($kind, $($message)+).with_peer($peer)
    };
    ($kind:ident, $($message:tt)+) => {
        $crate::types::error::Error::new($crate::types::error::ErrorKind::$kind, format!($($message)+))
    };
}
pub(crate) use error;

/// Returns `InvalidArgument` with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::types::error::out_of_line(move || $crate::types::error::error!(InvalidArgument, $($message)+)));
        }
    };
}
pub(crate) use require;

/// Runs `make` in a cold function, so that formatting a message adds no code to the path on which a check passes.
#[cold]
#[inline(never)]
pub(crate) fn out_of_line(make: impl FnOnce() -> Error) -> Error {
    make()
}

/// Turns a failure of the operating system into an [`Error`] that says what was attempted.
pub(crate) trait OrFail<T> {
    fn or_fail(self, attempt: impl fmt::Display) -> Result<T>;
}

impl<T, E: fmt::Display> OrFail<T> for std::result::Result<T, E> {
    fn or_fail(self, attempt: impl fmt::Display) -> Result<T> {
        self.map_err(|cause| error!(Backend, "cannot {attempt}: {cause}"))
    }
}
