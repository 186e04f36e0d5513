//! Checks the process's limits in advance, for steps that would abort it if they ran into one.

use super::poll::Waker;
use super::process;
use crate::types::error::{OrFail, Result, error};

/// A group reserves up to 110 MiB, and the C library takes 64 MiB for a thread's heap at a moment of its own choosing.
const SPARE_ADDRESS_SPACE: u64 = 176 << 20;

/// Fails if little address space is left. A failed allocation aborts the process, so this is called before a group
/// allocates, and again after each large mapping.
pub(crate) fn require_address_space() -> Result<()> {
    match free_address_space() {
        Some(free) if free < SPARE_ADDRESS_SPACE => Err(error!(
            Backend,
            "out of address space: {} MiB are left, and connecting needs {} MiB; raise `ulimit -v`",
            free >> 20,
            SPARE_ADDRESS_SPACE >> 20
        )),
        _ => Ok(()),
    }
}

/// Fails unless `count` more descriptors can be opened. It opens and closes them, which works on every system.
pub(crate) fn require_descriptors(count: usize) -> Result<()> {
    let opened = (0..count).map(|_| Waker::new()).collect::<std::io::Result<Vec<_>>>();
    opened.map(drop).map_err(|cause| error!(Backend, "out of file descriptors: {cause}; raise `ulimit -n`"))
}

/// Checks that there is room for the control thread of a job of `ranks`, its links and the first exchange over them. A
/// rank checks this while it can still tell the others of a shortage through rank 0.
pub(crate) fn require_for_control(ranks: usize) -> Result<()> {
    require_descriptors(1 + (ranks - 1).min(2 * ranks.next_power_of_two().ilog2() as usize))?;
    process::check_room_for_thread((1 << 20) + ranks * 1024).or_fail("start the control thread")
}

/// Whether less than half of the descriptors that this process may have are open.
#[cfg(target_os = "linux")]
pub(crate) fn has_spare_descriptors() -> bool {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    std::fs::read_dir("/proc/self/fd").is_ok_and(|open| (open.count() as u64) < limit / 2)
}

/// Only on Linux are the open descriptors counted.
#[cfg(not(target_os = "linux"))]
pub(crate) fn has_spare_descriptors() -> bool {
    false
}

pub(crate) fn is_out_of_descriptors(cause: &std::io::Error) -> bool {
    #[cfg(unix)]
    let code = libc::EMFILE;
    #[cfg(windows)]
    let code = windows_sys::Win32::Foundation::ERROR_TOO_MANY_OPEN_FILES as i32;
    cause.raw_os_error() == Some(code)
}

/// The bytes of address space that are left under `ulimit -v`, or `None` if there is no limit.
#[cfg(target_os = "linux")]
fn free_address_space() -> Option<u64> {
    let limit = rustix::process::getrlimit(rustix::process::Resource::As).current?;
    let pages: u64 = std::fs::read_to_string("/proc/self/statm").ok()?.split_whitespace().next()?.parse().ok()?;
    // SAFETY: `sysconf` takes no pointer, and has no preconditions.
    Some(limit.saturating_sub(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64))
}

/// Only Linux enforces a limit on address space.
#[cfg(not(target_os = "linux"))]
fn free_address_space() -> Option<u64> {
    None
}
