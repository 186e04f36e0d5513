//! Private files, and files that are never seen half written.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

pub(crate) use super::system::files::{HOME_VARIABLE, cache_folder, path_of_url, patiently, private_folder};
use super::system::files::{check_private, create_private, create_private_folder};

/// Makes the folder too. A reader finds the old content or the new, also after a crash or beside another writer.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with(path, |draft| {
        let mut file = File::create_new(draft)?;
        file.write_all(content).and_then(|()| file.sync_data())
    })
}

/// As [`replace`], but only this user may read the file, and it need not survive a crash.
pub(crate) fn replace_private(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_with(path, |draft| create_private(draft)?.write_all(content))
}

/// As [`replace`], but `write` makes the file, under another name.
pub(crate) fn replace_with(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = draft_of(path)?;
    write(&draft).and_then(|()| patiently(|| fs::rename(&draft, path))).inspect_err(|_| _ = fs::remove_file(&draft))
}

fn draft_of(path: &Path) -> io::Result<PathBuf> {
    let number = getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(path.with_added_extension(format!("{number:x}.part")))
}

/// Makes a private file, and its folder, unless the file is there. Of several processes that try at once, one wins.
pub(crate) fn create_private_once(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().filter(|folder| !folder.exists()).map_or(Ok(()), create_private_folder)?;
    let draft = draft_of(path)?;
    let written = create_private(&draft).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_data()));
    let placed = written.and_then(|()| match fs::hard_link(&draft, path) {
        // Not every file system has links.
        Err(_) if !path.exists() => fs::rename(&draft, path),
        _ => Ok(()),
    });
    let _ = fs::remove_file(&draft);
    placed
}

/// At most `limit` bytes of a file that only this user can read or change.
pub(crate) fn read_private(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Opening a folder makes NFS forget that something was not in it a moment ago.
    path.ancestors().skip(1).take(2).for_each(|folder| drop(fs::read_dir(folder)));
    check_private(&fs::metadata(path)?)?;
    let mut content = Vec::new();
    patiently(|| File::open(path))?.take(limit).read_to_end(&mut content).map(|_| content)
}
