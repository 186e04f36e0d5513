//! Private files and the user's standard folders on Unix.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(crate) const HOME_VARIABLE: &str = "HOME";

pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create_new(true).mode(0o600).open(path)
}

pub(crate) fn check_private(file: &fs::Metadata) -> io::Result<()> {
    match () {
        _ if !file.is_file() => Err(io::Error::other("it is not a file")),
        _ if file.uid() != rustix::process::geteuid().as_raw() => Err(io::Error::other("it is another user's")),
        _ if file.mode() & 0o077 != 0 => Err(io::Error::other("others have access to it; run `chmod 600` on it")),
        _ => Ok(()),
    }
}

/// Creates a folder that only this user can use. Its parent has to exist.
pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    // Under `sudo`, the home may be that of a user who could then never use the folder.
    let parent = fs::metadata(path.parent().unwrap_or(path))?;
    if rustix::process::geteuid().is_root() && parent.uid() != 0 {
        return Err(io::Error::other("its folder is another user's"));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// A private folder that is the same for all of this user's processes on this host. It ignores `TMPDIR`, since
/// launchers may give each rank its own.
pub(crate) fn private_folder() -> io::Result<PathBuf> {
    // A container with a read-only root can still write to `/dev/shm`.
    private_folder_in("/tmp").or_else(|cause| private_folder_in("/dev/shm").or(Err(cause)))
}

fn private_folder_in(parent: &str) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let path = PathBuf::from(format!("{parent}/anyccl-{user}"));
    let created = DirBuilder::new().mode(0o700).create(&path);
    let found = fs::symlink_metadata(&path).or_else(|missing| created.and(Err(missing)))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!("{} is not this user's alone", path.display())));
    }
    match rustix::fs::statvfs(&path)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        true => Err(io::ErrorKind::ReadOnlyFilesystem.into()),
        false => Ok(path),
    }
}

pub(crate) fn cache_folder(variable: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| variable("HOME").map(|home| home + "/.cache")).map(PathBuf::from)
}

/// The path that follows `file://` in a URL, or `None` if it is not absolute.
pub(crate) fn path_of_url(rest: &str) -> Option<PathBuf> {
    rest.starts_with('/').then(|| rest.into())
}

/// Runs `attempt` once. On Unix, another process's use of a file never makes it fail.
pub(crate) fn retry_if_busy<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    attempt()
}
