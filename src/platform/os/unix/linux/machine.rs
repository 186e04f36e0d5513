//! Describes and identifies this host.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

/// The kind and number of processors, whichever of them this process is bound to.
pub(crate) fn describe() -> String {
    // Only the first processor's lines are read, since the kernel is slow to list many.
    let lines = File::open("/proc/cpuinfo").into_iter().flat_map(|file| BufReader::new(file).lines().take(16));
    let name = lines.map_while(Result::ok).find_map(|line| {
        let (key, value) = line.split_once(':')?;
        matches!(key.trim(), "model name" | "CPU part").then(|| value.trim().to_owned())
    });
    // SAFETY: `sysconf` takes no pointer, and has no preconditions.
    let count = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) };
    format!("{}, {count} processors", name.as_deref().unwrap_or(std::env::consts::ARCH))
}

/// Identifies the host. The text is equal for processes that share a kernel and a network namespace, and so a loopback
/// and local sockets.
pub(crate) fn fingerprint() -> String {
    let kernel = fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_string_lossy().into_owned());
    let network = fs::read_link("/proc/thread-self/ns/net").unwrap_or_default();
    format!("{} {}", kernel.trim(), network.display())
}
