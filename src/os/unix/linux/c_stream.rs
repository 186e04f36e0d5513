//! What a C library prints to a stream.

use std::ffi::CStr;

pub(crate) use libc::FILE;

/// The first 4 KiB that `print` writes, or `None` if no stream can be had. The stream is open only during that call.
pub(crate) fn capture(print: impl FnOnce(*mut FILE)) -> Option<String> {
    let mut text = [0u8; 4096];
    // SAFETY: the buffer outlives the stream, which is not given the last byte.
    let stream = unsafe { libc::fmemopen(text.as_mut_ptr().cast(), text.len() - 1, c"w".as_ptr()) };
    if stream.is_null() {
        return None;
    }
    print(stream);
    // SAFETY: the stream is open, and this is its last use.
    unsafe { libc::fclose(stream) };
    Some(CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned())
}
