//! Waits for sockets with `poll`, or on Linux with `ppoll`, whose limit is finer than a millisecond.

pub(crate) use std::os::fd::AsRawFd as Source;
use std::time::Duration;

pub(crate) use libc::pollfd as Entry;

pub(crate) fn entry(socket: &impl Source, read: bool, write: bool) -> Entry {
    let events = if read { libc::POLLIN } else { 0 } | if write { libc::POLLOUT } else { 0 };
    Entry { fd: socket.as_raw_fd(), events, revents: 0 }
}

#[cfg(target_os = "linux")]
pub(crate) fn wait(entries: &mut [Entry], limit: Option<Duration>) {
    let limit = limit.map(|limit| libc::timespec {
        tv_sec: limit.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: limit.subsec_nanos() as _,
    });
    let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: the pointer and length describe the slice. A descriptor that was closed is reported, not used.
    unsafe { libc::ppoll(entries.as_mut_ptr(), entries.len() as _, limit, std::ptr::null()) };
}

#[cfg(target_os = "macos")]
pub(crate) fn wait(entries: &mut [Entry], limit: Option<Duration>) {
    // SAFETY: the pointer and length describe the slice. A descriptor that was closed is reported, not used.
    unsafe {
        libc::poll(entries.as_mut_ptr(), entries.len() as _, limit.map_or(-1, crate::platform::os::poll::milliseconds))
    };
}
