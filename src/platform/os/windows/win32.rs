//! Conversions for Windows' functions.

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle, RawHandle};

use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;

/// Takes ownership of a new handle, or returns the error of the call that failed to open it.
///
/// # Safety
/// `handle` must be what a function that opens one has just returned.
pub(super) unsafe fn own_handle(handle: RawHandle) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the handle is valid, and the caller guarantees that nothing else owns it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// Formats an ASCII name of up to 63 bytes as UTF-16 that ends in a zero, without allocating.
#[cfg(feature = "shm")]
pub(super) fn wide(name: std::fmt::Arguments<'_>) -> [u16; 64] {
    let mut bytes = [0; 64];
    let _ = io::Write::write_fmt(&mut &mut bytes[..63], name);
    bytes.map(u16::from)
}
