//! Private files, and files that are never seen half written.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

pub(crate) use super::system::files::{HOME_VARIABLE, cache_folder, path_of_url, private_folder, retry_if_busy};
use super::system::files::{check_private, create_private, create_private_folder};

/// Replaces a file atomically, and creates its folder if needed. A reader finds the old content or the new, also after
/// a crash or beside another writer.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with(path, |temporary| {
        let mut file = File::create_new(temporary)?;
        file.write_all(content).and_then(|()| file.sync_data())
    })
}

/// As [`replace`], but only this user may read the file, and it need not survive a crash.
pub(crate) fn replace_private(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with(path, |temporary| create_private(temporary)?.write_all(content))
}

/// As [`replace`], but `write` creates the file, under the temporary name that it is given.
pub(crate) fn replace_with(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let temporary = temporary_path(path)?;
    write(&temporary)
        .and_then(|()| retry_if_busy(|| fs::rename(&temporary, path)))
        .inspect_err(|_| _ = fs::remove_file(&temporary))
}

fn temporary_path(path: &Path) -> io::Result<PathBuf> {
    let number = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(path.with_added_extension(format!("{number:x}.part")))
}

/// Makes a private file, and its folder, unless the file is there. Of several processes that try at once, one wins.
pub(crate) fn create_private_once(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().filter(|folder| !folder.exists()).map_or(Ok(()), create_private_folder)?;
    let temporary = temporary_path(path)?;
    let written =
        create_private(&temporary).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_data()));
    let placed = written.and_then(|()| match fs::hard_link(&temporary, path) {
        // Not every file system has links.
        Err(_) if !path.exists() => fs::rename(&temporary, path),
        _ => Ok(()),
    });
    let _ = fs::remove_file(&temporary);
    placed
}

/// Reads at most `limit` bytes of a file. Fails unless only this user can read or change it.
pub(crate) fn read_private(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Opening a folder makes NFS forget that something was not in it a moment ago.
    path.ancestors().skip(1).take(2).for_each(|folder| drop(fs::read_dir(folder)));
    check_private(&fs::metadata(path)?)?;
    let mut content = Vec::new();
    retry_if_busy(|| File::open(path))?.take(limit).read_to_end(&mut content).map(|_| content)
}
