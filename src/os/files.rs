//! Private files, and files that are never seen half written.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

pub(crate) use super::system::files::{cache_folder, create_private, path_of_url, patiently, private_folder};

/// Makes the folder too. A reader finds the old content or the new, also after a crash or beside another writer.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path
        .with_extension(format!("{:x}.part", getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?));
    let written = File::create_new(&draft).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_data()));
    written.and_then(|()| patiently(|| fs::rename(&draft, path))).inspect_err(|_| _ = fs::remove_file(&draft))
}
