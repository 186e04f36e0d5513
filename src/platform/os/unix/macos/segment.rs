//! POSIX shared memory. A segment has a name only until every rank has opened it.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::fs::Mode;
use rustix::shm::{self, OFlags};

use crate::platform::os::mapping::Mapping;

/// Zeroed memory that this user's processes can open.
pub(crate) struct Segment {
    file: OwnedFd,
    /// The name to unlink on drop. Only the process that created the segment has it.
    path: Option<String>,
}

/// The segment's name for `shm_open`, shortened to the 31 characters that macOS allows.
fn path(name: u128) -> String {
    format!("/anyccl-{:022x}", name >> 40)
}

impl Segment {
    pub fn create(bytes: usize, name: u128) -> io::Result<Self> {
        let file = shm::open(path(name), OFlags::CREATE | OFlags::EXCL | OFlags::RDWR, Mode::RUSR | Mode::WUSR)?;
        let segment = Self { file, path: Some(path(name)) };
        rustix::fs::ftruncate(&segment.file, bytes as u64)?;
        Ok(segment)
    }

    pub fn open(name: u128) -> io::Result<Self> {
        Ok(Self { file: shm::open(path(name), OFlags::RDWR, Mode::empty())?, path: None })
    }

    pub fn map(&self, bytes: usize, inherited: Range<usize>) -> io::Result<Mapping> {
        Mapping::new(&self.file, bytes, inherited)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let _ = self.path.as_ref().map(shm::unlink);
    }
}
