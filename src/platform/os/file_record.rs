//! Small records that only this user's processes can list and read, and that end with the process that has made them.
//!
//! A record is a file in the user's private folder. Its process holds a lock on it, so a file with no lock is stale.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use super::files::private_folder;
use super::fork::OwnerProcess;
use super::system::files::create_private;

const EXTENSION: &str = "status";

pub(crate) struct Record {
    path: PathBuf,
    file: File,
    owner_process: OwnerProcess,
}

impl Record {
    pub fn publish(content: &[u8]) -> io::Result<Self> {
        let name = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
        let (draft, owner_process) = (private_folder()?.join(format!("{name:x}")), OwnerProcess::current());
        let mut record = Self { file: create_private(&draft)?, path: draft.clone(), owner_process };
        record.file.write_all(content).and_then(|()| record.file.lock_shared())?;
        // The file gets its name only now, or it could be taken for a stale one.
        fs::rename(&draft, draft.with_extension(EXTENSION))?;
        record.path.set_extension(EXTENSION);
        Ok(record)
    }

    /// The contents of all of this user's records. Stale ones are removed.
    pub fn list() -> Vec<Vec<u8>> {
        let paths = private_folder().and_then(fs::read_dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_stale = |path: &PathBuf| File::open(path).is_ok_and(|file| file.try_lock().is_ok());
        let (stale, held): (Vec<_>, Vec<_>) =
            paths.filter(|path| path.extension().is_some_and(|it| it == EXTENSION)).partition(is_stale);
        stale.into_iter().for_each(|path| _ = fs::remove_file(path));
        held.into_iter().flat_map(fs::read).collect()
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if self.owner_process.is_current() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
