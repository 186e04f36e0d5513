//! What this process holds, as the kernel tells it.

#[cfg(target_os = "linux")]
mod linux;

use std::time::Duration;

#[cfg(target_os = "linux")]
pub use self::linux::{Holdings, kib, limit_descriptors, status};
pub use super::system::cpu_time;

/// The processor time that all threads use while this one sleeps for a second.
pub fn cpu_while_idle() -> Duration {
    let before = cpu_time();
    std::thread::sleep(Duration::from_secs(1));
    cpu_time() - before
}

#[cfg(not(target_os = "linux"))]
pub struct Holdings;

#[cfg(not(target_os = "linux"))]
impl Holdings {
    pub fn now() -> Self {
        Self
    }

    pub fn assert_restored(&self) {
        eprintln!("NOT CHECKED: what was given back, which only Linux lists");
    }
}
