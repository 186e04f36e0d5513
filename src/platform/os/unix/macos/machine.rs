//! Describes and identifies this host.

use std::ffi::CStr;

fn ask_kernel(name: &CStr) -> Option<String> {
    let mut text = [0u8; 256];
    let mut length = text.len();
    // SAFETY: the call writes at most `length` bytes, and is given no new value to set.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), text.as_mut_ptr().cast(), &mut length, std::ptr::null_mut(), 0) };
    CStr::from_bytes_until_nul(&text).ok().filter(|_| status == 0).map(|text| text.to_string_lossy().into_owned())
}

/// The kind and number of processors.
pub(crate) fn describe() -> String {
    let name = ask_kernel(c"machdep.cpu.brand_string").unwrap_or_else(|| std::env::consts::ARCH.into());
    format!("{name}, {} processors", std::thread::available_parallelism().map_or(1, usize::from))
}

/// Identifies the host. The text is equal for processes that share a kernel.
pub(crate) fn fingerprint() -> String {
    ask_kernel(c"kern.bootsessionuuid").or_else(|| ask_kernel(c"kern.hostname")).unwrap_or_default()
}
