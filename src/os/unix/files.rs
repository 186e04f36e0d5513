//! Private files, and files that are never seen half written.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

/// The same for all of this user's processes on this host. Launchers may give each rank a `TMPDIR` of its own.
pub(crate) fn private_folder() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = PathBuf::from(format!("/tmp/anyccl-{user}"));
    let created = DirBuilder::new().mode(0o700).create(&path);
    let found = fs::symlink_metadata(&path).or_else(|missing| created.and(Err(missing)))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not this user's alone", path.display())));
    }
    Ok(path)
}

/// Makes the folder too. A reader finds the old content or the new, also after a crash or beside another writer.
pub(crate) fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path
        .with_extension(format!("{:x}.part", getrandom::u64().map_err(|cause| io::Error::other(cause.to_string()))?));
    let written = File::create_new(&draft).and_then(|mut file| file.write_all(content).and_then(|()| file.sync_data()));
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}
