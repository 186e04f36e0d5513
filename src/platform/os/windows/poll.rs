//! Waits for sockets with `WSAPoll`, which reports a failed connection from Windows 10 version 2004 on.

pub(crate) use std::os::windows::io::AsRawSocket as Source;
use std::time::Duration;

pub(crate) use windows_sys::Win32::Networking::WinSock::WSAPOLLFD as Entry;
use windows_sys::Win32::Networking::WinSock::{POLLRDNORM, POLLWRNORM, SOCKET_ERROR, WSAPoll};

use crate::platform::os::poll::milliseconds;

/// How long to sleep after a failure, before the caller looks at its sockets and tries again.
const RETRY_DELAY: Duration = Duration::from_millis(10);

pub(crate) fn entry(socket: &impl Source, read: bool, write: bool) -> Entry {
    let events = if read { POLLRDNORM } else { 0 } | if write { POLLWRNORM } else { 0 };
    Entry { fd: socket.as_raw_socket() as _, events, revents: 0 }
}

pub(crate) fn wait(entries: &mut [Entry], limit: Option<Duration>) {
    // SAFETY: the pointer and length describe the slice. A socket that was closed is reported, not used.
    let ready = unsafe { WSAPoll(entries.as_mut_ptr(), entries.len() as _, limit.map_or(-1, milliseconds)) };
    // `WSAPoll` also fails for an empty list, and the caller must not spin.
    if ready == SOCKET_ERROR {
        std::thread::sleep(limit.unwrap_or(RETRY_DELAY).min(RETRY_DELAY));
    }
}
