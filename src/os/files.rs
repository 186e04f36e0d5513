//! Private files, and files that are never seen half written.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use super::system::files::create_private;
pub(crate) use super::system::files::{cache_folder, path_of_url, patiently, private_folder};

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
    let draft = path.with_added_extension(format!(
        "{:x}.part",
        getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?
    ));
    write(&draft).and_then(|()| patiently(|| fs::rename(&draft, path))).inspect_err(|_| _ = fs::remove_file(&draft))
}
