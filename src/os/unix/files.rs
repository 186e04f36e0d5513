use std::fs::{self, DirBuilder, File};
use std::io;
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

pub(crate) fn cache_folder(variable: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| variable("HOME").map(|home| home + "/.cache")).map(PathBuf::from)
}

/// For what follows `file://`, if that is absolute.
pub(crate) fn path_of_url(rest: &str) -> Option<PathBuf> {
    rest.starts_with('/').then(|| rest.into())
}

/// No other process's use of a file is ever in the way.
pub(crate) fn patiently<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    attempt()
}
