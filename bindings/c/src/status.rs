//! Turns errors and panics into status codes, and keeps the details for the thread that got them.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use anyccl::{Error, ErrorKind, Result, catch_panic};

use crate::types::ANYCCL_NO_RANK;

/// How a call ended. After any failure but ANYCCL_ERR_INVALID_ARGUMENT and ANYCCL_ERR_UNSUPPORTED, the communicator's
/// later calls fail too, except anyccl_shrink. Later releases may add codes.
pub type anyccl_status = i32;
/// The call succeeded.
pub const ANYCCL_OK: anyccl_status = 0;
/// A pointer, length, rank, layout, type or setting is wrong. Nothing was sent.
pub const ANYCCL_ERR_INVALID_ARGUMENT: anyccl_status = 1;
/// The request is valid, but this backend cannot carry it out. Nothing was sent.
pub const ANYCCL_ERR_UNSUPPORTED: anyccl_status = 2;
/// Something that the backend needs is missing here: a library, a device, a port or a permission.
pub const ANYCCL_ERR_UNAVAILABLE: anyccl_status = 3;
/// Ranks disagree on a call or on a setting.
pub const ANYCCL_ERR_MISMATCH: anyccl_status = 4;
/// The deadline passed.
pub const ANYCCL_ERR_TIMEOUT: anyccl_status = 5;
/// A rank died, left while it was needed, or can no longer be reached.
pub const ANYCCL_ERR_PEER_LOST: anyccl_status = 6;
/// A rank called anyccl_abort.
pub const ANYCCL_ERR_ABORTED: anyccl_status = 7;
/// The operating system, a vendor's library or anyccl itself failed.
pub const ANYCCL_ERR_BACKEND: anyccl_status = 8;

// This thread's last failure, with its message as a C string.
thread_local!(static LAST: RefCell<Option<(Error, CString)>> = const { RefCell::new(None) });

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// Runs the body of a C function, and keeps its error or panic as this thread's last failure. Nothing unwinds into C.
pub(crate) fn to_status(body: impl FnOnce() -> Result<()>) -> anyccl_status {
    let Err(error) = catch_panic(body).flatten() else { return ANYCCL_OK };
    let status = match error.kind() {
        ErrorKind::InvalidArgument => ANYCCL_ERR_INVALID_ARGUMENT,
        ErrorKind::Unsupported => ANYCCL_ERR_UNSUPPORTED,
        ErrorKind::Unavailable => ANYCCL_ERR_UNAVAILABLE,
        ErrorKind::Mismatch => ANYCCL_ERR_MISMATCH,
        ErrorKind::Timeout => ANYCCL_ERR_TIMEOUT,
        ErrorKind::PeerLost => ANYCCL_ERR_PEER_LOST,
        ErrorKind::Aborted => ANYCCL_ERR_ABORTED,
        _ => ANYCCL_ERR_BACKEND,
    };
    let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
    // A destructor may call the library after this thread's variables have gone.
    let _ = LAST.try_with(|last| last.replace(Some((error, message))));
    status
}

fn last<T>(part: impl FnOnce(&(Error, CString)) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().and_then(part)).ok().flatten()
}

/// The message of this thread's last failure, or "". It lasts until the thread's next failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn anyccl_error_message() -> *const c_char {
    last(|(_, message)| Some(message.as_ptr())).unwrap_or(c"".as_ptr())
}

/// The rank at fault in this thread's last failure, in the communicator whose call failed, or ANYCCL_NO_RANK.
#[unsafe(no_mangle)]
pub extern "C" fn anyccl_error_peer() -> c_int {
    last(|(error, _)| error.peer()).map_or(ANYCCL_NO_RANK, |rank| rank as c_int)
}

/// As anyccl_error_peer, but as that rank was numbered when the job formed.
#[unsafe(no_mangle)]
pub extern "C" fn anyccl_error_job_peer() -> c_int {
    last(|(error, _)| error.job_peer()).map_or(ANYCCL_NO_RANK, |rank| rank as c_int)
}

/// The library's release, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn anyccl_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
#[test]
fn a_panic_becomes_a_status_with_its_message() {
    assert_eq!(to_status(|| panic!("planted {}", 1 + 1)), ANYCCL_ERR_BACKEND);
    assert_eq!(last(|(_, message)| Some(message.clone())).unwrap(), c"anyccl has panicked: planted 2");
}
