//! Shared libraries. None is ever unloaded, since vendors' libraries leave threads and exit handlers behind.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

#[derive(Clone, Copy)]
pub(crate) struct Handle(&'static Library);

impl Handle {
    /// A name with no folder is looked for on the system's path.
    pub fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: loading runs the library's initialisers, which is what configuring or installing it asks for.
        match unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => Err(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)),
        }
    }

    /// Looks in the library and in those that it depends on.
    pub fn symbol(self, name: &str) -> Option<*mut c_void> {
        // SAFETY: the address is only returned, not used as any type.
        unsafe { self.0.get::<*mut c_void>(name) }
            .ok()
            .map(|symbol| symbol.into_raw())
            .filter(|address| !address.is_null())
    }
}

/// The files of all libraries in the process.
pub(crate) fn loaded() -> Vec<PathBuf> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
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
