//! Checks the process's limits in advance, for steps that would abort it if they ran into one.

use crate::error::{Result, error};

/// A group reserves up to 60 MiB, and the C library takes 64 MiB for a thread's heap at a moment of its own choosing.
const SPARE_ADDRESS_SPACE: u64 = 128 << 20;

/// A failed allocation aborts the process, so this comes before a group makes any, and again after each large mapping.
pub(crate) fn require_address_space() -> Result<()> {
    match limits::free_address_space() {
        Some(free) if free < SPARE_ADDRESS_SPACE => Err(error!(
            Backend,
            "out of address space: {} MiB are left, and connecting needs {} MiB; raise `ulimit -v`",
            free >> 20,
            SPARE_ADDRESS_SPACE >> 20
        )),
        _ => Ok(()),
    }
}

/// For a library that may abort when it cannot open a descriptor.
pub(crate) fn require_descriptors(count: u64, user: &str) -> Result<()> {
    match limits::free_descriptors() {
        Some(free) if free < count => {
            Err(error!(Backend, "Too many open files: {free} are left, and {user} needs {count}; raise `ulimit -n`"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn is_out_of_descriptors(cause: &std::io::Error) -> bool {
    #[cfg(unix)]
    let code = libc::EMFILE;
    #[cfg(windows)]
    let code = windows_sys::Win32::Foundation::ERROR_TOO_MANY_OPEN_FILES as i32;
    cause.raw_os_error() == Some(code)
}

/// Each function gives `None` if there is no limit, or no way to tell.
#[cfg(target_os = "linux")]
mod limits {
    use std::fs;

    use rustix::process::{Resource, getrlimit};

    pub fn free_address_space() -> Option<u64> {
        let limit = getrlimit(Resource::As).current?;
        let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split_whitespace().next()?.parse().ok()?;
        // SAFETY: it takes a plain number.
        Some(limit.saturating_sub(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64))
    }

    pub fn free_descriptors() -> Option<u64> {
        let limit = getrlimit(Resource::Nofile).current?;
        match fs::read_dir("/proc/self/fd") {
            // The listing itself holds one.
            Ok(open) => Some((limit + 1).saturating_sub(open.count() as u64)),
            Err(cause) => super::is_out_of_descriptors(&cause).then_some(0),
        }
    }
}

/// Only Linux enforces a limit on address space, and UCX runs nowhere else.
#[cfg(not(target_os = "linux"))]
mod limits {
    pub fn free_address_space() -> Option<u64> {
        None
    }

    pub fn free_descriptors() -> Option<u64> {
        None
    }
}
