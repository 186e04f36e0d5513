//! DLLs. None is ever unloaded, since vendors' libraries leave threads and exit handlers behind.

use std::ffi::{OsString, c_void};
use std::os::windows::ffi::OsStringExt;
use std::path::{self, Path, PathBuf};

use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_WITH_ALTERED_SEARCH_PATH, Library};
use windows_sys::Win32::System::LibraryLoader::GetModuleFileNameW;
use windows_sys::Win32::System::ProcessStatus::K32EnumProcessModules;
use windows_sys::Win32::System::Threading::GetCurrentProcess;

/// The extension of a library's file, which a version may follow.
pub(crate) const SUFFIX: &str = ".dll";
/// The subfolders in which a vendor's or conda's installation keeps its libraries.
pub(crate) const FOLDERS: &[&str] = &["bin", r"bin\x64", r"Library\bin"];
/// A variable that lists further folders, if the system's own search does not use it.
pub(crate) const SEARCH_PATH: Option<&str> = Some("PATH");
pub(crate) const PYTHON: &str = "python.exe";

#[derive(Clone, Copy)]
pub(crate) struct LibraryHandle(&'static Library);

impl LibraryHandle {
    /// Loads a library. A name with no folder is looked for beside the program and in the system's folder, but not in
    /// the current one.
    pub fn open(path: &Path) -> Result<Self, String> {
        let (file, flags) = match path.parent().is_some_and(|folder| !folder.as_os_str().is_empty()) {
            // This flag makes the loader look for the library's dependencies beside it.
            true => (path::absolute(path).map_err(|cause| cause.to_string())?, LOAD_WITH_ALTERED_SEARCH_PATH),
            false => (path.to_owned(), LOAD_LIBRARY_SEARCH_DEFAULT_DIRS),
        };
        // SAFETY: loading runs the library's initialisers, which is what configuring or installing it asks for.
        match unsafe { Library::load_with_flags(&file, flags) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => Err(format!("{}: {}", path.display(), std::error::Error::source(&error).unwrap_or(&error))),
        }
    }

    pub fn symbol(self, name: &str) -> Option<*mut c_void> {
        // SAFETY: the address is only returned, not used as any type.
        unsafe { self.0.get::<*mut c_void>(name) }.ok().map(|symbol| *symbol)
    }
}

/// The files of all libraries in the process.
pub(crate) fn loaded() -> Vec<PathBuf> {
    let (mut modules, mut bytes, mut name) = (vec![std::ptr::null_mut(); 4096], 0, vec![0; 1 << 15]);
    // SAFETY: the call writes at most the given number of bytes, which is the size of `modules`.
    unsafe {
        K32EnumProcessModules(GetCurrentProcess(), modules.as_mut_ptr(), size_of_val(&*modules) as u32, &mut bytes)
    };
    let file_of = |module| {
        // SAFETY: the call writes at most `name.len()` characters, and none for a module that has been unloaded.
        let length = unsafe { GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32) };
        OsString::from_wide(&name[..length as usize]).into()
    };
    modules.into_iter().take_while(|module| !module.is_null()).map(file_of).collect()
}
