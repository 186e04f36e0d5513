//! Small records that only this user's processes can list and read, and that end with the process that has made them.
//!
//! A record is an anonymous file, which others open through `/proc`. So it needs no folder, can be read while its process
//! is stopped, and leaves nothing behind.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, Mode};

use crate::platform::os::fork::TrackedSocket;

const NAME: &str = "status-of-anyccl";

/// It is closed in a forked child, which may outlive the rank.
pub(crate) struct Record(#[expect(dead_code, reason = "it is held, not read")] TrackedSocket<File>);

impl Record {
    pub fn publish(content: &[u8]) -> io::Result<Self> {
        let file = TrackedSocket::open(|| Ok(File::from(rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?)))?;
        rustix::fs::fchmod(&*file, Mode::RUSR)?;
        (&*file).write_all(content).map(|()| Self(file))
    }

    /// The contents of all of this user's records. One that is being written may be cut short.
    pub fn list() -> Vec<Vec<u8>> {
        let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_own = |path: &PathBuf| path.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw());
        let target = PathBuf::from(format!("/memfd:{NAME} (deleted)"));
        let is_record = |path: &PathBuf| path.read_link().is_ok_and(|link| link == target);
        let descriptors = entries("/proc".into()).filter(is_own).flat_map(|process| entries(process.join("fd")));
        descriptors.filter(is_record).filter(is_own).flat_map(fs::read).collect()
    }
}
