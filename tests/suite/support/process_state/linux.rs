//! This process's memory, descriptors and threads, from `/proc`.

use std::fs;
use std::time::{Duration, Instant};

pub fn status(field: &str) -> String {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap().trim_start_matches(':').trim().into()
}

pub fn kib(field: &str) -> usize {
    status(field).trim_end_matches(" kB").parse().unwrap()
}

#[derive(Debug, PartialEq)]
pub struct Resources {
    pub descriptors: usize,
    pub threads: usize,
    pub shared_mappings: usize,
}

impl Resources {
    pub fn now() -> Self {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        let shared_mappings = fs::read_to_string("/proc/self/maps").unwrap().matches(" rw-s ").count();
        Self { descriptors: count("/proc/self/fd"), threads: count("/proc/self/task"), shared_mappings }
    }

    /// Checks that the process holds the same again. It retries, since a thread stays listed for a moment after its join.
    #[track_caller]
    pub fn assert_restored(&self) {
        let start = Instant::now();
        while Self::now() != *self && start.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(Self::now(), *self, "something was not released");
    }
}

pub fn limit_descriptors(most: u64) {
    let limit = rustix::process::Rlimit { current: Some(most), maximum: Some(most) };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
}
