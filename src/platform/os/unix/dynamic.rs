//! Shared libraries. None is ever unloaded, since vendors' libraries leave threads and exit handlers behind.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

/// The extension of a library's file, which a version may follow.
pub(crate) const SUFFIX: &str = ".so";
/// The subfolders in which a vendor's or conda's installation keeps its libraries.
pub(crate) const FOLDERS: &[&str] = &["lib64", "lib"];
/// A variable that lists further folders, if the system's own search does not use it.
pub(crate) const SEARCH_PATH: Option<&str> = None;
pub(crate) const PYTHON: &str = "python3";

#[derive(Clone, Copy)]
pub(crate) struct LibraryHandle(&'static Library);

impl LibraryHandle {
    /// Loads a library. A name with no folder is looked for on the system's path.
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers, which is what configuring or installing it asks for.
        match unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => Err(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    /// Finds a symbol in the library or in one that it depends on.
    pub fn symbol(self, name: &str) -> Option<*mut c_void> {
        // SAFETY: the address is only returned, not used as any type.
        unsafe { self.0.get::<*mut c_void>(name) }
            .ok()
            .map(|symbol| symbol.into_raw())
            .filter(|address| !address.is_null())
    }
}

/// The files of all libraries in the process.
#[cfg(target_os = "linux")]
pub(crate) fn loaded() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> std::ffi::c_int {
        // SAFETY: the loader passes a valid entry, and the pointer that `loaded` gave it.
        let (name, paths) = unsafe { ((*info).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        // SAFETY: a name that is not null is a C string.
        paths.extend((!name.is_null()).then(|| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into()));
        0
    }
    let mut paths = Vec::new();
    // SAFETY: the callback matches, and `paths` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
    paths
}

#[cfg(target_os = "macos")]
pub(crate) fn loaded() -> Vec<PathBuf> {
    unsafe extern "C" {
        safe fn _dyld_get_image_name(index: u32) -> *const std::ffi::c_char;
    }
    let names = (0..).map(|index| _dyld_get_image_name(index)).take_while(|name| !name.is_null());
    // SAFETY: a name that is not null is a C string.
    names.map(|name| OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into()).collect()
}
