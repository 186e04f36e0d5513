//! Describes and identifies this host.

use std::os::windows::ffi::OsStringExt;

use windows_sys::Win32::System::RemoteDesktop::ProcessIdToSessionId;
use windows_sys::Win32::System::SystemInformation::{ComputerNamePhysicalDnsFullyQualified, GetComputerNameExW};
use windows_sys::Win32::System::Threading::{ALL_PROCESSOR_GROUPS, GetActiveProcessorCount};

/// The kind and number of processors, whichever of them this process is bound to.
pub(crate) fn describe() -> String {
    let name = std::env::var("PROCESSOR_IDENTIFIER").unwrap_or_else(|_| std::env::consts::ARCH.into());
    // SAFETY: the call takes no pointer, and has no preconditions.
    format!("{name}, {} processors", unsafe { GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) })
}

/// Identifies the host. The text is equal for processes that share a computer and a session, and so the names of
/// segments and events.
pub(crate) fn fingerprint() -> String {
    let (mut name, mut session) = ([0; 512], 0);
    let mut length = name.len() as u32;
    // SAFETY: the first call writes at most `length` characters to `name`, and the second one number to `session`.
    unsafe {
        GetComputerNameExW(ComputerNamePhysicalDnsFullyQualified, name.as_mut_ptr(), &mut length);
        ProcessIdToSessionId(std::process::id(), &mut session);
    }
    let name = std::ffi::OsString::from_wide(name.get(..length as usize).unwrap_or_default());
    format!("{} session {session}", name.display())
}
