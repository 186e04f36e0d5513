//! Private files and the user's standard folders on Windows.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use windows_sys::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION};

pub(crate) const HOME_VARIABLE: &str = "USERPROFILE";

/// Creates a file that is as private as its folder, whose access list it inherits.
pub(crate) fn create_private(path: &Path) -> io::Result<File> {
    File::create_new(path)
}

/// Checks only that this is a file. A user's profile is closed to other users, and so is everything in it.
pub(crate) fn check_private(file: &fs::Metadata) -> io::Result<()> {
    if file.is_file() { Ok(()) } else { Err(io::Error::other("it is not a file")) }
}

/// Creates a folder that only this user can use. Its parent has to exist.
pub(crate) fn create_private_folder(path: &Path) -> io::Result<()> {
    fs::metadata(path.parent().unwrap_or(path)).and_then(|_| fs::create_dir_all(path))
}

/// A private folder that is the same for all of this user's processes on this host.
pub(crate) fn private_folder() -> io::Result<PathBuf> {
    let folder = cache_folder(|name| std::env::var(name).ok()).ok_or(io::Error::other("LOCALAPPDATA is not set"))?;
    let path = folder.join(r"anyccl\jobs");
    fs::create_dir_all(&path).map(|()| path)
}

pub(crate) fn cache_folder(variable: impl Fn(&str) -> Option<String>) -> Option<PathBuf> {
    variable("LOCALAPPDATA").map(PathBuf::from)
}

/// The path that follows `file://` in a URL, or `None` if it is not absolute. It may be `/C:/jobs`, `C:\jobs`, or
/// `//server/share` after any slashes.
pub(crate) fn path_of_url(rest: &str) -> Option<PathBuf> {
    let bare = rest.trim_start_matches('/');
    let path =
        PathBuf::from(if rest.starts_with("//") && !bare.contains(':') { format!("//{bare}") } else { bare.into() });
    path.is_absolute().then_some(path)
}

/// Retries `attempt` for up to a second, since a file cannot be replaced while it is read, nor opened while it is
/// replaced.
pub(crate) fn retry_if_busy<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let is_busy = |code| matches!(code as u32, ERROR_ACCESS_DENIED | ERROR_SHARING_VIOLATION);
    for _ in 0..50 {
        match attempt() {
            Err(cause) if cause.raw_os_error().is_some_and(is_busy) => thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
    attempt()
}
