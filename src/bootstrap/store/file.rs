//! A store in a folder that all ranks can see, with a file for each key.

use std::fs;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;
use std::sync::Mutex;

use super::{MAX_VALUE, Store};
use crate::platform::os::files;
use crate::platform::sync::lock;
use crate::types::error::{Result, error};

pub(crate) struct FileStore {
    folder: PathBuf,
    /// The last key and value that were set. The file is removed on drop if it still holds that value.
    written: Mutex<Option<(String, Vec<u8>)>>,
}

impl FileStore {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, written: Mutex::new(None) }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(key.replace('/', "-"))
    }

    fn failure(&self, cause: std::io::Error) -> crate::types::error::Error {
        error!(Unavailable, "cannot use the folder {} for the rendezvous: {cause}", self.folder.display())
    }
}

impl Store for FileStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        files::replace_private(&self.path(key), value).map_err(|cause| self.failure(cause))?;
        *lock(&self.written) = Some((key.into(), value.into()));
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        // Opening the folder makes NFS forget that the file was not there a moment ago.
        let (_, mut value) = (fs::read_dir(&self.folder), Vec::new());
        match files::retry_if_busy(|| fs::File::open(self.path(key)))
            .and_then(|file| file.take(MAX_VALUE).read_to_end(&mut value))
        {
            Ok(_) => Ok(Some(value)),
            Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) => Ok(None),
            Err(cause) => Err(self.failure(cause)),
        }
    }
}

impl Drop for FileStore {
    fn drop(&mut self) {
        let written = lock(&self.written).take();
        if let Some((key, _)) =
            written.filter(|(key, value)| self.get(key).is_ok_and(|now| now.as_ref() == Some(value)))
        {
            let _ = fs::remove_file(self.path(&key));
        }
    }
}
