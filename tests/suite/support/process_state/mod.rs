//! The resources that this process holds and uses, as the kernel reports them. `Resources` is a snapshot for finding leaks.

#[cfg(target_os = "linux")]
mod linux;

use std::time::Duration;

#[cfg(target_os = "linux")]
pub use self::linux::{Resources, kib, limit_descriptors, status};
pub use super::system::cpu_time;

/// The processor time that all threads use while this one sleeps for a second.
pub fn cpu_while_idle() -> Duration {
    let before = cpu_time();
    std::thread::sleep(Duration::from_secs(1));
    cpu_time() - before
}

#[cfg(not(target_os = "linux"))]
#[derive(Debug)]
pub struct Resources;

#[cfg(not(target_os = "linux"))]
impl Resources {
    pub fn now() -> Self {
        Self
    }

    pub fn assert_restored(&self) {
        eprintln!("NOT CHECKED: leaks of descriptors, threads and mappings, which only Linux lists");
    }
}
